//! What each elementwise op means for one element, in `arith` and `math`.
//!
//! An element is *computed* in a signless type, with half precision widened to `f32`, and *stored* in its own type,
//! with a boolean as a byte. No op here traps or is undefined for any bits, since padding lanes run them too.

use sateen_core::element::scalar_of;
use sateen_core::keywords::{Binary, Combiner, Predicate, Reduction, Unary};
use sateen_dialects::ir::{Attr, Builder, Cmp, Scalar, Value};
use sateen_dialects::{arith, fusion, math, tile};
use sateen_runtime::DType;

use super::philox::philox;
use crate::math::{ACCURATE, NONPOSITIVE, digamma, lgamma};

/// The type in which elements of `dtype` lie in memory.
pub fn stored_type(dtype: DType) -> Scalar {
    if is_unsigned(dtype) { Scalar::I8 } else { scalar_of(dtype) }
}

/// The type in which elements of `dtype` are computed.
pub fn computed_type(dtype: DType) -> Scalar {
    match dtype {
        DType::U8 => Scalar::I8,
        DType::F16 | DType::BF16 => Scalar::F32,
        _ => scalar_of(dtype),
    }
}

fn is_unsigned(dtype: DType) -> bool {
    matches!(dtype, DType::Bool | DType::U8)
}

/// A computed element as it is stored.
pub fn to_stored(b: Builder, x: Value, dtype: DType) -> Value {
    if dtype == DType::Bool { b.convert(arith::EXTUI, x, Scalar::I8) } else { b.resize(x, stored_type(dtype)) }
}

/// A stored element as it is computed.
pub fn from_stored(b: Builder, x: Value, dtype: DType) -> Value {
    if dtype == DType::Bool { b.compare(Cmp::Ne, x, b.int(x.ty(), 0)) } else { b.resize(x, computed_type(dtype)) }
}

/// The one value of a constant whose elements are all the same.
pub fn constant(b: Builder, value: Attr, dtype: DType) -> Value {
    let ty = b.ty(computed_type(dtype));
    value.as_float().map_or_else(|| b.int(ty, value.as_int().expect("it is a number")), |value| b.float(ty, value))
}

/// An op of one operand.
pub fn unary(b: Builder, op: Unary, x: Value, dtype: DType) -> Value {
    if !dtype.is_float() {
        let negated = || b.sub(b.int(x.ty(), 0), x);
        return match op {
            Unary::Not => b.not(x),
            Unary::Neg => negated(),
            Unary::Abs if !is_unsigned(dtype) => b.max(x, negated()),
            _ => x,
        };
    }
    let marked = |result: Value, flag: &str| {
        result.op().expect("an op made it").set_attr(flag, Attr::unit(b.at));
        result
    };
    let opcode = match op {
        Unary::Exp if is_below_maximum(x) => return marked(b.unary(math::EXP, x), NONPOSITIVE),
        Unary::Exp2 => return marked(b.unary(math::EXP2, x), ACCURATE),
        Unary::Not => return b.not(x),
        Unary::Lgamma => return lgamma(b, x),
        Unary::Digamma => return digamma(b, x),
        Unary::Neg => arith::NEGF,
        Unary::Abs => math::ABSF,
        Unary::Round => math::ROUNDEVEN,
        Unary::Floor => math::FLOOR,
        Unary::Ceil => math::CEIL,
        Unary::Exp => math::EXP,
        Unary::Log => math::LOG,
        Unary::Sqrt => math::SQRT,
        Unary::Rsqrt => math::RSQRT,
        Unary::Sin => math::SIN,
        Unary::Cos => math::COS,
        Unary::Tanh => math::TANH,
        Unary::Erf => math::ERF,
        Unary::Trunc => math::TRUNC,
        Unary::Expm1 => math::EXPM1,
        Unary::Log2 => math::LOG2,
        Unary::Log10 => math::LOG10,
        Unary::Log1p => math::LOG1P,
        Unary::Tan => math::TAN,
        Unary::Asin => math::ASIN,
        Unary::Acos => math::ACOS,
        Unary::Atan => math::ATAN,
        Unary::Sinh => math::SINH,
        Unary::Cosh => math::COSH,
        Unary::Asinh => math::ASINH,
        Unary::Acosh => math::ACOSH,
        Unary::Atanh => math::ATANH,
        Unary::Erfc => math::ERFC,
    };
    b.unary(opcode, x)
}

/// Whether `x` is a value less the maximum of its row, and so not above 0.
fn is_below_maximum(x: Value) -> bool {
    let Some(difference) = x.defining::<arith::SubFOp>() else { return false };
    let subtrahend = difference.rhs();
    let reduction = match subtrahend.defining::<tile::BroadcastOp>() {
        Some(broadcast) => broadcast.input().defining::<tile::ReduceOp>().map(|it| (it.kind(), it.input())),
        None => subtrahend.defining::<fusion::ReduceOp>().map(|it| (it.kind(), it.input())),
    };
    reduction == Some((Combiner::Max, difference.lhs()))
}

/// An op of two operands.
pub fn binary(b: Builder, op: Binary, x: Value, y: Value, dtype: DType) -> Value {
    match op {
        Binary::Add | Binary::Max if dtype == DType::Bool => b.or(x, y),
        Binary::Mul | Binary::Min if dtype == DType::Bool => b.and(x, y),
        Binary::Add => b.add(x, y),
        Binary::Sub => b.sub(x, y),
        Binary::Mul => b.mul(x, y),
        Binary::Max => b.combine(combiner(Reduction::Max, dtype), x, y),
        Binary::Min => b.combine(combiner(Reduction::Min, dtype), x, y),
        Binary::And => b.and(x, y),
        Binary::Or => b.or(x, y),
        Binary::Xor => b.binary(arith::XORI, x, y),
        Binary::Div if dtype.is_float() => b.div(x, y),
        Binary::Rem if dtype.is_float() => b.rem(x, y),
        Binary::Div | Binary::Rem => divide(b, op == Binary::Rem, x, y, dtype),
        Binary::Pow if dtype.is_float() => b.binary(math::POWF, x, y),
        Binary::Pow if dtype == DType::U8 => {
            let [x, y] = [x, y].map(|value| b.convert(arith::EXTUI, value, Scalar::I16));
            b.resize(b.binary(math::IPOWI, x, y), Scalar::I8)
        }
        Binary::Pow => b.binary(math::IPOWI, x, y),
        Binary::Shl | Binary::Shr => shift(b, op == Binary::Shl, x, y, dtype),
        Binary::Atan2 => atan2(b, x, y),
        Binary::Copysign => b.binary(math::COPYSIGN, x, y),
        Binary::Philox => philox(b, x, y),
    }
}

/// MLIR would fold two constant zeros to NaN. A unit with the sign of `x` gives the same angle.
fn atan2(b: Builder, y: Value, x: Value) -> Value {
    let is_zero = |value: Value| b.compare(Cmp::Eq, value, b.float(value.ty(), 0.0));
    let unit = b.binary(math::COPYSIGN, b.float(x.ty(), 1.0), x);
    b.binary(math::ATAN2, y, b.select(b.and(is_zero(y), is_zero(x)), unit, x))
}

/// A count that is negative or beyond the width shifts every bit out.
fn shift(b: Builder, is_left: bool, x: Value, count: Value, dtype: DType) -> Value {
    let most = b.int(x.ty(), i64::from(x.scalar().bits()) - 1);
    let shifted = |opcode| b.binary(opcode, x, b.combine(Combiner::UnsignedMin, count, most));
    if !is_left && !is_unsigned(dtype) {
        return shifted(arith::SHRSI);
    }
    let kept = shifted(if is_left { arith::SHLI } else { arith::SHRUI });
    b.select(b.compare_unsigned(Cmp::Le, count, most), kept, b.int(x.ty(), 0))
}

/// The element of type `to` that has the bits of `x`.
pub fn bitcast(b: Builder, x: Value, from: DType, to: DType) -> Value {
    from_stored(b, b.convert(arith::BITCAST, to_stored(b, x, from), stored_type(to)), to)
}

/// Divides by 1 where the hardware would trap, which gives the right remainder too.
fn divide(b: Builder, wants_remainder: bool, x: Value, y: Value, dtype: DType) -> Value {
    let int = |value| b.int(x.ty(), value);
    let by_zero = b.compare(Cmp::Eq, y, int(0));
    let (traps, [quotient, remainder]) = if is_unsigned(dtype) {
        (by_zero, [arith::DIVUI, arith::REMUI])
    } else {
        let is_lowest = b.compare(Cmp::Eq, x, b.identity(Combiner::Max, x.ty()));
        (b.or(by_zero, b.and(is_lowest, b.compare(Cmp::Eq, y, int(-1)))), [arith::DIVSI, arith::REMSI])
    };
    let result = b.binary(if wants_remainder { remainder } else { quotient }, x, b.select(traps, int(1), y));
    if wants_remainder { result } else { b.select(by_zero, int(0), result) }
}

/// A comparison of elements of `dtype`.
pub fn compare(b: Builder, predicate: Predicate, x: Value, y: Value, dtype: DType) -> Value {
    let cmp = [Cmp::Eq, Cmp::Ne, Cmp::Lt, Cmp::Le, Cmp::Gt, Cmp::Ge][predicate as usize];
    if is_unsigned(dtype) { b.compare_unsigned(cmp, x, y) } else { b.compare(cmp, x, y) }
}

/// Converts an element, rounding it to the type that it comes from as well as to the one that it goes to.
pub fn convert(b: Builder, x: Value, from: DType, to: DType) -> Value {
    let rounded = |x, dtype| b.resize(b.resize(x, scalar_of(dtype)), computed_type(dtype));
    let x = if from.is_float() { rounded(x, from) } else { x };
    match (from.is_float(), to.is_float()) {
        _ if from == to => x,
        _ if to == DType::Bool => b.compare(Cmp::Ne, x, b.int(x.ty(), 0)),
        (true, true) => rounded(x, to),
        (true, false) => saturate(b, x, to),
        (false, true) => {
            // Rounding twice could differ from rounding once, so go through a type that holds the integer.
            let x = if (from, to) == (DType::I64, DType::BF16) { to_53_bits(b, x) } else { x };
            let wide = if to == DType::BF16 && from.bytes() >= 4 { Scalar::F64 } else { computed_type(to) };
            rounded(b.convert(if is_unsigned(from) { arith::UITOFP } else { arith::SITOFP }, x, wide), to)
        }
        (false, false) if is_unsigned(from) => b.convert(arith::EXTUI, x, computed_type(to)),
        (false, false) => b.resize(x, computed_type(to)),
    }
}

/// An `i64` rounded to odd so that an `f64` holds it, after which it still rounds to a shorter float as it did.
fn to_53_bits(b: Builder, x: Value) -> Value {
    const DROPPED: i64 = (1 << 11) - 1;
    let int = |value| b.int(x.ty(), value);
    let odd = b.and(b.or(x, b.add(b.and(x, int(DROPPED)), int(DROPPED))), int(!DROPPED));
    b.select(b.compare_unsigned(Cmp::Lt, b.add(x, int(1 << 53)), int(1 << 54)), x, odd)
}

/// Truncates a float to an integer, with the nearest limit for what is out of range and 0 for NaN.
fn saturate(b: Builder, x: Value, to: DType) -> Value {
    let target = computed_type(to);
    let lowest = if is_unsigned(to) { 0 } else { -1_i64 << (target.bits() - 1) };
    let highest = if is_unsigned(to) { 255 } else { !lowest };
    let wide = x.ty().with(if target == Scalar::I64 { Scalar::I64 } else { Scalar::I32 });
    let too_low = b.compare(Cmp::Le, x, b.float(x.ty(), lowest as f64));
    let too_high = b.compare(Cmp::Ge, x, b.float(x.ty(), highest as f64 + 1.0));
    let truncated = b.select(b.compare(Cmp::Ne, x, x), b.int(wide, 0), b.convert(arith::FPTOSI, x, wide.scalar()));
    b.resize(b.select(too_high, b.int(wide, highest), b.select(too_low, b.int(wide, lowest), truncated)), target)
}

/// How a primitive reduction combines elements of `dtype`; booleans are combined as stored.
pub fn combiner(kind: Reduction, dtype: DType) -> Combiner {
    match kind {
        Reduction::Sum if dtype == DType::Bool => Combiner::UnsignedMax,
        Reduction::Prod if dtype == DType::Bool => Combiner::UnsignedMin,
        Reduction::Sum => Combiner::Sum,
        Reduction::Prod => Combiner::Prod,
        Reduction::Max if is_unsigned(dtype) => Combiner::UnsignedMax,
        Reduction::Min if is_unsigned(dtype) => Combiner::UnsignedMin,
        Reduction::Max => Combiner::Max,
        Reduction::Min => Combiner::Min,
        _ => Combiner::First,
    }
}
