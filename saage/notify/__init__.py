"""Tells the user about runs, through Apprise."""
