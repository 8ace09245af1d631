"""`saage mcp`: the door through which coding agents run flows."""
