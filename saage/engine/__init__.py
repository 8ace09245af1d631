"""Turns a flow into PocketFlow nodes and runs them over the shared store."""
