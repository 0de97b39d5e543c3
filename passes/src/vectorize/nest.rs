//! One loop nest over a tile: rows, then unmasked runs of several vectors, then the columns that are left.

use std::collections::HashSet;

use sateen_dialects::ir::{Attr, Builder, Op, Value};
use sateen_dialects::keywords::Combiner;
use sateen_dialects::tile::{self, Window};

use super::lanes::{Lanes, is_same};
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
    fn input(&self) -> Value {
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

    fn tiles(&self) -> Vec<Value> {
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
}

/// A reduction along the rows, whose partial results stay in registers.
struct Across {
    input: Value,
    combiner: Combiner,
    result: Buffer,
}

impl Nest {
    pub fn new(sink: Sink, extent: [Value; 2]) -> Self {
        Self { shape: tile::shape(sink.input()), sinks: vec![sink], extent }
    }

    /// Whether `sink` covers the same elements and needs none of the nest's results.
    pub fn accepts(&self, kernel: &Kernel, sink: &Sink, extent: [Value; 2]) -> bool {
        let is_result =
            |value: &Value| self.sinks.iter().any(|sink| sink.op().is_some_and(|op| Some(op) == value.op()));
        tile::shape(sink.input()) == self.shape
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
        let is_copy = self.sinks.iter().all(|sink| sink.op().is_none());
        let kept =
            if is_copy { vec![] } else { self.worth_keeping(kernel, &cone, zero.op().expect("it is a constant")) };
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
        let row = |b: Builder, row: Value| {
            let mut start = Lanes::at_row(b, kernel, self.shape, self.extent, row);
            // What is the same all along the row is computed before the loops over it.
            for &value in cone.iter().filter(|&&value| tile::shape(value)[1] == 1) {
                start.get(b, value);
            }
            self.emit_row(b, &start, &across, &width);
        };
        if self.extent[0].as_int() == Some(1) {
            row(b, zero)
        } else {
            b.for_each([zero, self.extent[0], b.index(1)], row)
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

    fn emit_row(&self, b: Builder, start: &Lanes, across: &[Across], width: &Width) {
        let (columns, zero) = (self.extent[1], b.index(0));
        let identities = |lanes: i64| -> Vec<Value> {
            let ty = |input: Value| if lanes == 1 { input.ty().element() } else { input.ty().vector(lanes) };
            across.iter().map(|reduction| b.identity(reduction.combiner, ty(reduction.input))).collect()
        };
        let run = |range: [Value; 2], lanes: i64, unroll: i64, is_masked: bool, partial: Vec<Value>| {
            let step = |b: Builder, column: Value, partial: &[Value]| -> Vec<Value> {
                let share = |copy: i64| &partial[copy as usize * across.len()..][..across.len()];
                let at = |copy: i64| start.at_column(b, b.add(column, b.index(copy * lanes)), lanes, is_masked);
                (0..unroll).flat_map(|copy| self.emit_vector(b, &mut at(copy), across, share(copy))).collect()
            };
            match range[1].as_int().zip(range[0].as_int()).map(|(end, start)| end - start) {
                Some(..=0) => partial,
                Some(length) if length <= lanes * unroll => step(b, range[0], &partial),
                _ => b.for_loop([range[0], range[1], b.index(lanes * unroll)], &partial, step),
            }
        };
        let Width { lanes, unroll, masks_the_rest } = *width;
        let main = b.sub(columns, b.rem(columns, b.index(lanes * unroll)));
        let partial = run([zero, main], lanes, unroll, false, identities(lanes).repeat(unroll as usize));
        let join = |(position, reduction): (usize, &Across)| {
            let copies = partial[position..].iter().copied().step_by(across.len());
            copies.reduce(|x, y| b.combine(reduction.combiner, x, y)).expect("there is a copy")
        };
        let mut partial: Vec<_> = across.iter().enumerate().map(join).collect();
        if masks_the_rest {
            partial = run([main, columns], lanes, 1, true, partial);
        }
        partial =
            across.iter().zip(partial).map(|(reduction, vector)| fold_lanes(b, reduction.combiner, vector)).collect();
        if !masks_the_rest && lanes > 1 {
            partial = run([main, columns], 1, 1, false, partial);
        }
        for (reduction, total) in across.iter().zip(partial) {
            start.write_buffer(b, &reduction.result, start.row, total);
        }
    }

    /// Does the sinks' work at one position, and gives the next partial results. All is read before anything is written.
    fn emit_vector(&self, b: Builder, at: &mut Lanes, across: &[Across], partial: &[Value]) -> Vec<Value> {
        for value in self.sinks.iter().flat_map(Sink::tiles) {
            at.get(b, value);
        }
        for sink in &self.sinks {
            let value = at.get(b, sink.input());
            match *sink {
                Sink::Store(op) => at.store(b, op, value),
                Sink::Copy(_, buffer) => at.write_buffer(b, &buffer, at.row, value),
                Sink::Reduce(op, result) if op.int("axis") == Some(0) => {
                    let sum = at.read_buffer(b, &result, b.index(0), op.result());
                    let sum = accumulate(b, at, Combiner::of(op), sum, sink.input());
                    at.write_buffer(b, &result, b.index(0), sum);
                }
                Sink::Reduce(..) => {}
            }
        }
        let next = |(reduction, &sum): (&Across, &Value)| {
            let next = accumulate(b, at, reduction.combiner, sum, reduction.input);
            at.valid.map_or(next, |valid| b.select(valid, next, sum))
        };
        across.iter().zip(partial).map(next).collect()
    }
}

/// How a nest covers a row.
struct Width {
    lanes: i64,
    unroll: i64,
    /// Whether masked vectors finish the row; otherwise scalars do.
    masks_the_rest: bool,
}

/// Combines `input` into `sum`, in one instruction if it is a product that is only summed.
fn accumulate(b: Builder, at: &mut Lanes, combiner: Combiner, sum: Value, input: Value) -> Value {
    let value = at.get(b, input);
    match value.defined_by("arith.mulf").filter(|_| combiner == Combiner::Sum && input.has_one_use()) {
        Some(product) => b.mul_add(product.operand(0), product.operand(1), sum),
        None => b.combine(combiner, sum, value),
    }
}

/// Combines a vector's lanes by halving it.
pub fn fold_lanes(b: Builder, combiner: Combiner, mut vector: Value) -> Value {
    let [mut lanes] = vector.ty().shape()[..] else { return vector };
    while lanes > 1 {
        lanes /= 2;
        let half = |start: i64| {
            let positions: Vec<_> = (start..start + lanes).collect();
            b.value(
                "vector.shuffle",
                &[vector, vector],
                vector.ty().vector(lanes),
                &[("mask", Attr::ints(b.at, &positions))],
            )
        };
        vector = b.combine(combiner, half(0), half(lanes));
    }
    super::lanes::lane(b, vector, 0)
}
