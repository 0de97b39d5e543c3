//! Copies the tensors that must have memory of their own, before any are fused.
//!
//! - A result shares memory neither with an argument nor with another result.
//! - Each operand of a `graph.call` is contiguous memory by the time it runs, and a written one is the call's alone.
//! - The *destination* of an update or a scatter, into whose memory its kernel writes, has no other user. `plan`
//!   removes such a copy again where the order of the kernels lets the original be overwritten.

use std::collections::HashSet;

use sateen_core::graph::{Kind, TensorType};
use sateen_dialects::graph::{CallOp, ConstantOp, KindExt, STRIDED, STRIDES, TensorTypeExt, UNDEFINED};
use sateen_dialects::ir::{Builder, Op, Result, Type, Value, View};

pub fn insert(function: Op) -> Result {
    copy_shared_results(function.body().terminator())?;
    for call in function.body().ops_of::<CallOp>() {
        copy_call_operands(function, call)?;
    }
    for op in function.body().ops() {
        match op.view() {
            View::GraphUpdate(update) => update.set_input(own_destination(op, update.input())?),
            View::GraphScatter(scatter) => scatter.set_input(own_destination(op, scatter.input())?),
            _ => {}
        }
    }
    Ok(())
}

/// The tensor that `op` overwrites.
pub fn destination(op: Op) -> Option<Value> {
    match op.view() {
        View::GraphUpdate(update) => Some(update.input()),
        View::GraphScatter(scatter) => Some(scatter.input()),
        _ => None,
    }
}

/// Whether `tensor` is an argument or a constant, whose memory is not the function's to give away.
fn is_borrowed(tensor: Value) -> bool {
    tensor.op().is_none_or(Op::isa::<ConstantOp>)
}

fn copy(b: Builder, tensor: Value, ty: Type) -> Result<Value> {
    let ty = TensorType::read(ty).map_err(|why| b.at.error(why))?;
    Ok(Kind::Convert(ty.dtype).write(b, &[tensor], &[], &ty))
}

/// A tensor like `tensor` in memory of its own, to which nothing is copied if its elements are undefined.
fn duplicate(b: Builder, tensor: Value) -> Result<Value> {
    match tensor.op().filter(|op| op.attr(UNDEFINED).is_some() && !op.isa::<ConstantOp>()) {
        Some(undefined) => Ok(b.remake(undefined, &undefined.operands(), &[tensor.ty()]).result()),
        None => copy(b, tensor, tensor.ty()),
    }
}

fn copy_shared_results(terminator: Op) -> Result {
    let mut seen = HashSet::new();
    let mut results = terminator.operands();
    for result in &mut results {
        if is_borrowed(*result) || !seen.insert(*result) {
            *result = copy(Builder::before(terminator), *result, result.ty())?;
        }
    }
    terminator.set_operands(&results);
    Ok(())
}

fn copy_call_operands(function: Op, call: CallOp) -> Result {
    let mut inputs = call.inputs();
    let written = call.written_inputs();
    for input in inputs.iter_mut().filter(|input| input.ty().container().is_some()) {
        let needs_copy = match input.op() {
            None if written.contains(input) => true,
            None => function.argument_attr(input.position(), STRIDES).is_some() && call.attr(STRIDED).is_none(),
            Some(op) => op.isa::<ConstantOp>() || (written.contains(input) && !input.has_one_use()),
        };
        if needs_copy {
            *input = duplicate(Builder::before(*call), *input)?;
        }
    }
    call.set_inputs(&inputs);
    Ok(())
}

/// `given` or a copy of it that `op` may overwrite, in the type of its result.
fn own_destination(op: Op, given: Value) -> Result<Value> {
    let b = Builder::before(op);
    let ty = op.result().ty();
    if let Some(undefined) = given.op().filter(|op| op.attr(UNDEFINED).is_some() && !given.has_one_use()) {
        Ok(b.remake(undefined, &undefined.operands(), &[ty]).result())
    } else if is_borrowed(given) || !given.has_one_use() || given.ty() != ty {
        copy(b, given, ty)
    } else {
        Ok(given)
    }
}
