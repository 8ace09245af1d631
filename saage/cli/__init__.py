"""The command line: a thin door onto saage.api."""
