"""The parts of `hill_climb`: its experiments, its noise test, and its prompts."""
