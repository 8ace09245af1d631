"""The side of a handoff that runs on the box. It needs a POSIX system."""
