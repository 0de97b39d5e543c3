"""The ops on a float's sign, exponent and neighbours."""

import math

from .._native import Tensor
from .pointwise import rounded
from .rules import Op, rule

INTEGERS = {"f16": "i16", "bf16": "i16", "f32": "i32", "f64": "i64"}


@rule("angle")
def angle(op: Op, x: Tensor) -> Tensor:
    x = rounded(op, x)
    return x.ne(x).select(x, x.lt(0).convert(x.dtype) * math.pi)


@rule("nextafter")
def next_after(op: Op, x: Tensor, y: Tensor) -> Tensor:
    x, y = op.tensor(x, op.dtype), op.tensor(y, op.dtype)
    bits = x.bitcast(INTEGERS[op.dtype])
    moved = (x.lt(y) ^ x.lt(0)).select(bits + 1, bits - 1).bitcast(op.dtype)
    least = op.tensor(1, bits.dtype).bitcast(op.dtype).copysign(y)
    return (x.ne(x) | y.ne(y)).select(math.nan, x.eq(y).select(y, x.eq(0).select(least, moved)))


@rule("frexp.Tensor")
def split(op: Op, x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.convert("f64")
    lift = x.abs().lt(2.0**-1022).convert("i64") * 64
    bits = (x * lift.convert("f64").exp2()).bitcast("i64")
    field = bits >> 52 & 2047
    is_special = field.eq(0) | field.eq(2047)
    significand = (bits - (field - 1022 << 52)).bitcast("f64")
    return is_special.select(x, significand), is_special.select(0, field - 1022 - lift)
