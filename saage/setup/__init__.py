"""What `saage setup` does: saves a provider and its key, and connects coding agents."""
