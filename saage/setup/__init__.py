"""What `saage setup` does: saves a provider and its key, and wires up coding agents."""
