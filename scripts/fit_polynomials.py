"""Derives the coefficients of the math functions, and prints passes/src/math/coefficients.rs.

Each polynomial minimises the largest weighted error over a grid (Remez's exchange, in 200-bit
arithmetic). The weight turns the polynomial's error into the relative error of the final result.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mpmath import mp  # type: ignore[import-untyped]

mp.prec = 200
Real = Any
GRID = 600


@dataclass(frozen=True)
class Fit:
    """Asks for the polynomial P of `terms` coefficients with the least `weight * |P - target|` on `span`."""

    name: str
    meaning: str
    terms: int
    span: tuple[Real, Real]
    target: Callable[[Real], Real]
    weight: Callable[[Real], Real]


def alternating_peaks(errors: list[Real], count: int) -> list[int]:
    """Picks `count` places where the error peaks with alternating signs, the largest among them."""
    peaks = [0]
    for place, error in enumerate(errors):
        if (error > 0) != (errors[peaks[-1]] > 0):
            peaks.append(place)
        elif abs(error) > abs(errors[peaks[-1]]):
            peaks[-1] = place
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def remez(fit: Fit) -> tuple[list[Real], Real]:
    """Returns the coefficients, lowest power first, and their largest weighted error."""
    low, high = fit.span
    grid = [low + (high - low) * (1 - mp.cospi((i + mp.mpf(0.5)) / GRID)) / 2 for i in range(GRID)]
    targets = [fit.target(x) for x in grid]
    weights = [abs(fit.weight(x)) for x in grid]
    peaks = [(3 * i + 1) * GRID // (3 * fit.terms + 3) for i in range(fit.terms + 1)]
    while True:
        rows = [[grid[p] ** k for k in range(fit.terms)] + [(-1) ** i / weights[p]] for i, p in enumerate(peaks)]
        *coefficients, _ = mp.lu_solve(mp.matrix(rows), mp.matrix([targets[p] for p in peaks]))
        errors = [w * (mp.polyval(coefficients[::-1], x) - t) for x, t, w in zip(grid, targets, weights, strict=True)]
        previous, peaks = peaks, alternating_peaks(errors, fit.terms + 1)
        if peaks == previous:
            return coefficients, max(map(abs, errors))


def odd_fit(name: str, function: Callable[[Real], Real], terms: int, reach: Real) -> Fit:
    """An odd function whose slope at 0 is 1, from 0 to `reach`."""
    return Fit(
        name,
        f"{name}(r) = r + r^3 P(r^2)",
        terms,
        (0, reach**2),
        lambda w: (function(mp.sqrt(w)) / mp.sqrt(w) - 1) / w,
        lambda w: w * mp.sqrt(w) / function(mp.sqrt(w)),
    )


def erfc_fit(terms: int, centre: int, reach: int) -> Fit:
    """What is left of `erfc` without its decay, in a variable that draws 0 to `reach` into [-1, 1]."""

    def rest(q: Real) -> Real:
        t = centre * (1 + q) / (1 - q)
        return (1 + 2 * t) * mp.exp(t * t) * mp.erfc(t)

    return Fit(
        "erfc",
        f"(1 + 2 t) exp(t^2) erfc(t) = 1 + P((t - {centre}) / (t + {centre}))",
        terms,
        (-1, mp.mpf(reach - centre) / (reach + centre)),
        lambda q: rest(q) - 1,
        lambda q: 1 / rest(q),
    )


def relative_fit(name: str, meaning: str, terms: int, span: tuple[Real, Real], target: Callable[[Real], Real]) -> Fit:
    """A polynomial whose own relative error is the result's."""
    return Fit(name, meaning, terms, span, target, lambda x: 1 / target(x))


def digamma_zero() -> Real:
    """The positive one."""
    return mp.findroot(mp.digamma, 1.46)


def gamma_fits(wide: bool) -> list[Fit]:
    """Polynomials around the zeros of `lgamma` and `digamma`, and what their asymptotic series add from 8 on."""
    zero, half, tail = digamma_zero(), (mp.mpf(-0.5), mp.mpf(0.5)), (0, mp.mpf(1) / 64)

    def stirling(w: Real) -> Real:
        x = 1 / mp.sqrt(w)
        return (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x

    return [
        relative_fit(
            "lgamma_near_one", "lgamma(1 + u) = u P(u)", 28 if wide else 13, half, lambda u: mp.loggamma(1 + u) / u
        ),
        relative_fit(
            "lgamma_near_two", "lgamma(2 + u) = u P(u)", 18 if wide else 8, half, lambda u: mp.loggamma(2 + u) / u
        ),
        Fit(
            "lgamma_tail",
            "lgamma(x) = (x - 1/2) log(x) - x + log(2 pi) / 2 + P(1 / x^2) / x",
            6 if wide else 2,
            tail,
            stirling,
            lambda w: mp.sqrt(w) / mp.loggamma(1 / mp.sqrt(w)),
        ),
        relative_fit(
            "digamma",
            "digamma(z) = (z - zero) P(z - 7/4)",
            26 if wide else 12,
            (mp.mpf(-0.75), mp.mpf(0.75)),
            lambda u: mp.digamma(u + 1.75) / (u + 1.75 - zero),
        ),
        Fit(
            "digamma_tail",
            "digamma(x) = log(x) - 1 / (2 x) - P(1 / x^2) / x^2",
            6 if wide else 2,
            tail,
            lambda w: (-mp.log(w) / 2 - mp.sqrt(w) / 2 - mp.digamma(1 / mp.sqrt(w))) / w,
            lambda w: w / mp.digamma(1 / mp.sqrt(w)),
        ),
    ]


def shared_fits(wide: bool) -> list[Fit]:
    """The polynomials that f32 and f64 both have. Spans are a little wider than the reductions promise."""
    half = mp.log(2) / 2 * mp.mpf("1.0002")
    largest_s = 2 * (mp.sqrt(2) - 1) / (mp.sqrt(2) + 1) * mp.mpf("1.0002")
    return [
        Fit(
            "exp",
            "exp(r) = 1 + r P(r)",
            11 if wide else 5,
            (-half, half),
            lambda r: mp.expm1(r) / r,
            lambda r: r / mp.exp(r),
        ),
        Fit(
            "fine_exp",
            "exp(r) = 1 + r + r^2 P(r)",
            10 if wide else 5,
            (-half, half),
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: r**2 / mp.exp(r),
        ),
        Fit(
            "tanh",
            "exp(2 r) = 1 + r (2 + r P(r))",
            10 if wide else 5,
            (-half / 2, half / 2),
            lambda r: (mp.expm1(2 * r) - 2 * r) / r**2,
            lambda r: r**2 / mp.expm1(2 * r),
        ),
        Fit(
            "atanh",
            "2 atanh(s / 2) = s + s^3 / 12 + s^5 P(s^2)",
            7 if wide else 3,
            (0, largest_s**2),
            lambda w: (2 * mp.atanh(mp.sqrt(w) / 2) / mp.sqrt(w) - 1 - w / 12) / w**2,
            lambda w: w**2,
        ),
        Fit(
            "sin",
            "sin(r) = r + r^3 P(r^2)",
            8 if wide else 4,
            (0, (mp.pi / 2 + (mp.mpf("1e-5") if wide else mp.mpf("0.004"))) ** 2),
            lambda w: (mp.sinc(mp.sqrt(w)) - 1) / w,
            lambda w: w / mp.sinc(mp.sqrt(w)),
        ),
        odd_fit("tan", mp.tan, 15 if wide else 7, mp.pi / 4 + mp.mpf("1e-5")),
        odd_fit("asin", mp.asin, 13 if wide else 5, mp.mpf("0.5")),
        odd_fit("atan", mp.atan, 20 if wide else 9, mp.mpf(1)),
        odd_fit("sinh", mp.sinh, 7 if wide else 3, mp.mpf(1)),
        erfc_fit(24, 4, 28) if wide else erfc_fit(11, 2, 11),
        *gamma_fits(wide),
    ]


F32_FITS = [
    Fit(
        "LOG_F32",
        "log(1 + f) = f + f^2 P(f)",
        8,
        (mp.sqrt(0.5) - 1, mp.sqrt(2) - 1),
        lambda f: (mp.log1p(f) - f) / f**2,
        lambda f: f**2 / mp.log1p(f),
    ),
    Fit(
        "LOG2_ERFC_F32",
        "log2(erfc(t)) = t P(t)",
        8,
        (0, 4),
        lambda t: mp.log(mp.erfc(t), 2) / t,
        lambda t: t * mp.log(2) * mp.erfc(t) / mp.erf(t),
    ),
    Fit(
        "EXP2_F32",
        "2^r = 1 + r P(r)",
        6,
        (-0.5, 0.5),
        lambda r: mp.expm1(r * mp.log(2)) / r,
        lambda r: r / mp.expm1(r * mp.log(2)),
    ),
]

F64_FITS = [
    Fit(
        "SMALL_ERF_F64",
        "erf(t) = t + t P(t^2)",
        12,
        (0, 1),
        lambda w: mp.erf(mp.sqrt(w)) / mp.sqrt(w) - 1,
        lambda w: mp.sqrt(w) / mp.erf(mp.sqrt(w)),
    ),
    Fit(
        "LOG_ERFC_F64",
        "log(erfc(t)) = P(t - 1)",
        18,
        (0, 5),
        lambda u: mp.log(mp.erfc(u + 1)),
        lambda u: mp.erfc(u + 1) / mp.erf(u + 1),
    ),
]


def rounded(value: Real, wide: bool) -> float:
    """The nearest f64, or f32."""
    return float(value) if wide else float(struct.unpack("f", struct.pack("f", float(value)))[0])


def split(value: Real, parts: int, wide: bool) -> list[float]:
    """Floats of falling size that add up to `value`."""
    head = rounded(value, wide)
    return [head] + (split(value - head, parts - 1, wide) if parts > 1 else [])


def array(items: list[str], indent: str, per_line: int) -> str:
    """A Rust array."""
    if len(items) <= per_line:
        return f"[{', '.join(items)}]"
    lines = [", ".join(items[i : i + per_line]) for i in range(0, len(items), per_line)]
    return "[\n" + "".join(f"{indent}    {line},\n" for line in lines) + f"{indent}]"


def floats(values: list[Real], wide: bool, indent: str) -> str:
    """A Rust array of f64 literals, with the digits that identify each value in its own format."""
    return array([f"{rounded(value, wide):.{16 if wide else 8}e}" for value in values], indent, 4 if wide else 5)


def solve(fit: Fit, wide: bool, indent: str) -> tuple[str, str]:
    """A fit's comment and its array."""
    coefficients, error = remez(fit)
    return f"{fit.meaning}, within 2^{float(mp.log(error, 2)):.1f}.", floats(coefficients, wide, indent)


def main() -> None:
    """Prints the Rust module."""
    print("//! Generated by `scripts/fit_polynomials.py`. Polynomials start at the lowest power, and each")
    print("//! bound is a relative error before the coefficients are rounded.")
    print("#![allow(clippy::approx_constant, clippy::excessive_precision)]")
    print("\nuse super::constants::Constants;")
    for wide, own_fits in ((False, F32_FITS), (True, F64_FITS)):
        print(f"\n#[rustfmt::skip]\npub const F{64 if wide else 32}: Constants = Constants {{")
        sums = [("ln2", mp.log(2), 2), ("log2_e", 1 / mp.log(2), 2), ("log10_e", 1 / mp.log(10), 2)]
        sums += [("twelfth", mp.mpf(1) / 12, 2), ("pi", mp.pi, 3), ("digamma_zero", digamma_zero(), 2)]
        for name, value, parts in sums:
            print(f"    {name}: {floats(split(value, parts, wide), wide, '    ')},")
        for fit in shared_fits(wide):
            comment, values = solve(fit, wide, "    ")
            print(f"    // {comment}\n    {fit.name}: &{values},")
        print("};")
        for fit in own_fits:
            comment, values = solve(fit, wide, "")
            print(f"\n/// {comment}\n#[rustfmt::skip]\npub const {fit.name}: &[f64] = &{values};")
    with mp.workprec(1400):
        words = [f"{int(mp.ldexp(1 / (2 * mp.pi), 64 * i)) % 2**64:#018x}" for i in range(20)]
    print("\n/// 1 / (2 pi) in base 2^64, starting with its integer part.")
    print(f"#[rustfmt::skip]\npub const TURNS_PER_RADIAN: [u64; 20] = {array(words, '', 5)};")
    print(f"\n/// pi times 2^61.\npub const FIXED_PI: u64 = {int(mp.nint(mp.ldexp(mp.pi, 61))):#x};")


if __name__ == "__main__":
    main()
