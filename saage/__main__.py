import os
import sys

# `python -m` puts the current folder first, where a project's `random.py` would replace Python's.
if sys.path and sys.path[0] == os.getcwd():
    del sys.path[0]

from saage.cli import main

main()
