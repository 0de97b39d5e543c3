//! Replaces a `graph.call` with the launch that it holds.

use sateen_dialects::graph::{split_operands, written_operands};
use sateen_dialects::ir::{Attr, Builder, Op, Result};

use super::outline::Kernels;

pub fn inline(call: Op, kernels: &mut Kernels) -> Result {
    let (b, (tensors, sizes), arguments) = (Builder::before(call), split_operands(call), call.body().arguments());
    if tensors.len() + sizes.len() != arguments.len() {
        return Err(call.error("this call must go through `fuse` before `plan`"));
    }
    arguments.into_iter().zip(call.operands()).for_each(|(argument, operand)| argument.replace_with(operand));
    let mut symbol = None;
    for op in call.body().ops() {
        b.adopt(op);
        match op.name() {
            "builtin.module" => symbol = Some(kernels.adopt(op)),
            "plan.launch" => {
                let symbol = symbol.as_ref().ok_or_else(|| op.error("a call's launch must follow its kernel"))?;
                op.set_attr("kernel", Attr::symbol(b.at, symbol));
            }
            // All memory but the arguments' is aligned.
            "plan.measure" if op.operand(0).op().is_some() => op.replace_with(&[Builder::before(op).index(0)]),
            _ => {}
        }
    }
    call.replace_with(&written_operands(call));
    Ok(())
}
