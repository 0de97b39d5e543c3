"""`python -m sateen` is the command `sateen`, for an environment whose scripts are not on the `PATH`."""

import sys

from ._native import run_sateen

if __name__ == "__main__":
    run_sateen(["sateen", *sys.argv[1:]])
