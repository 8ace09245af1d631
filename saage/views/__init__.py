"""Ways to look at a run, shared by every door: what it is doing, its logs and its report."""
