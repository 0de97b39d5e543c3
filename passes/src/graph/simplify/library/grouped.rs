//! The grouped matmul of a mixture of experts. Each grid point computes one tile of one group's product.
//!
//! Where the groups divide the rows, only the device knows how many tiles each has. So group `g` owns the rows of the
//! grid from `start / tile + g` on: that is always enough, and leaves at most one idle for each group.

use std::collections::HashMap;

use sateen_core::keywords::Measure;
use sateen_core::size::Size;
use sateen_core::target::Target;
use sateen_dialects::ir::{Builder, Cmp, Result, Value};
use sateen_dialects::plan;
use sateen_dialects::tile::{self, Window};
use sateen_runtime::DType;

use super::call::{Call, strided, uninitialized};
use super::kernel::{Kernel, bisect, divide, position, start_of};
use crate::cpu::blocking::{BLOCK_ROWS, STREAMS, UNPACKED_ROWS};
use crate::graph::scalar::{computed_type, stored_type, to_stored};
use crate::graph::simplify::rewriter::Rewriter;

/// The rows, the columns and K of a tile, and a GPU's subgroups for it. A group has so many `rows` on average,
/// and `is_row_major` is said of the right operand.
fn tiling(target: &Target, dtype: DType, rows: Option<i64>, is_row_major: bool) -> ([i64; 3], i64) {
    let bytes = dtype.bytes() as i64;
    match target {
        // With few rows the time goes in reading the weights, which is quickest along their own rows.
        Target::Cpu(_) if is_row_major && rows.is_some_and(|rows| rows <= BLOCK_ROWS) => {
            ([UNPACKED_ROWS, 512, STREAMS], 1)
        }
        Target::Cpu(_) => ([44 * BLOCK_ROWS, 128, 512], 1),
        Target::Gpu(_) if rows.is_some_and(|rows| rows <= 16) => ([16, 64, 128 / bytes], 4),
        Target::Gpu(_) if bytes == 2 && rows.is_some_and(|rows| rows >= 128) => ([128, 128, 32], 8),
        Target::Gpu(_) => ([64, 64, 64 / bytes], 4),
    }
}

/// The grouped product. `ends` are `i64`, and the call has failed unless they are in order and in range.
pub fn grouped_matmul(graph: &mut Rewriter, [lhs, rhs, ends]: [Value; 3]) -> Result<Value> {
    let dtype = graph.dtype(lhs);
    let [k, n, groups] = [lhs, rhs, ends].map(|it| graph.shapes.shape(it).pop().expect("it has an axis"));
    let m = graph.shapes.shape(lhs).swap_remove(0);
    let divides_rows = graph.shapes.shape(rhs).len() == 3;
    let shape = [groups.clone(), m.clone(), n.clone()];
    let result = uninitialized(graph, dtype, &shape[usize::from(divides_rows)..])?;
    let typical_rows = if divides_rows { m.div_floor(&groups.greater(&1.into())) } else { m.clone() };

    let (lhs, left) = strided(graph, lhs);
    let (rhs, mut right) = strided(graph, rhs);
    let matrix = if divides_rows { right.remove(0) } else { Size::from(0) };
    let tiling = tiling(graph.target(), dtype, typical_rows.as_int(), right[1].is(1));
    let sizes = [groups, m, n, k, matrix, left[0].clone(), left[1].clone(), right[0].clone(), right[1].clone()];
    let call = Call::new(graph, &[result, lhs, rhs, ends], 1, sizes)?;
    call.take_strided();
    let product = Product { call: &call, dtype, divides_rows, tile: tiling.0, subgroups: tiling.1 };

    let host = call.host;
    let Some(gpu) = call.target.gpu() else {
        product.launch(None, host.index(1));
        return Ok(call.result());
    };
    let excess = |&argument: &Value| {
        host.rem(host.emit(plan::Measure { what: Measure::Misalignment, argument }), host.index(gpu.vector_bytes))
    };
    let excess = call.memories[..3].iter().map(excess).fold(host.index(0), |x, y| host.max(x, y));
    let is_misaligned = host.min(excess, host.index(1));
    product.launch(Some(gpu.vector_bytes), host.sub(host.index(1), is_misaligned));
    product.launch(None, is_misaligned);
    Ok(call.result())
}

struct Product<'a> {
    call: &'a Call<9>,
    dtype: DType,
    /// Whether the groups divide the rows, and not K.
    divides_rows: bool,
    tile: [i64; 3],
    subgroups: i64,
}

/// What one row of the grid computes.
struct Stretch {
    group: Value,
    /// Its first row, and how many it has.
    rows: [Value; 2],
    /// Its range along K.
    k: [Value; 2],
}

impl Product<'_> {
    /// Writes the kernel for memory of this `alignment`, and a launch that runs if `chosen` is 1.
    fn launch(&self, alignment: Option<i64>, chosen: Value) {
        let Self { call, dtype, tile: [height, width, depth], .. } = *self;
        let mut kernel = Kernel::on_tiles(call, "grouped_matmul", self.subgroups);
        let [result, lhs, rhs, ends] = [0, 1, 2, 3].map(|position| kernel.memory(call.memories[position]));
        let [groups, m, n, k, matrix, strides @ ..] = call.sizes.map(|size| kernel.size(size));
        kernel.exit_on_failure();
        let b = kernel.b;
        let clipped = |b: Builder, start: Value, end: Value, side: i64| match end.as_int() {
            Some(end) if end % side == 0 => b.index(side),
            _ => b.min(b.sub(end, start), b.index(side)),
        };
        let [number, across] = divide(b, b.emit(tile::Point), b.div_ceil(n, b.index(width)));
        let left = b.mul(across, b.index(width));
        let columns = clipped(b, left, n, width);
        let Stretch { group, rows: [top, rows], k: [start, end] } = self.stretch(b, number, ends, [groups, m, k]);

        let ty = b.ty(computed_type(dtype)).tile([height, width]);
        let precision = Some(b.ty(stored_type(dtype))).filter(|&stored| stored != ty.element());
        let corners = [b.mul(top, strides[0]), b.add(b.mul(group, matrix), b.mul(left, strides[3]))];
        let steps = b.div_ceil(b.sub(end, start), b.index(depth));
        let total = b.for_loop([b.index(0), steps, b.index(1)], &[b.int(ty, 0)], |b, step, total| {
            let at = b.add(start, b.mul(step, b.index(depth)));
            let k = clipped(b, at, if self.divides_rows { k } else { end }, depth);
            let window = |base, origin, strides, extent| Window { base, origin, strides, extent, mask: None };
            let lhs = window(lhs, b.add(corners[0], b.mul(at, strides[1])), [strides[0], strides[1]], [rows, k]);
            let rhs = window(rhs, b.add(corners[1], b.mul(at, strides[2])), [strides[2], strides[3]], [k, columns]);
            let [lhs, rhs] = [lhs.load(b, [height, depth]), rhs.load(b, [depth, width])];
            let dot = b.create(tile::Dot { lhs, rhs, accumulator: total[0], rows, columns, k });
            vec![dot.with_precision(precision).result()]
        })[0];
        let top = if self.divides_rows { top } else { b.add(b.mul(group, m), top) };
        let origin = b.add(b.mul(top, n), left);
        let window = Window { base: result, origin, strides: [n, b.index(1)], extent: [rows, columns], mask: None };
        window.store(b, to_stored(b, total, dtype));

        let host = call.host;
        let [groups, m, n, k, ..] = call.sizes;
        let down = if self.divides_rows {
            host.add(host.div(m, host.index(height)), host.add(groups, host.index(1)))
        } else {
            host.mul(groups, host.div_ceil(m, host.index(height)))
        };
        let points = host.mul(down, host.div_ceil(n, host.index(width)));
        let work = host.div(host.mul(host.mul(m, n), host.add(k, groups)), host.max(points, host.index(1)));
        let aligned = alignment.into_iter().flat_map(|bytes| [result, lhs, rhs].map(|memory| (memory, bytes)));
        kernel.finish_aligned(&aligned.collect::<HashMap<_, _>>()).launch(host.mul(points, chosen), work, &[]);
    }

    fn stretch(&self, b: Builder, number: Value, ends: Value, [groups, m, k]: [Value; 3]) -> Stretch {
        let zero = b.index(0);
        let height = b.index(self.tile[0]);
        if !self.divides_rows {
            let [group, down] = divide(b, number, b.div_ceil(m, height));
            let top = b.mul(down, height);
            let is_whole = m.as_int().is_some_and(|m| m % self.tile[0] == 0);
            let rows = [top, if is_whole { height } else { b.min(b.sub(m, top), height) }];
            return Stretch { group, rows, k: [start_of(b, ends, group), position(b, ends, group)] };
        }
        let first = |b: Builder, start: Value, group: Value| b.add(b.div(start, height), group);
        let group = bisect(b, [zero, groups], |b, group| {
            b.compare(Cmp::Le, first(b, position(b, ends, group), b.add(group, b.index(1))), number)
        });
        // The rows after the last group are one more, whose sums are empty.
        let is_real = b.compare(Cmp::Lt, group, groups);
        let end =
            b.if_else(is_real, &[m.ty()], |b, is_real| vec![if is_real { position(b, ends, group) } else { m }])[0];
        let start = start_of(b, ends, group);
        let top = b.min(b.add(start, b.mul(b.sub(number, first(b, start, group)), height)), end);
        let rows = b.min(b.sub(end, top), height);
        Stretch {
            group,
            rows: [top, rows],
            k: [zero, b.select(b.and(is_real, b.compare(Cmp::Gt, rows, zero)), k, zero)],
        }
    }
}
