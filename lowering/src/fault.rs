//! How a kernel reports a fault in the runtime's [`Status`], and how it stops once its call has failed.

use std::mem::offset_of;

use sateen_dialects::ir::{Builder, Cmp, Op, Scalar, Value};
use sateen_dialects::keywords::Update;
use sateen_runtime::plan::Status;

use crate::ops::{atomic, llvm_type, offset};

/// Replaces each `tile.report` and `tile.exit`. `scope` is LLVM's name for all the threads of a launch.
pub fn lower(function: Op, scope: &str) {
    for op in function.descendants() {
        match op.name() {
            "tile.report" => report(op, scope),
            "tile.exit" => exit(op),
            _ => {}
        }
    }
}

/// The address of a field of the status, which a GPU's kernel has as a pointer and a CPU's still as a memref.
fn field(b: Builder, status: Value, bytes: usize) -> Value {
    let mut pointer = status;
    if status.ty().container().is_some() {
        let address = b.value("memref.extract_aligned_pointer_as_index", &[status], b.ty(Scalar::Index), &[]);
        pointer = b.value("llvm.inttoptr", &[b.resize(address, Scalar::I64)], llvm_type(b, "!llvm.ptr"), &[]);
    }
    offset(b, pointer, bytes as i32)
}

/// Only the thread that claims the code writes the values, so the three belong together.
fn report(op: Op, scope: &str) {
    let b = Builder::before(op);
    let [status, code, call, index, bound] = op.operands()[..] else { unreachable!("the op was verified") };
    let store = |b: Builder, value, bytes| _ = b.op("llvm.store", &[value, field(b, status, bytes)], &[], &[]);
    store(b, b.resize(call, Scalar::I64), offset_of!(Status, call));
    let code = b.resize(code, Scalar::I32);
    let none = b.int(code.ty(), 0);
    let earlier = atomic(b, Update::CompareSwap, field(b, status, offset_of!(Status, code)), &[code, none], scope);
    b.when(b.compare(Cmp::Eq, earlier, none), |b| {
        store(b, index, offset_of!(Status, values));
        store(b, bound, offset_of!(Status, values) + size_of::<i64>());
    });
    op.erase();
}

/// Moves the rest of the kernel into a branch.
fn exit(op: Op) {
    let b = Builder::before(op);
    let [status, call, has_failed] = op.operands()[..] else { unreachable!("the op was verified") };
    let mut rest: Vec<_> = std::iter::successors(op.next(), |op| op.next()).collect();
    rest.pop();
    let failed_call = b.value("llvm.load", &[field(b, status, offset_of!(Status, call))], b.ty(Scalar::I64), &[]);
    let is_sound = b.compare(Cmp::Ne, failed_call, b.resize(call, Scalar::I64));
    b.when(b.and(is_sound, b.not(has_failed)), |b| rest.into_iter().for_each(|op| b.adopt(op)));
    op.erase();
}
