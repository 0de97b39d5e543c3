//! Which of a fusion's reads are the same in every call.

use sateen_dialects::graph::{Access, BOUND, Fusion};
use sateen_dialects::ir::{Op, Value};

/// Whether `memory` is a bound argument, a constant, or made from those alone.
fn is_bound(memory: Value) -> bool {
    match memory.op() {
        None => memory.block().parent().argument_attr(memory.position(), BOUND).is_some(),
        Some(op) => op.is("graph.constant") || op.attr("once").is_some(),
    }
}

/// Whether a size on the host follows from bound arguments alone, or is checked to equal one of their own.
fn is_bound_size(size: Value) -> bool {
    let measures = |op: Op| matches!(op.name(), "graph.dim" | "graph.stride") && is_bound(op.operand(0));
    let checks = size.users().filter(|op| op.is("plan.check") && op.int("predicate") == Some(0));
    size.as_int().is_some() || checks.flat_map(Op::operands).chain([size]).filter_map(Value::op).any(measures)
}

/// Whether `access` reads the same elements, with the same values, until a bound argument changes.
pub fn is_weight(fusion: &Fusion, access: &Access) -> bool {
    let sizes =
        (0..fusion.sizes.len()).filter(|&axis| fusion.varies(access.index, axis)).map(|axis| &fusion.sizes[axis]);
    let mut is_given = |symbol: u32| !is_bound_size(fusion.reader.symbols[symbol as usize]);
    !access.writes
        && access.value.op().is_some_and(|read| read.operands().len() == 2)
        && is_bound(access.memory)
        && !sizes.chain([&access.offset]).any(|size| size.any_symbol(&mut is_given))
}
