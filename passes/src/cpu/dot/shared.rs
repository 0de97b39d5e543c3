//! The operands of several dots that are computed from one dot's result, as the weights of chained matmuls are.
//!
//! Packed each by its own dot, they would repeat the work that they share, such as an `exp`. So one nest computes them.

use std::collections::HashSet;

use sateen_dialects::ir::{Builder, Op, Value};
use sateen_dialects::tile::{self, DotOp, is_tile};

use crate::cpu::build::is_same;
use crate::cpu::kernel::Kernel;
use crate::cpu::scratch::Buffer;
use crate::kernel::query::is_elementwise;

/// A dot's operands, each with the part of it that is read.
fn operands(dot: DotOp) -> [(Value, [Value; 2]); 2] {
    [(dot.lhs(), [dot.rows(), dot.k()]), (dot.rhs(), [dot.k(), dot.columns()])]
}

/// The results of dots from which `operand` is computed, element by element.
fn sources(operand: Value) -> HashSet<Value> {
    let mut seen = HashSet::new();
    let mut open = vec![operand];
    while let Some(value) = open.pop() {
        let op = value.op().filter(|&op| seen.insert(value) && is_elementwise(op));
        open.extend(op.into_iter().flat_map(Op::operands).filter(|&operand| is_tile(operand)));
    }
    seen.retain(|value| value.defining::<DotOp>().is_some());
    seen
}

/// Puts an operand of `dot` in scratch memory together with those of later dots that have a source in common with it.
pub fn pack_together(b: Builder, kernel: &mut Kernel, dot: DotOp) {
    let later: Vec<Op> = dot.following().collect();
    for (operand, extent) in operands(dot) {
        let is_ready = |value: Value| {
            let is_before = |op: Op| op.block() == dot.block() && is_elementwise(op) && !later.contains(&op);
            value.op().is_some_and(is_before) && !kernel.buffers.contains_key(&value)
        };
        let own = sources(operand);
        let is_alike = |(other, read): &(Value, [Value; 2])| {
            is_ready(*other)
                && tile::shape(*other) == tile::shape(operand)
                && (0..2).all(|side| is_same(read[side], extent[side]))
                && !sources(*other).is_disjoint(&own)
        };
        let others: Vec<_> = later.iter().filter_map(|op| op.cast()).flat_map(operands).filter(is_alike).collect();
        if others.is_empty() || !is_ready(operand) {
            continue;
        }
        let mut packed: Vec<(Value, Buffer)> = vec![];
        for value in [operand].into_iter().chain(others.into_iter().map(|(other, _)| other)) {
            if packed.iter().all(|(known, _)| *known != value) {
                packed.push((value, Buffer { filled: Some(extent), ..kernel.allocate(value) }));
            }
        }
        kernel.copy(b, packed.iter().map(|&(value, buffer)| (value, buffer, Some(extent))));
        kernel.buffers.extend(packed);
    }
}
