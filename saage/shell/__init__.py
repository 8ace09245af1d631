"""Starts, adopts and stops commands."""
