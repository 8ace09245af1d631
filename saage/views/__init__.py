"""Views of a run for the CLI, the server and MCP: its progress, its log and its report."""
