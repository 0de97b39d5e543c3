"""Measures the error of compiled math functions against mpmath, and fails if one passes its bound.

Each function is compiled and run by `sateen run`, on edge values, hard cases and seeded random arguments.
"""

import argparse
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from mpmath import mp  # type: ignore[import-untyped]
from numpy.typing import NDArray

Floats = NDArray[Any]
TYPES: dict[str, Any] = {"f32": np.float32, "f64": np.float64}
# The f32 and the f64 that come nearest to a multiple of pi / 2.
HARDEST_ANGLES = [math.ldexp(16367173, 72), math.ldexp(6381956970095103, 797)]


@dataclass(frozen=True)
class Function:
    """A graph op. `rough` settles NaN, infinities, zeros and signs; `exact` gives the other values."""

    name: str
    rough: Callable[..., Floats]
    exact: Callable[..., Any] | None
    spans: list[tuple[float, float]]
    arity: int = 1
    bound: float = 4.0
    # Whether the bound holds only for positive arguments.
    is_positive: bool = False


@np.vectorize
def rough_lgamma(x: float) -> float:
    """With the infinities for which Python raises."""
    return math.inf if x == 0 or x > 2.56e305 else math.lgamma(x)


@np.vectorize
def rough_digamma(x: float) -> float:
    """With its value at the pole."""
    return -math.inf if x == 0 else float(mp.digamma(x)) if math.isfinite(x) else x


FUNCTIONS = [
    Function("exp", np.exp, mp.exp, [(-1, 1), (-105, 90), (-746, 710)]),
    Function("log", np.log, mp.log, [(0, 4), (0.99, 1.01), (0, 1e-38), (0, 1e-308)]),
    Function("sin", np.sin, mp.sin, [(-7, 7), (-7e4, 7e4), (-9e9, 9e9)]),
    Function("cos", np.cos, mp.cos, [(-7, 7), (-7e4, 7e4), (-9e9, 9e9)]),
    Function("tanh", np.tanh, mp.tanh, [(-0.07, 0.07), (-1, 1), (-20, 20)]),
    Function("erf", np.vectorize(math.erf), mp.erf, [(-0.07, 0.07), (-1, 1), (-6, 6)]),
    Function("exp2", np.exp2, lambda x: mp.power(2, x), [(-1, 1), (-151, 129), (-1076, 1025)]),
    Function("expm1", np.expm1, mp.expm1, [(-0.07, 0.07), (-1, 1), (-40, 90), (0, 710)]),
    Function("log2", np.log2, lambda x: mp.log(x, 2), [(0, 4), (0.99, 1.01)]),
    Function("log10", np.log10, mp.log10, [(0, 4), (0.99, 1.01)]),
    Function("log1p", np.log1p, mp.log1p, [(-0.07, 0.07), (-1, 3)]),
    Function("tan", np.tan, mp.tan, [(-7, 7), (-7e4, 7e4), (-9e9, 9e9)]),
    Function("asin", np.arcsin, mp.asin, [(-1, 1), (0.49, 0.51)]),
    Function("acos", np.arccos, mp.acos, [(-1, 1), (0.99, 1)]),
    Function("atan", np.arctan, mp.atan, [(-1, 1), (-9, 9)]),
    Function("atan2", np.arctan2, mp.atan2, [(-1, 1), (-9, 9)], arity=2),
    Function("sinh", np.sinh, mp.sinh, [(-2, 2), (-90, 90), (-711, 711)]),
    Function("cosh", np.cosh, mp.cosh, [(-2, 2), (-90, 90), (-711, 711)]),
    Function("asinh", np.arcsinh, mp.asinh, [(-0.07, 0.07), (-3, 3)]),
    Function("acosh", np.arccosh, mp.acosh, [(1, 1.01), (1, 4)]),
    Function("atanh", np.arctanh, mp.atanh, [(-0.07, 0.07), (-1, 1)]),
    Function("erfc", np.vectorize(math.erfc), lambda x: mp.erfc(max(x, -9)), [(-1, 1), (-3, 11), (0, 28)]),
    Function("lgamma", rough_lgamma, mp.loggamma, [(0, 3), (0.9, 1.1), (1.9, 2.1), (2, 20)], is_positive=True),
    Function("digamma", rough_digamma, mp.digamma, [(0, 3), (1.4, 1.5), (2, 20)], is_positive=True),
    Function("rsqrt", lambda x: 1 / np.sqrt(x), lambda x: 1 / mp.sqrt(x), [(1, 4)]),
    Function("pow", np.power, mp.power, [(0.5, 2), (0.999, 1.001), (0, 100)], arity=2),
    Function("rem", np.fmod, None, [(-100, 100), (0, 1e-38), (0, 1e-308)], arity=2, bound=0.0),
]


def arguments(function: Function, dtype: Any, samples: int) -> list[Floats]:
    """One column for each operand. Rows are shuffled, so that hard lanes sit beside easy ones."""
    random, info = np.random.default_rng(0), np.finfo(dtype)
    edges = np.array([0, info.smallest_subnormal, info.tiny, 0.5, 1, 1 + info.eps, 2, 3, info.max, np.inf, np.nan])
    edges = np.concatenate([edges, -edges])
    count = samples // (len(function.spans) + 1)
    patterns = np.frombuffer(random.bytes(count * info.bits // 8), dtype)
    x = np.concatenate([patterns, *(random.uniform(*span, count) for span in function.spans)]).astype(dtype)
    if function.arity == 1:
        columns = [np.concatenate([x, edges, HARDEST_ANGLES, np.arange(1, 40) * np.pi / 2])]
    else:
        # For pow, results spread over the whole range of the type.
        reach = -1.01 * math.log(info.smallest_subnormal)
        y = random.uniform(-reach, reach, len(x)) / np.log(abs(x)) if function.name == "pow" else random.permutation(x)
        columns = [np.concatenate([x, np.repeat(edges, len(edges))]), np.concatenate([y, np.tile(edges, len(edges))])]
    columns = [abs(column) for column in columns] if function.is_positive else columns
    order = random.permutation(len(columns[0]))
    return [column[order].astype(dtype) for column in columns]


def run(command: list[str], name: str, element: str, columns: list[Floats]) -> Floats:
    """Applies one graph op to `columns`."""
    tensor = f"tensor<?x{element}>"
    names = ["%x", "%y"][: len(columns)]
    signature = tensor if len(columns) == 1 else f"({tensor}, {tensor}) -> {tensor}"
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "program.mlir").write_text(
            f"func.func @measured({', '.join(f'{operand}: {tensor}' for operand in names)}) -> {tensor} {{\n"
            f"  %r = graph.{name} {', '.join(names)} : {signature}\n  return %r : {tensor}\n}}\n"
        )
        flags = [str(folder / "program.mlir"), "--output", str(folder / "results")]
        for position, column in enumerate(columns):
            np.save(folder / f"{position}.npy", column)
            flags += ["--input", str(folder / f"{position}.npy")]
        finished = subprocess.run(command + flags, capture_output=True, text=True, check=False)
        if finished.returncode:
            sys.exit(f"{name} on {element} did not run: {finished.stderr}")
        return np.asarray(np.load(folder / "results" / "0.npy"))


def error(function: Function, dtype: Any, row: list[float], found: float, rough: float) -> float:
    """The distance from the exact result in ULP; infinite for a wrong sign, NaN or infinity."""
    if math.isnan(found) or math.isnan(rough):
        return 0.0 if math.isnan(found) and math.isnan(rough) else math.inf
    if math.copysign(1, found) != math.copysign(1, rough):
        return math.inf
    if math.isinf(found) or math.isinf(dtype(rough)):
        return 0.0 if found == dtype(rough) else math.inf
    ordinary = rough != 0 and all(math.isfinite(value) and value != 0 for value in row)
    exact = function.exact(*map(mp.mpf, row)) if ordinary and function.exact else mp.mpf(rough)
    info = np.finfo(dtype)
    exponent = max(mp.frexp(exact)[1] - 1, info.minexp) if exact else info.minexp
    return float(mp.ldexp(abs(found - exact), int(info.nmant - exponent)))


def main() -> int:
    """Prints the largest error of each function and type."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sateen", help="the sateen binary")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samples", type=int, default=50_000, help="random arguments for each function and type")
    parser.add_argument("--only", nargs="+", help="the functions to measure")
    options = parser.parse_args()
    mp.prec = 100
    np.seterr(all="ignore")
    failed = False
    for function in (it for it in FUNCTIONS if not options.only or it.name in options.only):
        for element, dtype in TYPES.items():
            columns = arguments(function, dtype, options.samples)
            found = run([options.sateen, "run", "--device", options.device], function.name, element, columns)
            wide = np.array(columns, np.float64)
            rows = zip(wide.T.tolist(), found.tolist(), function.rough(*wide).tolist(), strict=True)
            errors = [error(function, dtype, *row) for row in rows]
            worst = int(np.argmax(errors))
            verdict = "" if errors[worst] <= function.bound else f": found {found[worst]}, more than {function.bound}"
            print(f"{function.name:5} {element} {errors[worst]:5.2f} ULP at {wide[:, worst].tolist()}{verdict}")
            failed |= bool(verdict)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
