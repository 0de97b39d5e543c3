"""Every arithmetic operation of LLVM IR, in every element type, must give NumPy's bits.

Each is compiled on scalars, on vectors (for packed and sub-word instructions) and, for AMD, on values
that all lanes share (for the scalar unit). Division and square root run LLVM's own refinement of the
simulator's perturbed approximations.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial

import numpy as np
from simulator import AMD, LLVM_TOOLS, TARGET, Array, SimulatorError, launch, load

COUNT = 1024
INTEGERS = ["i8", "i16", "i32", "i64"]
FLOATS = ["half", "bfloat", "float", "double"]
BITS = dict(zip(INTEGERS + FLOATS, [8, 16, 32, 64, 16, 16, 32, 64], strict=True))


@dataclass
class Case:
    """`body` computes `%r` of type `$R` from `%a`, `%b` and `%c` of type `$T`. `#x` is a constant."""

    source: str
    result: str
    body: str
    expected: Array
    # Where the result is defined.
    valid: Array | bool = True


def encode(ty: str, values: Array) -> Array:
    unsigned = f"u{BITS[ty] // 8}"
    if ty in INTEGERS:
        return np.array(values.astype(object) % (1 << BITS[ty]), unsigned)
    if ty == "bfloat":
        bits = values.astype("f4").view("u4")
        return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(unsigned)
    return values.astype(f"f{BITS[ty] // 8}").view(unsigned)


def decode(ty: str, bits: Array) -> Array:
    floats = (bits.astype("u4") << 16).view("f4") if ty == "bfloat" else bits.view(f"f{BITS[ty] // 8}")
    return floats.astype("f8")


@cache
def inputs(ty: str) -> Array:
    """The bits of three operands: every pair of edge cases, then random values of all sizes."""
    random, width = np.random.default_rng(BITS[ty]), BITS[ty]
    bits = random.integers(0, 1 << width, (3, COUNT), f"u{width // 8}")
    top = 1 << width - 1
    if ty in INTEGERS:
        edges = encode(ty, np.array([0, 1, 2, 7, -1, -2, top - 1, top, top + 1], object))
        shifts = random.integers(0, width, (3, COUNT // 2))
        bits[:, ::2] = encode(ty, bits[:, ::2].view(f"i{width // 8}") >> shifts)
        bits[1, ::4] %= width
    else:
        edges = encode(ty, np.array([0.0, -0.0, 1, -1, 0.5, -2.5, np.inf, -np.inf, np.nan]))
        edges = np.concatenate([edges, edges[6:7] - 1, edges[:1] + 1, edges[2:3] - 1])
        magnitudes = 2.0 ** random.choice([0, 0, 0, 3, 7, 14, 31, 63], (3, COUNT // 2))
        bits[:, ::2] = encode(ty, random.standard_normal((3, COUNT // 2)) * magnitudes)
        # What a signalling NaN does to `minnum` is not specified.
        bits[np.isnan(decode(ty, bits))] = edges[8]
    bits[:2, : len(edges) ** 2] = np.reshape(np.meshgrid(edges, edges), (2, -1))
    return bits


def call(name: str, operands: str, result: str = "%r") -> str:
    return f"{result} = call $T @llvm.{name}({', '.join(f'$T {x}' for x in operands.split())})\n"


def each(f: Callable[..., object], *operands: Array) -> Array:
    return np.array([f(*values) for values in zip(*operands, strict=True)], object)


def integer_cases(ty: str) -> Iterator[Case]:
    width = BITS[ty]
    a, b, c = list[Array](inputs(ty).astype(object))
    sa, sb, sc = inputs(ty).view(f"i{width // 8}").astype(object)
    low, high = -(1 << width - 1), (1 << width - 1) - 1

    def case(body: str, expected: Array, valid: Array | bool = True) -> Case:
        return Case(ty, ty, body, expected, valid)

    for y, u, s in [("%b", b, sb), ("#7", b * 0 + 7, b * 0 + 7)]:
        quotient = each(lambda n, d: int(Fraction(n, d or 1)), sa, s)
        divides, count, divisor = (s != 0) & (quotient <= high), u % width, np.maximum(u, 1)
        results = {"add": a + u, "sub": a - u, "mul": a * u, "and": a & u, "or": a | u, "xor": a ^ u}
        results |= {"shl": a << count, "lshr": a >> count, "ashr": sa >> count}
        results |= {"sdiv": quotient, "srem": sa - quotient * s, "udiv": a // divisor, "urem": a % divisor}
        for name, result in results.items():
            valid = u < width if "sh" in name else divides if name[1:] in ("div", "rem") else True
            yield case(f"%r = {name} $T %a, {y}", result, valid)
            if name in ("add", "mul", "xor", "shl"):
                yield case(f"%x = {name} $T %a, {y}\n%r = add $T %x, %c", result + c, valid)
    yield case("%x = and $T %a, %b\n%y = xor $T %c, #-1\n%r = or $T %x, %y", a & b | ~c)
    yield case("%x = shl $T %a, #2\n%r = ashr $T %x, #5", ((a * 4 - low) % (1 << width) + low) >> 5)
    yield case("%x = lshr $T %a, #2\n%r = and $T %x, #31", a >> 2 & 31)
    for sign, operands in [("s", [sa, sb, sc]), ("u", [a, b, c])]:
        for name, pick in [("min", min), ("max", max)]:
            yield case(call(sign + name, "%a %b", "%x") + call(sign + name, "%x %c"), each(pick, *operands))
    yield case(call("sadd.sat", "%a %b"), np.clip(sa + sb, low, high))
    yield case(call("usub.sat", "%a %b"), np.maximum(a - b, 0))
    yield case(call("fshl", "%a %b %c"), (a << width | b) << c % width >> width)
    yield case(call("fshr", "%a %b %c"), (a << width | b) >> c % width)
    yield case(call("ctpop", "%a"), each(int.bit_count, a))
    yield case(call("bitreverse", "%a"), each(lambda x: int(f"{x:0{width}b}"[::-1], 2), a))
    trailing = each(int.bit_length, ~a & (a - 1) % (1 << width))
    for name, result in [("abs", abs(sa)), ("ctlz", width - each(int.bit_length, a)), ("cttz", trailing)]:
        yield case(f"%r = call $T @llvm.{name}($T %a, i1 0)", result)
    for name, holds in [("eq", a == b), ("slt", sa < sb), ("sle", sa <= sb), ("uge", a >= b)]:
        yield case(f"%x = icmp {name} $T %a, %b\n%r = select $B %x, $T %a, $T %c", np.where(holds, a, c))
    for to in INTEGERS:
        if BITS[to] < width:
            yield Case(ty, to, "%r = trunc $T %a to $R", a)
        for name, left, right in [("zext", a, b), ("sext", sa, sb)] if BITS[to] > width else []:
            yield Case(ty, to, f"%r = {name} $T %a to $R", left)
            yield Case(ty, to, f"%x = {name} $T %a to $R\n%y = {name} $T %b to $R\n%r = mul $R %x, %y", left * right)
    for to in FLOATS:
        # LLVM reaches the 16-bit formats through `float`, rounding twice.
        via = "f8" if to == "double" else "f4"
        yield Case(ty, to, "%r = uitofp $T %a to $R", a.astype("u8").astype(via), (a < 1 << 24) | (to != "bfloat"))
        yield Case(ty, to, "%r = sitofp $T %a to $R", sa.astype("i8").astype(via), (a < 1 << 24) | (to != "bfloat"))


def fused(ty: str, a: float, b: float, c: float) -> float:
    """For narrower types it rounds to odd, so that rounding again is harmless."""
    if not np.isfinite([a, b, c]).all():
        return c if np.isfinite([a, b]).all() else a * b + c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    if abs(exact) >= 2**1024 - 2**970:
        return np.inf if exact > 0 else -np.inf
    near = float(exact) if exact else a * b + c
    if ty == "double" or near == exact or np.float64(near).view("u8") & 1:
        return near
    return float(np.nextafter(near, np.inf if exact > near else -np.inf))


def float_cases(ty: str) -> Iterator[Case]:
    a, b, c = decode(ty, inputs(ty))

    def case(body: str, expected: Array, valid: Array | bool = True) -> Case:
        return Case(ty, ty, body, expected.astype("f8"), valid)

    for y, v in [("%b", b), ("#3.0", np.full_like(b, 3)), ("#-4.0", np.full_like(b, -4))]:
        for name, result in [("fadd", a + v), ("fsub", a - v), ("fmul", a * v), ("fdiv", a / v)]:
            yield case(f"%r = {name} $T %a, {y}", result)
        # LLVM may compute a `bfloat` one in `float`, rounding twice.
        exact = each(partial(fused, ty), a, v, c).astype("f8")
        once = (exact.astype("f4").view("u4") & 0xFFFF != 0x8000) | (ty != "bfloat")
        yield case(call("fma", f"%a {y} %c"), exact, once)
    yield case("%x = fneg $T %a\n" + call("fabs", "%b", "%y") + "%r = fmul $T %x, %y", -a * abs(b))
    yield case(call("copysign", "%a %b"), np.copysign(a, b))
    unary = {"sqrt": np.sqrt(a), "floor": np.floor(a), "ceil": np.ceil(a), "trunc": np.trunc(a), "fabs": abs(a)}
    for name, result in (unary | {"roundeven": np.rint(a)}).items():
        yield case(call(name, "%a"), result)
    ordered = np.array([sorted(x, key=lambda v: (v, not np.signbit(v))) for x in zip(a, b, c, strict=True)])
    some_nan = np.isnan([a, b, c]).any(0)
    for name, end, skip_nan in [("min", 0, np.fmin), ("max", 2, np.fmax)]:
        twice = call(name + "$", "%a %b", "%x") + call(name + "$", "%x %c")
        yield case(twice.replace("$(", "imum("), np.where(some_nan, np.nan, ordered[:, end]))
        yield case(twice.replace("$(", "num("), skip_nan(skip_nan(a, b), c), ordered[:, end] != 0)
    unordered = np.isnan(a) | np.isnan(b)
    tests = {"oeq": a == b, "une": a != b, "uno": unordered, "ult": ~(a >= b), "one": (a != b) & ~unordered}
    for name, holds in tests.items():
        yield case(f"%x = fcmp {name} $T %a, %b\n%r = select $B %x, $T %b, $T %c", np.where(holds, b, c))
    negative_or_nan = "%x = call $B @llvm.is.fpclass($T %a, i32 63)\n%r = select $B %x, $T %b, $T %c"
    yield case(negative_or_nan, np.where(np.signbit(a) | np.isnan(a), b, c))
    for to in FLOATS:
        if BITS[to] != BITS[ty]:
            yield Case(ty, to, f"%r = {'fpext' if BITS[to] > BITS[ty] else 'fptrunc'} $T %a to $R", a)
    whole = each(int, np.nan_to_num(a))
    for to in INTEGERS:
        half = 1 << BITS[to] - 1
        yield Case(
            ty, to, "%r = call $R @llvm.fptosi.sat($T %a)", each(lambda x, h=half: max(-h, min(x, h - 1)), whole)
        )
        yield Case(
            ty, to, "%r = call $R @llvm.fptoui.sat($T %a)", each(lambda x, h=half: max(0, min(x, 2 * h - 1)), whole)
        )


def kernel(name: str, case: Case, lanes: int, uniform: bool) -> str:
    def shaped(ty: str) -> str:
        return ty if lanes == 1 else f"<{lanes} x {ty}>"

    index = f"amdgcn.{'workgroup' if uniform else 'workitem'}.id.x" if AMD else "nvvm.read.ptx.sreg.tid.x"
    pointers = ", ".join(f"ptr addrspace(1) noalias %in.{x}" for x in "abcr")
    text = f"define {'amdgpu' if AMD else 'ptx'}_kernel void @{name}({pointers}) {{\n%i = call i32 @llvm.{index}()\n"
    for x in "abcr":
        text += f"%at.{x} = getelementptr {'$R' if x == 'r' else '$T'}, ptr addrspace(1) %in.{x}, i32 %i\n"
    text += "".join(f"%{x} = load $T, ptr addrspace(1) %at.{x}\n" for x in "abc")
    text += re.sub(r"#([-.\d]+)", r"\1" if lanes == 1 else rf"splat ({case.source} \1)", case.body)
    text += "\nstore $R %r, ptr addrspace(1) %at.r\nret void\n}\n"
    return text.replace("$T", shaped(case.source)).replace("$R", shaped(case.result)).replace("$B", shaped("i1"))


def build(module: str) -> bytes:
    triple, kind = ("amdgcn-amd-amdhsa", "obj") if AMD else ("nvptx64-nvidia-cuda", "asm")
    with tempfile.NamedTemporaryFile() as file:
        flags = [f"-mtriple={triple}", f"-mcpu={TARGET}", f"-filetype={kind}", "-o", file.name]
        subprocess.run([LLVM_TOOLS / "llc", *flags], input=module.encode(), check=True)
        if not AMD:
            return file.read()
        return subprocess.check_output([LLVM_TOOLS / "ld.lld", "-shared", file.name, "-o", "-"])


def failure(name: str, case: Case, lanes: int, uniform: bool) -> str | None:
    operands, expected = inputs(case.source), encode(case.result, case.expected)
    actual = ~expected
    try:
        launch(name, *((COUNT, 1) if uniform else (1, COUNT // lanes)), 0, *operands.copy(), actual)
    except SimulatorError as fault:
        return str(fault)
    wrong = (actual != expected) & np.asarray(case.valid, bool)
    if case.result in FLOATS:
        wrong &= ~(np.isnan(decode(case.result, actual)) & np.isnan(decode(case.result, expected)))
    if not wrong.any():
        return None
    i = wrong.argmax()
    return f"{wrong.sum()} wrong; {[hex(x) for x in operands[:, i]]} gave {actual[i]:#x}, not {expected[i]:#x}"


def main() -> None:
    np.seterr(all="ignore")
    cases = [case for ty in INTEGERS for case in integer_cases(ty)]
    forms = [(case, 1, True) for case in cases if AMD and BITS[case.source] >= 32]
    cases += [case for ty in FLOATS for case in float_cases(ty)]
    forms += [(case, lanes, False) for case in cases for lanes in (1, 4) if lanes == 1 or BITS[case.source] < 64]
    load(build("".join(kernel(f"k{i}", *form) for i, form in enumerate(forms))))
    failures = [
        f"{TARGET}: {case.body!r} on {lanes} x {case.source} to {case.result}{', uniform' * uniform}: {found}"
        for i, (case, lanes, uniform) in enumerate(forms)
        if (found := failure(f"k{i}", case, lanes, uniform))
    ]
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
