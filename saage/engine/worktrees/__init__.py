"""Steps that work on a copy of the workspace, and how their changes come back.

Each run has a git repository of its own, which owns all of its worktrees and holds files byte for
byte. The user's repository is only read, except when a commit is published on a ref.
"""
