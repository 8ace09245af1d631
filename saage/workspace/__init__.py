"""The files that a run works on: git, walks, snapshots, worktrees, merges and protected files."""
