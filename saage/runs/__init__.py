"""The run folder, its ledger, and the views folded from it."""
