"""Special functions, against mpmath and over more of their range than OpInfo samples."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from checks import native
from mpmath import mp  # type: ignore[import-untyped]
from torch import special

WIDE = [1e-30, 1e-3, 0.3, 0.75, 1.2, 2.6, 7.9, 9.9, 10.1, 11.9, 12.1, 19.9, 20.1, 80]
# Near the negative zeros of `lgamma` and `digamma` only the absolute error is small, so none of these is there.
SIGNED = [*WIDE, -1e-3, -0.3, -2.2, -7.9]
FRACTIONS = [1e-30, 1e-9, 0.009, 0.011, 0.3, 0.49, 0.51, 0.9, 0.999, 1 - 2**-23]
FUNCTIONS: list[tuple[Callable[..., Any], Callable[..., Any], list[float]]] = [
    (torch.lgamma, lambda x: mp.log(abs(mp.gamma(x))), SIGNED),
    (torch.digamma, mp.digamma, SIGNED),
    (lambda x: torch.polygamma(1, x), lambda x: mp.psi(1, x), SIGNED[1:]),
    (lambda x: torch.polygamma(4, x), lambda x: mp.psi(4, x), SIGNED[1:]),
    (lambda x: special.zeta(x + 1.5, x), lambda x: mp.zeta(x + 1.5, x), [0.25, 1.5, 9]),
    (special.erfcx, lambda x: mp.exp(x * x) * mp.erfc(x), SIGNED),
    (torch.erfinv, mp.erfinv, FRACTIONS),
    (special.ndtri, lambda p: mp.sqrt(2) * mp.erfinv(2 * p - 1), FRACTIONS),
    (torch.i0, lambda x: mp.besseli(0, x), SIGNED),
    (special.i1e, lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), SIGNED),
]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-13)], ids=str)
def test_special_functions_are_accurate(dtype: torch.dtype, tolerance: float) -> None:
    arguments = [torch.tensor(points, dtype=dtype) for *_, points in FUNCTIONS]
    results = native(lambda xs: [function(x) for (function, *_), x in zip(FUNCTIONS, xs, strict=True)])(arguments)
    for number, (_, exact, _) in enumerate(FUNCTIONS):
        with mp.workdps(60):
            expected = [float(exact(mp.mpf(x))) for x in arguments[number].tolist()]
        assert results[number].tolist() == pytest.approx(expected, rel=tolerance, abs=0), number
