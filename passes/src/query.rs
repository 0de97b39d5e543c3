//! Questions about a kernel's ops that the CPU's passes and the GPU's both ask.

use sateen_dialects::ir::{Op, Type, Value};
use sateen_dialects::keywords::Combiner;

/// The bytes in a scalar, a vector, a tile or a buffer. Too many to count are `i64::MAX`.
pub fn bytes(ty: Type) -> i64 {
    ty.shape().into_iter().fold(ty.scalar().bytes(), i64::saturating_mul)
}

/// The axis of a `tile.iota`, a `tile.reduce` or an access through a tensor map.
pub fn axis_of(op: Op) -> usize {
    usize::from(op.int("axis") == Some(1))
}

/// Whether a reduction of `length` products fuses them with its adds. A sum of two does not, so that equal ones cancel.
pub fn fuses_products(combiner: Combiner, length: i64) -> bool {
    combiner == Combiner::Sum && length != 2
}

/// Whether `op` gets a tile from memory.
pub fn is_read(op: Op) -> bool {
    op.is("tile.load") || op.is("tile.gather")
}

/// Whether `op` only computes, and needs no element of its operands but the one at the same place.
pub fn is_elementwise(op: Op) -> bool {
    matches!(op.name().split_once('.'), Some(("arith" | "math", _) | ("tile", "broadcast" | "splat" | "iota")))
}

/// The outermost loop around `op` before which all of `values` are known, or else `op` itself.
pub fn outermost(op: Op, values: &[Value]) -> Op {
    let holds = |outer: Op, value: &Value| value.block().parent().ancestors().any(|op| op == outer);
    let outside = op.ancestors().skip(1).take_while(|&outer| !values.iter().any(|value| holds(outer, value)));
    outside.filter(|outer| outer.is("scf.for")).last().unwrap_or(op)
}
