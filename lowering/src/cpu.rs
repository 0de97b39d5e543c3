//! The CPU back end: the runtime's calling convention around a vectorised kernel.

use sateen_dialects::ir::{Attr, Block, Builder, Op, Result, Scalar, Value};
use sateen_passes::math::EXPAND_MATH;
use sateen_passes::target::CACHE_LINE;
use sateen_passes::{Stage, VECTORIZE, kernel};
use sateen_runtime::bf16;

use crate::ops::{TO_LLVM, intrinsic, llvm_type, memref_at, offset};
use crate::{Lowering, SCRATCH_BYTES};

pub const LOWERING: Lowering = Lowering {
    stages: &[VECTORIZE, EXPAND_MATH, LOWER],
    // The loops are vectorised and unrolled already, so most of `-O2` would only cost time.
    optimizations: "function(early-cse,instcombine<no-verify-fixpoint>,simplifycfg,loop-mssa(licm,loop-rotate,licm),\
        early-cse,simplifycfg)",
    link: Some(&["-shared", "-z", "defs", "-z", "norelro", "--no-rosegment", "--hash-style=gnu"]),
    extension: "so",
    work_around: |_| {},
    tracer: crate::trace::CPU,
};

const LOWER: Stage = Stage {
    name: "lower-cpu",
    summary: "Wraps each kernel in a loop over grid points, puts its buffers in scratch memory, and converts it to LLVM",
    run: |module| {
        kernel::for_each(module, TO_LLVM, |function, target| {
            crate::trace::lower(function, target);
            crate::fault::lower(function, "");
            wrap(function)
        })
    },
};

/// Retypes every `bf16`, which by now is only moved, as its bits. LLVM would carry one across a branch as an `f32`,
/// and round it back with a library call.
fn bf16_as_bits(function: Op) {
    let is_bf16 = |value: &Value| value.ty().try_scalar() == Some(Scalar::BF16);
    for op in [function].into_iter().chain(function.descendants()) {
        let arguments = op.blocks().into_iter().flat_map(Block::arguments);
        for value in arguments.chain(op.results()).filter(is_bf16) {
            value.set_type(value.ty().with(Scalar::I16));
            if let Some(number) = value.constant().and_then(Attr::as_float) {
                op.set_attr("value", Attr::int(value.ty(), bf16::from_f64(number).to_bits().cast_signed().into()));
            }
        }
    }
}

/// Hides from LLVM that an `f32` came from an `f64`. To give its sign to an `f16`, LLVM would round the `f64` itself,
/// with a library call.
fn hide_narrowing(function: Op) {
    let narrows = |op: &Op| op.is("arith.truncf") && op.operand(0).scalar() == Scalar::F64;
    for op in function.descendants().into_iter().filter(narrows) {
        let b = Builder::before(op);
        let narrow = b.resize(op.operand(0), op.result().scalar());
        op.replace_with(&intrinsic(b, "llvm.arithmetic.fence", &[narrow], &[narrow.ty()]).results());
    }
}

/// Replaces `function` with `fn(parameters, first, end, scratch)`.
fn wrap(function: Op) -> Result {
    bf16_as_bits(function);
    hide_narrowing(function);
    let b = Builder::before(function);
    let (pointer, index) = (llvm_type(b, "!llvm.ptr"), b.ty(Scalar::Index));
    let name = function.string("sym_name").unwrap_or_default();
    let entry = b.function(&name, &[pointer, index, index, pointer], &[]);
    let [parameters, first, end, scratch] = entry.body().arguments()[..] else { unreachable!("it has four arguments") };
    let b = Builder::at_end(entry.body());
    for (position, argument) in (0..).zip(function.body().arguments()) {
        let slot = offset(b, parameters, 8 * position);
        argument.replace_with(match argument.ty().container() {
            Some(_) => memref_at(b, b.value("llvm.load", &[slot], pointer, &[]), argument.ty()),
            None => b.resize(b.value("llvm.load", &[slot], b.ty(Scalar::I64), &[]), Scalar::Index),
        });
    }
    let mut used = 0;
    for alloca in function.descendants().into_iter().filter(|op| op.is("memref.alloca")) {
        let ty = alloca.result().ty();
        let start = i32::try_from(used).map_err(|_| alloca.error("the kernel's tiles take more than 2 GiB"))?;
        alloca.replace_with(&[memref_at(b, offset(b, scratch, start), ty)]);
        // The odd line keeps buffers of equal size from meeting in the same cache sets.
        used += (ty.shape()[0] * ty.scalar().bytes() + 2 * CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
    }
    b.for_each([first, end, b.index(1)], |b, point| {
        for op in function.body().ops().into_iter().filter(|op| !op.is("func.return")) {
            b.adopt(op);
        }
        for op in b.block().parent().descendants().into_iter().filter(|op| op.is("tile.point")) {
            op.replace_with(&[point]);
        }
    });
    if entry.descendants().iter().any(|op| op.attr("nontemporal").and_then(Attr::as_int) == Some(1)) {
        // Streaming stores are weakly ordered, and the thread that waits for this one must see them.
        const SEQUENTIALLY_CONSISTENT: i64 = 7;
        b.op("llvm.fence", &[], &[], &[("ordering", Attr::i64(b.at, SEQUENTIALLY_CONSISTENT))]);
    }
    b.op("func.return", &[], &[], &[]);
    function.erase();
    entry.block().parent().set_attr(SCRATCH_BYTES, Attr::i64(b.at, used));
    Ok(())
}
