"""Hands a step to an agent program: Claude Code, Codex, or any that speaks ACP.

The engine runs a driver as a durable command. The driver starts the program, and prints what it
does as events in one format, which the engine records like those of its own loop.
"""
