"""The parts of `hill_climb`: its rounds, its rule against noise, and what proposers are told."""
