//! The loop of a scan or a scatter: one point of the reduced axes at a time, each with its own reads and writes.
//!
//! A running `f32` sum is carried in `f64`, so that its error does not grow with the length.

use sateen_dialects::ir::{Builder, Op, Scalar, Value};
use sateen_dialects::keywords::Combiner;

use super::frame::{Frame, Sink};

pub fn walk(b: Builder, frame: &Frame, sinks: &[Sink]) {
    let fusion = frame.fusion;
    let running: Vec<_> = fusion.op.body().ops().into_iter().filter(|op| op.is("graph.running")).collect();
    let identity = |&op: &Op| {
        let (combiner, element) = (Combiner::of(op), op.result().scalar());
        let ty = b.ty(if (combiner, element) == (Combiner::Sum, Scalar::F32) { Scalar::F64 } else { element });
        b.identity(combiner, if frame.shape() == [1, 1] { ty } else { ty.tile(frame.shape()) })
    };
    let identities: Vec<_> = running.iter().map(identity).collect();
    let steps = fusion.reduced.iter().fold(b.index(1), |count, &axis| b.mul(count, fusion.extents[axis]));
    b.for_loop([b.index(0), steps, b.index(1)], &identities, |b, step, totals| {
        let mut here = frame.clone();
        here.enter(b, &fusion.reduced, step);
        let advance = |(&op, &total): (&Op, &Value)| {
            let term = b.resize(b.spread(here.get(b, op.operand(0)), total.ty()), total.scalar());
            let total = b.combine(Combiner::of(op), total, term);
            here.values.insert(op.result(), b.resize(total, op.result().scalar()));
            total
        };
        let totals = running.iter().zip(totals).map(advance).collect();
        here.finish(b, sinks);
        totals
    });
}
