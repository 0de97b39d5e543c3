//! A scatter whose indices have been sorted, so that the values that meet in an element form one *segment*.
//!
//! There is an item for each value. That of a segment's first value combines the whole segment in order, so no atomics
//! are needed. To keep that walk short, earlier launches combine each aligned block that lies within one segment.

use sateen_core::keywords::{Binary, Combine, Predicate};
use sateen_core::size::Size;
use sateen_dialects::ir::{Builder, Cmp, Result, Scalar, Value};
use sateen_dialects::plan;
use sateen_runtime::DType;

use super::call::{Call, uninitialized};
use super::kernel::{Kernel, divide, repeat};
use crate::graph::scalar::{self, from_stored, to_stored};
use crate::graph::simplify::rewriter::Rewriter;

/// The lengths of blocks, each a multiple of the last. Fewer values than the first always combine one by one.
const BLOCKS: [i64; 2] = [256, 256 * 64];
const BATCH: i64 = 256;

/// A scatter along the middle of three axes.
pub struct Scatter {
    pub combine: Combine,
    /// Its shape is `outer` by `rows` by `inner`.
    pub table: Value,
    /// Their shape is `outer` by `count` by `inner`.
    pub values: Value,
    /// Sorted rows of `index * count + position`.
    pub keys: Value,
    pub outer: Size,
    pub rows: Size,
    pub count: Size,
    pub inner: Size,
    /// How many rows of keys lie between neighbours along the outer axis, and along the inner.
    pub key_strides: [Size; 2],
}

/// The table after the scatter.
pub fn sorted_scatter(graph: &mut Rewriter, scatter: Scatter) -> Result<Value> {
    let Scatter { combine, table, values, keys, outer, rows, count, inner, key_strides: [down, across] } = scatter;
    let dtype = graph.dtype(table);
    let op = Binary::from_word(combine.word());
    let blocks: Vec<_> = BLOCKS.into_iter().filter(|&it| op.is_some() && !count.is_at_most(&(it - 1).into())).collect();
    let wide = if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype };
    let mut tensors = vec![table];
    for &block in &blocks {
        tensors.push(uninitialized(graph, wide, &[&outer * count.div_floor(&block.into()) * &inner])?);
    }
    let written = tensors.len();
    tensors.extend([values, keys]);
    let call = Call::new(graph, &tensors, written, [outer, rows, count, inner, down, across])?;

    let host = call.host;
    let [outer, rows, count, inner, ..] = call.sizes;
    let most = host.div(host.index(i64::MAX), host.max(count, host.index(1)));
    let message = "a scatter of so many values takes an axis of at most {1}, but got {0}";
    host.create(plan::Check { predicate: Predicate::Le, left: rows, right: most, message });
    for level in 0..=blocks.len() {
        let block = blocks.get(level).copied();
        let mut kernel = Kernel::on_items(&call, if block.is_some() { "scatter_blocks" } else { "scatter" }, BATCH);
        let result = kernel.memory(call.memories[if block.is_some() { level + 1 } else { 0 }]);
        let totals = (0..level).map(|below| (blocks[below], kernel.memory(call.memories[below + 1]))).collect();
        let [values, keys] = [written, written + 1].map(|position| kernel.memory(call.memories[position]));
        let along = host.div(count, host.index(block.unwrap_or(1)));
        let items = host.mul(host.mul(outer, along), inner);
        let [all, along] = [items, along].map(|size| kernel.size(size));
        let [_, rows, count, inner, down, across] = call.sizes.map(|size| kernel.size(size));
        kernel.exit_on_failure();
        kernel.for_items(all, |b, item| {
            let [rest, column] = divide(b, item, inner);
            let [plane, position] = divide(b, rest, along);
            let start = b.mul(position, b.index(block.unwrap_or(1)));
            let row = b.mul(b.add(b.mul(plane, down), b.mul(column, across)), count);
            let line = Line { kernel: &kernel, dtype, wide, values, keys, totals, count, inner, plane, column, row };
            let index = divide(b, line.key(b, start), count)[0];
            let segment = Segment { line, first_key: b.mul(index, count) };
            let place = segment.line.offset(b, rows, index);
            match (op, block) {
                (Some(op), Some(block)) => segment.combine_block(b, op, [start, b.index(block)], result, item),
                (Some(op), None) => segment.combine_all(b, op, start, result, place),
                (None, _) => segment.set_if_last(b, start, result, place),
            }
        });
        kernel.finish().launch(items, host.index(1), &[]);
    }
    Ok(call.result())
}

/// The values at one position of the outer and inner axes, in the order of their keys.
struct Line<'a> {
    kernel: &'a Kernel,
    dtype: DType,
    /// The type of the totals.
    wide: DType,
    values: Value,
    keys: Value,
    /// Each length of block that has been combined already, and the totals of those.
    totals: Vec<(i64, Value)>,
    count: Value,
    inner: Value,
    plane: Value,
    column: Value,
    /// The offset of its keys.
    row: Value,
}

impl Line<'_> {
    /// The key at a position, or at the nearest that exists.
    fn key(&self, b: Builder, position: Value) -> Value {
        let position = b.max(b.min(position, b.sub(self.count, b.index(1))), b.index(0));
        b.resize(self.kernel.read(b, self.keys, b.add(self.row, position)), Scalar::Index)
    }

    /// Where a position lies in a tensor whose middle axis has this `length`.
    fn offset(&self, b: Builder, length: Value, position: Value) -> Value {
        b.add(b.mul(b.add(b.mul(self.plane, length), position), self.inner), self.column)
    }
}

/// The part of a line that has one index.
struct Segment<'a> {
    line: Line<'a>,
    first_key: Value,
}

impl Segment<'_> {
    fn holds(&self, b: Builder, position: Value) -> Value {
        let Self { line, first_key } = self;
        let is_below = |value| b.compare_unsigned(Cmp::Lt, value, line.count);
        b.and(is_below(position), is_below(b.sub(line.key(b, position), *first_key)))
    }

    /// The value at a position that it holds, as stored.
    fn value(&self, b: Builder, position: Value) -> Value {
        let line = &self.line;
        line.kernel.read(b, line.values, line.offset(b, line.count, b.sub(line.key(b, position), self.first_key)))
    }

    /// The total of the longest of its blocks that starts at `position`, or else the value there, and how many that is.
    fn piece(&self, b: Builder, position: Value, totals: &[(i64, Value)]) -> Vec<Value> {
        let line = &self.line;
        let Some((&(block, memory), shorter)) = totals.split_last() else {
            return vec![from_stored(b, self.value(b, position), line.dtype), b.index(1)];
        };
        let block = b.index(block);
        let [number, past] = divide(b, position, block);
        let is_whole = b.if_else(b.compare(Cmp::Eq, past, b.index(0)), &[b.ty(Scalar::I1)], |b, is_aligned| {
            let last = b.add(position, b.sub(block, b.index(1)));
            vec![if is_aligned { self.holds(b, last) } else { b.int(b.ty(Scalar::I1), 0) }]
        });
        b.if_else(is_whole[0], &[b.ty(scalar::computed_type(line.dtype)), block.ty()], |b, is_whole| {
            if !is_whole {
                return self.piece(b, position, shorter);
            }
            let total = line.kernel.read(b, memory, line.offset(b, b.div(line.count, block), number));
            vec![from_stored(b, total, line.wide), block]
        })
    }

    /// Combines `total` with the values from `start` on, for as long as `goes_on` holds of their position.
    fn walk(
        &self,
        b: Builder,
        op: Binary,
        total: Value,
        start: Value,
        goes_on: impl Fn(Builder, Value) -> Value,
    ) -> Value {
        let step = |b: Builder, [total, position]: [Value; 2]| {
            let piece = self.piece(b, position, &self.line.totals);
            [scalar::binary(b, op, total, piece[0], self.line.dtype), b.add(position, piece[1])]
        };
        repeat(b, [total, start], |b, [_, position]| goes_on(b, position), step)[0]
    }

    /// Writes the total of a block, if the segment holds all of it.
    fn combine_block(&self, b: Builder, op: Binary, [start, length]: [Value; 2], totals: Value, place: Value) {
        let end = b.add(start, length);
        b.when(self.holds(b, b.sub(end, b.index(1))), |b| {
            let first = self.piece(b, start, &self.line.totals);
            let total = self.walk(b, op, first[0], b.add(start, first[1]), |b, at| b.compare(Cmp::Lt, at, end));
            self.line.kernel.write(b, totals, place, to_stored(b, total, self.line.wide));
        });
    }

    /// Combines the whole segment into the table, if `position` is its first.
    fn combine_all(&self, b: Builder, op: Binary, position: Value, table: Value, place: Value) {
        let Line { kernel, dtype, .. } = self.line;
        b.when(b.not(self.holds(b, b.sub(position, b.index(1)))), |b| {
            let own = from_stored(b, kernel.read(b, table, place), dtype);
            let total = self.walk(b, op, own, position, |b, at| self.holds(b, at));
            kernel.write(b, table, place, to_stored(b, total, dtype));
        });
    }

    fn set_if_last(&self, b: Builder, position: Value, table: Value, place: Value) {
        let is_last = b.not(self.holds(b, b.add(position, b.index(1))));
        b.when(is_last, |b| self.line.kernel.write(b, table, place, self.value(b, position)));
    }
}
