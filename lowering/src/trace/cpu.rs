//! On the CPU an event is a call to the runtime, which has the clock.

use sateen_dialects::ir::{Attr, Builder, Cmp, Op, Scalar};

use super::{Event, add_parameters};
use crate::ops::llvm_type;

pub fn lower(function: Op, events: &[Event]) {
    let b = Builder::at_start(function.body());
    let [buffer, limit, launch, first, count, recorder] = add_parameters(function, [b.ty(Scalar::Index); 6]);
    let point = b.value("tile.point", &[], b.ty(Scalar::Index), &[]);
    let is_wanted = b.compare_unsigned(Cmp::Lt, b.sub(point, first), count);
    let [recorder, place @ ..] = [recorder, buffer, limit, launch, point].map(|word| b.resize(word, Scalar::I64));
    let recorder = b.value("llvm.inttoptr", &[recorder], llvm_type(b, "!llvm.ptr"), &[]);
    for event in events {
        let b = Builder::before(event.op);
        let code = event.code.unwrap_or_else(|| event.op.operand(0));
        b.when(b.and(is_wanted, b.compare(Cmp::Ne, code, b.int(code.ty(), 0))), |b| {
            let value = event.value(b).unwrap_or_else(|| b.int(b.ty(Scalar::I64), 0));
            let operands = [&[recorder], &place[..], &[code, value]].concat();
            let attrs = [b.segments(&[operands.len(), 0]), ("op_bundle_sizes", Attr::ints32(b.at, &[]))];
            b.op("llvm.call", &operands, &[], &attrs);
        });
    }
}
