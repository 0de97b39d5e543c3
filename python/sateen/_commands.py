"""The commands that the wheel puts on the `PATH`. They import no PyTorch."""

import sys
from typing import NoReturn

from ._native import run_sateen, run_sateen_opt


def sateen() -> NoReturn:
    run_sateen(sys.argv)


def sateen_opt() -> NoReturn:
    run_sateen_opt(sys.argv)
