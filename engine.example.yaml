# Copy this file and pass it with `saage run FLOW --config engine.yaml`, or put the same keys in
# ~/.saage/config.yaml. The values below are the defaults. A flow cannot loosen them.
# docs/safety.md explains each one.

# Which commands an agent's run_command refuses. A guard rail, not a sandbox.
command_policy:
  use_defaults: true    # the built-in rules: rm -rf, sudo, curl | sh, forced pushes and more
  deny: []              # regexes searched in the command, such as '\bkubectl\s+delete\b'
  allow: []             # regexes that lift a denial by matching the whole line: 'rm -rf \./build'

# With `mode: workspace`, agents' commands write only to the workspace and temp, and see no
# credentials. It needs bubblewrap on Linux, or macOS.
sandbox:
  mode: none
  network: false        # in the sandbox

# The provider for flows that name none. Keys go in the environment or in credentials.toml.
# provider: {type: local, model: qwen3, base_url: "http://localhost:11434/v1"}

# MCP servers that an agent step may name under `mcp`.
# mcp_servers:
#   notes: {command: python, args: [notes_server.py]}
