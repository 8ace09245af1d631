"""Hands a run to another machine over ssh, and brings its results back."""
