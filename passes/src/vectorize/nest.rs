//! One loop nest over a tile: what it computes, what it keeps for later nests, and how wide it runs.

use std::collections::HashSet;

use sateen_dialects::ir::{Builder, Op, Value};
use sateen_dialects::keywords::Combiner;
use sateen_dialects::tile::{self, Window};

use super::lanes::{Lanes, is_same};
use super::row::{Across, Row, Width};
use super::scratch::Buffer;
use super::{Kernel, is_tile};

/// A run of the main loop is unrolled to about this many ops, to keep the processor's units busy.
const RUN_OPS: usize = 24;
const MAX_UNROLL: usize = 4;
/// What an op of the `math` dialect or a division counts for.
const COSTLY_OP: usize = 12;
/// A value that takes more ops than this is kept for a later nest, rather than computed again.
const RECOMPUTED_OPS: usize = 2;

/// What a nest does with a tile.
#[derive(Clone, Copy)]
pub enum Sink {
    Store(Op),
    Reduce(Op, Buffer),
    Copy(Value, Buffer),
}

impl Sink {
    pub fn input(&self) -> Value {
        match *self {
            Self::Store(op) => tile::stored(op),
            Self::Reduce(op, _) => op.operand(0),
            Self::Copy(value, _) => value,
        }
    }

    fn op(&self) -> Option<Op> {
        match *self {
            Self::Store(op) | Self::Reduce(op, _) => Some(op),
            Self::Copy(..) => None,
        }
    }

    pub fn tiles(&self) -> Vec<Value> {
        self.op().map_or_else(
            || vec![self.input()],
            |op| op.operands().into_iter().filter(|&operand| is_tile(operand)).collect(),
        )
    }
}

pub struct Nest {
    pub sinks: Vec<Sink>,
    shape: [i64; 2],
    extent: [Value; 2],
    rows: Option<[Value; 2]>,
}

impl Nest {
    pub fn new(sink: Sink, extent: [Value; 2]) -> Self {
        Self { shape: tile::shape(sink.input()), sinks: vec![sink], extent, rows: None }
    }

    /// The same over a range of the extent's rows.
    pub fn only_rows(self, rows: [Value; 2]) -> Self {
        Self { rows: Some(rows), ..self }
    }

    /// Whether `sink` covers the same elements and needs none of the nest's results, and overwrites none.
    pub fn accepts(&self, kernel: &Kernel, sink: &Sink, extent: [Value; 2]) -> bool {
        let is_result =
            |value: &Value| self.sinks.iter().any(|sink| sink.op().is_some_and(|op| Some(op) == value.op()));
        let base = |sink: &Sink| if let Sink::Store(op) = sink { Some(op.operand(0)) } else { None };
        tile::shape(sink.input()) == self.shape
            && base(sink).is_none_or(|own| self.sinks.iter().all(|other| base(other) != Some(own)))
            && (0..2).all(|side| is_same(extent[side], self.extent[side]))
            && !self.cone(kernel, sink.tiles()).iter().any(is_result)
    }

    fn computes(&self, kernel: &Kernel, value: Value) -> Option<Op> {
        value.op().filter(|_| kernel.buffer(value, self.shape, self.extent).is_none())
    }

    /// The tiles that the nest reads or computes to get `open`.
    fn cone(&self, kernel: &Kernel, mut open: Vec<Value>) -> Vec<Value> {
        let (mut cone, mut seen) = (vec![], HashSet::new());
        while let Some(value) = open.pop() {
            if seen.insert(value) {
                cone.push(value);
                open.extend(
                    self.computes(kernel, value).into_iter().flat_map(Op::operands).filter(|&operand| is_tile(operand)),
                );
            }
        }
        cone
    }

    /// Roughly the instructions that each vector of `values` takes.
    fn cost(&self, kernel: &Kernel, values: &[Value]) -> usize {
        let cost = |&value: &Value| match self.computes(kernel, value).as_ref().map(Op::name) {
            _ if tile::shape(value)[1] < self.shape[1] => 0,
            Some("tile.splat" | "tile.broadcast" | "arith.constant") => 0,
            Some("math.fma" | "math.absf") | None => 1,
            Some(name)
                if name.starts_with("math.")
                    || name.contains("div")
                    || name.contains("rem")
                    || name == "tile.gather" =>
            {
                COSTLY_OP
            }
            Some(_) => 1,
        };
        values.iter().map(cost).sum()
    }

    /// The values of `cone` that a later nest needs and should not compute again.
    fn worth_keeping(&self, kernel: &Kernel, cone: &[Value], here: Op) -> Vec<Value> {
        let own: HashSet<Op> =
            cone.iter().filter_map(|value| value.op()).chain(self.sinks.iter().filter_map(Sink::op)).collect();
        let is_wanted = |&value: &Value| {
            self.computes(kernel, value).is_some_and(|op| op.block() == here.block())
                && tile::shape(value) == self.shape
                && self.shape[1] > 1
                && value.users().any(|user| !own.contains(&user) && !kernel.emitted.contains(&user))
                && self.cost(kernel, &self.cone(kernel, vec![value])) > RECOMPUTED_OPS
        };
        cone.iter().copied().filter(is_wanted).collect()
    }

    pub fn emit(mut self, b: Builder, kernel: &mut Kernel) {
        let cone = self.cone(kernel, self.sinks.iter().flat_map(Sink::tiles).collect());
        let zero = b.index(0);
        let last = self.sinks.last().and_then(Sink::op);
        let loads = cone.iter().filter_map(|&value| self.computes(kernel, value)).filter(|op| op.is("tile.load"));
        let loads: Vec<_> = loads.filter(|load| tile::shape(load.result()) == self.shape).collect();
        let prefetches = kernel.prefetches(b, last, self.shape, loads);
        let kept = last.map_or_else(Vec::new, |last| self.worth_keeping(kernel, &cone, last));
        let kept: Vec<_> = kept
            .into_iter()
            .map(|value| (value, Buffer { filled: Some(self.extent), ..kernel.allocate(value) }))
            .collect();
        self.sinks.extend(kept.iter().map(|&(value, buffer)| Sink::Copy(value, buffer)));

        let mut across = vec![];
        for sink in &self.sinks {
            let Sink::Reduce(op, result) = *sink else { continue };
            if op.int("axis") == Some(1) {
                across.push(Across { input: op.operand(0), combiner: Combiner::of(op), result });
            } else {
                let identity = b.identity(Combiner::of(op), op.result().ty());
                kernel.copy(b, [(identity, result, Some([b.index(1), self.extent[1]]))]);
            }
        }
        let width = self.width(kernel, &cone, across.len());
        let loops = Row { sinks: &self.sinks, across, width, prefetches };
        let row = |b: Builder, row: Value| {
            let mut start = Lanes::at_row(b, kernel, self.shape, self.extent, row);
            // What is the same all along the row is computed before the loops over it.
            for &value in cone.iter().filter(|&&value| tile::shape(value)[1] == 1) {
                start.get(b, value);
            }
            loops.emit(b, &start, self.extent[1]);
        };
        let [first, end] = self.rows.unwrap_or([zero, self.extent[0]]);
        if end.as_int() == Some(1) {
            row(b, zero)
        } else {
            b.for_each([first, end, b.index(1)], row)
        }
        kernel.emitted.extend(cone.iter().filter_map(|value| value.op()).chain(self.sinks.iter().filter_map(Sink::op)));
        kernel.buffers.extend(kept);
    }

    fn width(&self, kernel: &Kernel, cone: &[Value], accumulators: usize) -> Width {
        let wide: Vec<_> = cone.iter().copied().filter(|&value| tile::shape(value)[1] > 1).collect();
        let Some(bytes) = wide.iter().map(|value| value.scalar().bytes()).max() else {
            return Width { lanes: 1, unroll: 1, masks_the_rest: false };
        };
        let ops =
            wide.iter().filter_map(|&value| self.computes(kernel, value)).chain(self.sinks.iter().filter_map(Sink::op));
        let (mut is_scattered, mut is_narrow) = (false, false);
        for op in ops {
            is_scattered |= op.is("tile.gather");
            if op.is("tile.load") || op.is("tile.store") {
                let window = Window::of(op);
                let is_small = window.base.scalar().bytes() < 4;
                is_scattered |= window.strides[1].as_int() != Some(1) || (is_small && window.mask.is_some());
                is_narrow |= is_small;
            }
        }
        // Scattered and narrow elements are moved one at a time under a mask, and that code grows with the lanes.
        let lanes = kernel.target.vector_bytes / if is_scattered { bytes.max(4) } else { bytes };
        let most = if is_scattered {
            1
        } else {
            (kernel.target.registers as usize / 2 / accumulators.max(1)).clamp(1, MAX_UNROLL)
        };
        let unroll = 1 << (RUN_OPS / (self.cost(kernel, cone) + self.sinks.len())).clamp(1, most).ilog2();
        Width { lanes, unroll: (self.shape[1] / lanes).clamp(1, unroll), masks_the_rest: !is_scattered && !is_narrow }
    }
}
