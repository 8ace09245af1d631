"""Finds the credentials that no flow lists: in the environment, and in `.env` files."""
