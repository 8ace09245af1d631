"""One module per step type."""
