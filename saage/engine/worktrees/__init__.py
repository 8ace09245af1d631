"""Steps that work on a copy of the workspace, and how their changes are merged back.

Each run has its own git repository, which owns all of its worktrees and stores files byte for byte.
The user's repository is only read, except when a commit is published on a ref.
"""
