//! One loop nest over a tile: what it computes, and what it keeps for later nests.

use std::collections::HashSet;

use sateen_dialects::ir::{Builder, Dialect, Op, Opcode, Value};
use sateen_dialects::tile::{self, BroadcastOp, GatherOp, LoadOp, TransposeOp, Window, is_tile};

use super::blocking::STREAMS;
use super::build::{is_same, walk, whole};
use super::kernel::{Kernel, Staged};
use super::lanes::Lanes;
use super::row::{Across, Row, Width};
use super::scratch::Buffer;
use super::sink::Sink;
use super::transpose::{is_transposed, transposed};
use crate::kernel::query::is_division;

/// What an op of the `math` dialect or a division counts for.
pub const COSTLY_OP: usize = 12;
/// A value that takes more ops than this is kept for a later nest, rather than computed again.
pub const RECOMPUTED_OPS: usize = 2;

/// Roughly the instructions that one vector of `op` takes.
pub fn instructions(op: Op) -> usize {
    match op.opcode() {
        Opcode::TileSplat | Opcode::TileBroadcast | Opcode::ArithConstant => 0,
        Opcode::MathFma | Opcode::MathAbsF => 1,
        Opcode::TileGather => COSTLY_OP,
        _ if op.dialect() == Dialect::Math || is_division(op) => COSTLY_OP,
        _ => 1,
    }
}

#[derive(Clone)]
pub struct Nest {
    pub sinks: Vec<Sink>,
    pub shape: [i64; 2],
    pub extent: [Value; 2],
    rows: Option<[Value; 2]>,
}

impl Kernel {
    /// The loads of its own shape that computing `value` over `extent` takes.
    pub fn loads(&self, value: Value, extent: [Value; 2]) -> Vec<LoadOp> {
        let nest = Nest::over(tile::shape(value), extent);
        nest.loads(self, &nest.cone(self, vec![value]))
    }

    /// Adds `sink` to the pending nest, or emits that one and starts another.
    pub fn add(&mut self, b: Builder, pending: &mut Option<Nest>, sink: Sink, extent: [Value; 2]) {
        match pending {
            Some(nest) if nest.accepts(self, &sink, extent) => nest.sinks.push(sink),
            _ => pending.replace(Nest::new(sink, extent)).into_iter().for_each(|nest| nest.emit(b, self)),
        }
    }

    /// Copies each tile into its buffer, over `extent` or else whole.
    pub fn copy(&mut self, b: Builder, copies: impl IntoIterator<Item = (Value, Buffer, Option<[Value; 2]>)>) {
        let mut pending = None;
        for (value, buffer, extent) in copies {
            self.add(b, &mut pending, Sink::Copy(value, buffer), extent.unwrap_or_else(|| whole(b, value)));
        }
        pending.into_iter().for_each(|nest| nest.emit(b, self));
    }

    /// Puts the result of a `tile.transpose` in scratch memory.
    pub fn lower_transpose(&mut self, b: Builder, op: TransposeOp) {
        let input = op.input();
        let result = op.result();
        let buffer = self.buffer_for(result);
        let extent = whole(b, input);
        let held = self.buffer(input, tile::shape(input), extent);
        match input.defining().map(LoadOp::window).filter(|window| held.is_none() && window.mask.is_none()) {
            Some(window) => {
                self.copy(
                    b,
                    [(transposed(window).load(b, tile::shape(result)), buffer, Some(transposed(window).extent))],
                );
            }
            None => {
                let held = held.unwrap_or_else(|| self.stage(b, input, extent, buffer));
                self.transpose_squares(
                    b,
                    transposed(held.window(b, extent)),
                    true,
                    tile::shape(result),
                    b.index(0),
                    buffer,
                );
            }
        }
    }

    /// Copies a load that [`is_transposed`] into `buffer`: a range of its rows, each up to `columns`.
    pub fn transpose_load(
        &mut self,
        b: Builder,
        load: LoadOp,
        [first, end]: [Value; 2],
        columns: Value,
        buffer: Buffer,
    ) {
        let window = load.window();
        let shape = tile::shape(load.result());
        let window = Window { extent: [b.min(end, window.extent[0]), b.min(columns, window.extent[1])], ..window };
        if window.base.scalar().bytes() >= 4 {
            return self.transpose_squares(b, window, false, shape, first, buffer);
        }
        // A masked load of narrow elements is slow, and scratch memory needs no masks.
        let rows = b.max(b.sub(window.extent[0], first), b.index(0));
        let part =
            transposed(Window { origin: b.add(window.origin, first), extent: [rows, window.extent[1]], ..window });
        let held = self.stage(b, part.load(b, [shape[1], buffer.rows.min(shape[0])]), part.extent, buffer);
        let source =
            Window { origin: b.sub(b.index(0), first), ..transposed(held.window(b, transposed(window).extent)) };
        self.transpose_squares(b, source, true, shape, first, buffer);
    }

    /// `value` in new memory with the elements of `like`.
    fn stage(&mut self, b: Builder, value: Value, extent: [Value; 2], like: Buffer) -> Buffer {
        let buffer = self.allocate_shaped(like.memory.ty(), tile::shape(value));
        self.copy(b, [(value, buffer, Some(extent))]);
        buffer
    }
}

impl Nest {
    pub fn new(sink: Sink, extent: [Value; 2]) -> Self {
        Self { sinks: vec![sink], ..Self::over(tile::shape(sink.input()), extent) }
    }

    /// A nest with no sinks yet.
    pub fn over(shape: [i64; 2], extent: [Value; 2]) -> Self {
        Self { shape, sinks: vec![], extent, rows: None }
    }

    /// The same over a range of the extent's rows.
    pub fn only_rows(self, rows: [Value; 2]) -> Self {
        Self { rows: Some(rows), ..self }
    }

    /// Whether `sink` covers the same elements and needs none of the nest's results, and overwrites none.
    pub fn accepts(&self, kernel: &Kernel, sink: &Sink, extent: [Value; 2]) -> bool {
        let is_result =
            |value: &Value| self.sinks.iter().any(|sink| sink.op().is_some_and(|op| Some(op) == value.op()));
        let base = |sink: &Sink| if let Sink::Store(op) = sink { Some(op.base()) } else { None };
        tile::shape(sink.input()) == self.shape
            && base(sink).is_none_or(|own| self.sinks.iter().all(|other| base(other) != Some(own)))
            && (0..2).all(|side| is_same(extent[side], self.extent[side]))
            && !self.cone(kernel, sink.tiles()).iter().any(is_result)
    }

    /// The op of `value`, unless the nest reads that from a buffer.
    pub fn computes(&self, kernel: &Kernel, value: Value) -> Option<Op> {
        value.op().filter(|_| kernel.buffer(value, self.shape, self.extent).is_none())
    }

    /// The tiles that the nest reads or computes to get `open`.
    fn cone(&self, kernel: &Kernel, mut open: Vec<Value>) -> Vec<Value> {
        let mut cone = vec![];
        let mut seen = HashSet::new();
        while let Some(value) = open.pop() {
            if seen.insert(value) {
                cone.push(value);
                let Some(op) = self.computes(kernel, value) else { continue };
                if let Some(gather) = op.cast::<GatherOp>()
                    && let Some(starts) = gather.row_starts()
                {
                    open.extend([starts].into_iter().chain(gather.mask()));
                } else {
                    open.extend(op.operands().into_iter().filter(|&operand| is_tile(operand)));
                }
            }
        }
        cone
    }

    /// The tiles that its sinks need.
    pub fn needs(&self, kernel: &Kernel) -> Vec<Value> {
        self.cone(kernel, self.sinks.iter().flat_map(Sink::tiles).collect())
    }

    /// The loads among `cone` that have the nest's own shape.
    pub fn loads(&self, kernel: &Kernel, cone: &[Value]) -> Vec<LoadOp> {
        let full = cone.iter().filter(|&&value| tile::shape(value) == self.shape);
        full.filter_map(|&value| self.computes(kernel, value)?.cast()).collect()
    }

    /// Roughly the instructions that each vector of `values` takes.
    pub fn cost(&self, kernel: &Kernel, values: &[Value]) -> usize {
        let wide = values.iter().filter(|&&value| tile::shape(value)[1] >= self.shape[1]);
        wide.map(|&value| self.computes(kernel, value).map_or(1, instructions)).sum()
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

    /// Computes the costly rows that are broadcast down the tile, once. Later nests in the block read them too.
    pub fn stage_rows(&self, b: Builder, kernel: &mut Kernel) -> Staged {
        let mut staged = vec![];
        let cone = self.needs(kernel);
        let broadcasts = cone.iter().filter_map(|&value| self.computes(kernel, value)?.cast());
        for row in broadcasts.map(BroadcastOp::input).collect::<Vec<_>>() {
            let is_row = tile::shape(row) == [1, self.shape[1]] && self.shape.iter().all(|&side| side > 1);
            if is_row && self.cost(kernel, &self.cone(kernel, vec![row])) > RECOMPUTED_OPS {
                let buffer = kernel.allocate(row);
                kernel.copy(b, [(row, buffer, None)]);
                let before = kernel.buffers.insert(row, buffer);
                staged.extend((row.block() != b.block()).then_some((row, before)));
            }
        }
        staged
    }

    /// Emits the loops, after transposing into scratch memory each load that would otherwise be gathered.
    pub fn emit(self, b: Builder, kernel: &mut Kernel) {
        let rows = self.rows.unwrap_or([b.index(0), self.extent[0]]);
        let mut crossing = self.loads(kernel, &self.needs(kernel));
        crossing.retain(|&load| is_transposed(load));
        if let ([load], [Sink::Copy(value, buffer)]) = (&crossing[..], &self.sinks[..])
            && load.result() == *value
        {
            return kernel.transpose_load(b, *load, rows, self.extent[1], *buffer);
        }
        let height = match self.sinks[..] {
            [Sink::Copy(_, buffer)] => buffer.rows,
            _ => self.shape[0],
        };
        let mut staged = self.stage_rows(b, kernel);
        for &load in &crossing {
            let buffer = kernel.allocate_shaped(load.result().ty(), [height, self.shape[1]]);
            let buffer = Buffer { first_row: self.rows.map(|rows| rows[0]), ..buffer };
            kernel.transpose_load(b, load, rows, self.extent[1], buffer);
            staged.push((load.result(), kernel.buffers.insert(load.result(), buffer)));
        }
        self.emit_loops(b, kernel, rows);
        kernel.forget(staged);
    }

    fn emit_loops(mut self, b: Builder, kernel: &mut Kernel, [first, end]: [Value; 2]) {
        let cone = self.needs(kernel);
        let last = self.sinks.last().and_then(Sink::op);
        let prefetches = kernel.prefetches(b, last, self.shape, self.loads(kernel, &cone));
        let kept = last.map_or_else(Vec::new, |last| self.worth_keeping(kernel, &cone, last));
        let kept: Vec<_> = kept
            .into_iter()
            .map(|value| (value, Buffer { filled: Some(self.extent), ..kernel.allocate(value) }))
            .collect();
        self.sinks.extend(kept.iter().map(|&(value, buffer)| Sink::Copy(value, buffer)));

        // Down a tile that is all in scratch memory, sums stay in registers. Other memory is best walked by rows.
        let is_down = |sink: &Sink| matches!(sink, Sink::Reduce(op, _) if op.axis() == 0);
        let goes_down = self.sinks.iter().any(is_down)
            && self.sinks.iter().all(|sink| is_down(sink) || matches!(sink, Sink::Copy(..)))
            && self.loads(kernel, &cone).is_empty()
            && self.shape[1] > 1;
        let mut across = vec![];
        for sink in &self.sinks {
            let Sink::Reduce(op, result) = *sink else { continue };
            if goes_down || op.axis() == 1 {
                across.push(Across { input: op.input(), combiner: op.kind(), result });
            } else {
                let identity = b.identity(op.kind(), op.result().ty());
                kernel.copy(b, [(identity, result, Some([b.index(1), self.extent[1]]))]);
            }
        }
        let width = self.width(kernel, &cone, across.len());
        // One cheap sum along long rows is bound by memory, which is fastest when it is read in several places.
        let is_streamed = matches!(self.sinks[..], [sink @ Sink::Reduce(..)] if !is_down(&sink))
            && self.shape[0] >= STREAMS
            && self.shape[1] >= STREAMS * width.lanes
            && self.cost(kernel, &cone) < COSTLY_OP
            && !self.loads(kernel, &cone).is_empty();
        let (width, prefetches) =
            if is_streamed { (Width { unroll: 1, ..width }, vec![]) } else { (width, prefetches) };
        let in_step = self.in_step(kernel, &cone);
        let height = self.height(kernel, &cone, &in_step, across.is_empty(), b.sub(end, first));
        let width = if height > 1 { Width { unroll: 1, ..width } } else { self.widened(kernel, &cone, width) };
        let loops = Row { sinks: &self.sinks, across, width, prefetches, in_step };
        let start = |b: Builder, row: Value| {
            let mut start = Lanes::at_row(b, kernel, self.shape, self.extent, row);
            start.get_columns(b, &cone);
            start
        };
        let row = |b: Builder, row: Value| loops.emit(b, &[start(b, row)], self.extent[1]);
        if goes_down {
            loops.emit_strips(b, [first, end], self.extent[1], start)
        } else if is_streamed {
            let part = b.div_ceil(b.sub(end, first), b.index(STREAMS));
            b.for_each([first, b.add(first, part), b.index(1)], |b, row| {
                // The last row may be summed more than once.
                let row = |stream: i64| b.min(b.add(row, b.mul(part, b.index(stream))), b.sub(end, b.index(1)));
                loops.emit(b, &(0..STREAMS).map(|stream| start(b, row(stream))).collect::<Vec<_>>(), self.extent[1]);
            })
        } else if height > 1 {
            let rest = b.max(first, b.sub(end, b.rem(b.sub(end, first), b.index(height))));
            walk(b, [first, rest], height, |b, top| {
                let starts: Vec<_> = (0..height).map(|below| start(b, b.add(top, b.index(below)))).collect();
                loops.emit(b, &starts, self.extent[1]);
            });
            walk(b, [rest, end], 1, row)
        } else if end.as_int() == Some(1) {
            row(b, b.index(0))
        } else {
            b.for_each([first, end, b.index(1)], row)
        }
        kernel.emitted.extend(cone.iter().filter_map(|value| value.op()).chain(self.sinks.iter().filter_map(Sink::op)));
        kernel.buffers.extend(kept);
    }
}
