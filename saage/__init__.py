"""A deterministic, crash-proof workflow engine for LLM agents."""

__version__ = "0.1.0"
