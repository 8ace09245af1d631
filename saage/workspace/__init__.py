"""The files that a run works on: git, snapshots, worktrees, merges and protected files."""
