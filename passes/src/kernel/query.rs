//! Questions about a kernel's ops that the CPU's passes and the GPU's both ask.

use sateen_core::keywords::Combiner;
use sateen_dialects::fusion::ScanOp;
use sateen_dialects::graph::Fusion;
use sateen_dialects::ir::{Dialect, Op, Opcode, Scalar, Type, Value, View};
use sateen_dialects::scf::ForOp;

/// The bytes in a scalar, a vector, a tile or a buffer. Too many to count are `i64::MAX`.
pub fn bytes(ty: Type) -> i64 {
    ty.shape().into_iter().fold(ty.scalar().bytes(), i64::saturating_mul)
}

/// The axis of a `tile.iota`, a `tile.reduce`, a `tile.scan` or an access through a tensor map.
pub fn axis_of(op: Op) -> usize {
    let axis = match op.view() {
        View::TileIota(iota) => iota.axis(),
        View::TileReduce(reduce) => reduce.axis(),
        View::TileScan(scan) => scan.axis(),
        View::TileTmaLoad(load) => load.axis(),
        View::TileTmaStore(store) => store.axis(),
        _ => 0,
    };
    usize::from(axis == 1)
}

/// The memory or tile that the offsets of a `tile.gather`, a `tile.scatter` or a `tile.take` point into.
pub fn indexed(op: Op) -> Value {
    match op.view() {
        View::TileGather(gather) => gather.base(),
        View::TileScatter(scatter) => scatter.base(),
        View::TileTake(take) => take.input(),
        _ => unreachable!("{} has no offsets", op.name()),
    }
}

/// Whether a reduction of `length` products fuses them with its adds. A sum of two does not, so that equal ones cancel.
pub fn fuses_products(combiner: Combiner, length: i64) -> bool {
    combiner == Combiner::Sum && length != 2
}

/// The most points along its last reduced axis that an ordered fusion may take at once.
pub fn longest_ordered_step(fusion: &Fusion) -> i64 {
    let longest = |scan: ScanOp| match (scan.kind(), scan.result().scalar()) {
        // An `f32` holds the product of this many significands.
        (Combiner::Prod, Scalar::F32) => 64,
        // A part of such a product may be out of range though no prefix is.
        (Combiner::Prod, Scalar::F64) => 1,
        _ => i64::MAX,
    };
    fusion.op.body().ops_of().into_iter().map(longest).min().unwrap_or(1)
}

/// Whether `op` gets a tile from memory.
pub fn is_read(op: Op) -> bool {
    matches!(op.opcode(), Opcode::TileLoad | Opcode::TileGather)
}

/// Whether `op` puts a tile in memory.
pub fn is_write(op: Op) -> bool {
    matches!(op.opcode(), Opcode::TileStore | Opcode::TileScatter | Opcode::TileAtomic)
}

/// Whether `op` only computes, and needs no element of its operands but the one at the same place.
pub fn is_elementwise(op: Op) -> bool {
    matches!(op.dialect(), Dialect::Arith | Dialect::Math)
        || matches!(op.opcode(), Opcode::TileBroadcast | Opcode::TileSplat | Opcode::TileIota)
}

/// Whether `op` gives a quotient or a remainder.
pub fn is_division(op: Op) -> bool {
    op.as_binary().is_some_and(|(opcode, ..)| opcode.is_division())
}

/// The outermost loop around `op` before which all of `values` are known, or else `op` itself.
pub fn outermost(op: Op, values: &[Value]) -> Op {
    let holds = |outer: Op, value: &Value| value.block().parent().ancestors().any(|op| op == outer);
    let outside = op.ancestors().skip(1).take_while(|&outer| !values.iter().any(|value| holds(outer, value)));
    outside.filter(|outer| outer.isa::<ForOp>()).last().unwrap_or(op)
}
