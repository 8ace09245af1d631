"""A run's folder, its ledger, and the state read from it."""
