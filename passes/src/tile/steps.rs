//! The loop of a scan or a scatter: one tile of the reduced axes at a time, each with its own reads and writes.
//!
//! A scatter's tile has one point along them. A scan's may have many, which `tile.scan` combines side by side.

use sateen_core::keywords::Combiner;
use sateen_core::target::Target;
use sateen_dialects::fusion::ScanOp;
use sateen_dialects::ir::{Builder, Scalar, Type, Value};
use sateen_dialects::tile;

use super::frame::{Frame, Sink};
use super::powers;

/// A bound on a carried exponent, which keeps it from wrapping.
const MAX_EXPONENT: i64 = 1 << 30;

/// How a scan is carried from step to step.
#[derive(Clone, Copy)]
enum Carry {
    /// As one number. For `f32` sums and products that is an `f64`, whose error does not grow with the length.
    Whole(Scalar),
    /// As a significand and an exponent, which gives an `f32` product more range than a GPU's slow `f64` would.
    Split,
}

/// The side of the tile that a scan runs along, if that has several points, and the tile's extent.
#[derive(Clone, Copy)]
struct Step(Option<(usize, [Value; 2])>);

impl Step {
    /// Combines `carried` with each prefix of `terms`, and with all of them.
    fn scan(self, b: Builder, kind: Combiner, carried: Value, terms: Value) -> [Value; 2] {
        let Some((side, extent)) = self.0 else { return [b.combine(kind, carried, terms); 2] };
        let prefixes = b.emit(tile::Scan { kind, input: terms, axis: side as i64 });
        let total = tile::reduce(b, kind, terms, side, extent);
        [b.combine(kind, b.spread(carried, terms.ty()), prefixes), b.combine(kind, carried, total)]
    }
}

impl Carry {
    fn of(op: ScanOp, target: &Target) -> Self {
        match (op.kind(), op.result().scalar()) {
            (Combiner::Prod, Scalar::F32) if target.has_subgroups() => Self::Split,
            (Combiner::Sum | Combiner::Prod, Scalar::F32) => Self::Whole(Scalar::F64),
            (_, scalar) => Self::Whole(scalar),
        }
    }

    /// The state before the first step, in the shape of `ty`.
    fn start(self, b: Builder, combiner: Combiner, ty: Type) -> Vec<Value> {
        match self {
            Self::Whole(scalar) => vec![b.identity(combiner, ty.with(scalar))],
            Self::Split => vec![b.int(ty, 1), b.int(ty.with(Scalar::I32), 0)],
        }
    }

    /// Takes `terms` into `state`, and gives the results up to each.
    fn advance(self, b: Builder, combiner: Combiner, step: Step, state: &mut [Value], terms: Value) -> Value {
        if let Self::Whole(scalar) = self {
            let results;
            [results, state[0]] = step.scan(b, combiner, state[0], b.resize(terms, scalar));
            return b.resize(results, terms.scalar());
        }
        let [factors, shifts] = powers::split(b, terms);
        let [significands, product] = step.scan(b, Combiner::Prod, state[0], factors);
        let [exponents, exponent] = step.scan(b, Combiner::Sum, state[1], shifts);
        let [significand, excess] = powers::split(b, product);
        state[0] = significand;
        let bounds = [-MAX_EXPONENT, MAX_EXPONENT].map(|bound| b.int(excess.ty(), bound));
        state[1] = b.min(b.max(b.add(exponent, excess), bounds[0]), bounds[1]);
        powers::join(b, [significands, exponents])
    }
}

pub fn walk(b: Builder, frame: &Frame, sinks: &[Sink], target: &Target) {
    let fusion = frame.fusion;
    let shape = frame.shape();
    let is_along = |side: &usize| frame.schedule.axes[*side].is_some_and(|axis| fusion.reduced.contains(&axis));
    let side = (0..2).find(is_along).filter(|&side| shape[side] > 1);
    let across = [0, 1].map(|other| if Some(other) == side { 1 } else { shape[other] });
    let shaped = |ty: Type, own: [i64; 2]| if shape == [1, 1] { ty } else { ty.tile(own) };

    let scans = fusion.op.body().ops_of::<ScanOp>();
    let start = |&op: &ScanOp| Carry::of(op, target).start(b, op.kind(), shaped(op.result().ty(), across));
    let starts: Vec<_> = scans.iter().map(start).collect();
    let steps = fusion.reduced.iter().fold(b.index(1), |count, &axis| b.mul(count, frame.tiles(b, axis)));
    b.for_loop([b.index(0), steps, b.index(1)], &starts.concat(), |b, number, carried| {
        let mut here = frame.clone();
        here.enter(b, &fusion.reduced, number);
        let step = Step(side.map(|side| (side, here.extent(b, shape))));
        let mut next = vec![];
        for (&op, start) in scans.iter().zip(&starts) {
            let mut state = carried[next.len()..][..start.len()].to_vec();
            let terms = b.spread(here.get(b, op.input()), shaped(op.result().ty(), shape));
            let results = Carry::of(op, target).advance(b, op.kind(), step, &mut state, terms);
            here.values.insert(op.result(), results);
            next.extend(state);
        }
        here.finish(b, sinks);
        next
    });
}
