# Copy this file and pass it with `saage run FLOW --config engine.yaml`, or put the same keys in
# ~/.saage/config.yaml. What is not commented out is the default. A flow cannot loosen
# command_policy or sandbox; docs/safety.md explains both.

# Which commands an agent's run_command refuses. A guard rail, not a sandbox.
command_policy:
  use_defaults: true    # the built-in rules: rm -rf, sudo, curl | sh, losing your work and more
  deny: []              # regexes searched in the command, such as '\bkubectl\s+delete\b'
  allow: []             # regexes that lift a denial by matching the whole line: 'rm -rf \./build'

# Where agents' commands may write. `writes` allows the workspace, its repository, temp, the active
# environment and caches. `workspace` is stricter, and hides credentials too. `none` sets no limit.
sandbox:
  mode: writes
  writable: []          # more folders, such as ~/data
  # network: true       # `workspace` has none without this

# The provider for flows that name none. Keys go in the environment or in credentials.toml.
# docs/providers.md has every setting.
# provider: {type: local, model: qwen3, base_url: "http://localhost:11434/v1"}

# Clusters that a command step may name under `runs_on`. docs/clusters.md has every key.
# executors:
#   cluster: {type: slurm, partition: gpu, time: 4h, cpus: 8, mem: 32G}
#   cloud: {type: ray, address: "http://127.0.0.1:8265", keep: ["*.pt"]}

# MCP servers that an agent step may name under `mcp`. See docs/tools.md.
# mcp_servers:
#   notes: {command: python, args: [notes_server.py]}

# Who is told when a run finishes, fails or waits at a gate. docs/unattended.md has the rest.
# notify:
#   urls: [$SLACK_URL]    # Apprise URLs; $NAME is read from the environment or credentials.toml
#   events: [finished, failed, waiting]
#   digest: "08:00"       # a daily summary, sent by `saage serve`
