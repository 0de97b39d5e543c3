//! Sorts rows of `i64`. One kernel sorts *runs* of a fixed length, and each launch of another merges them in pairs.
//!
//! A GPU's block sorts its runs by a bitonic network, and a CPU by merges in its cache. A long merge is cut into items
//! by a binary search for where each starts in the two runs, so every launch is parallel. The launches go to and fro
//! between two halves of the result's memory, and end in the first.

use sateen_core::graph::{Kind, MAX_SORTED};
use sateen_core::size::Size;
use sateen_core::target::Target;
use sateen_dialects::ir::{Builder, Cmp, Result, Scalar, Value};
use sateen_dialects::{arith, memref, tile};
use sateen_runtime::DType;

use super::call::{Call, uninitialized};
use super::kernel::{Kernel, bisect, divide, exceeds, repeat};
use crate::graph::simplify::rewriter::Rewriter;

/// The keys that a CPU sorts in registers.
const GROUP: i64 = 8;
const SUBGROUPS: i64 = 4;
/// The keys that one of a GPU's threads merges.
const THREAD_SHARE: i64 = 16;
/// Roughly a CPU's operations for one key in one merge.
const MERGE_WORK: i64 = 12;

/// The longest row that one kernel sorts.
pub fn run_length(target: &Target) -> i64 {
    if target.has_subgroups() { 1024 } else { 2048 }
}

/// `keys`, sorted along their last axis.
pub fn sort_rows(graph: &mut Rewriter, keys: Value) -> Result<Value> {
    let shape = graph.shapes.shape(keys);
    let (length, outer) = shape.split_last().expect("it has an axis to sort");
    let run = run_length(graph.target());
    let widths: Vec<_> = (run.ilog2()..=MAX_SORTED.ilog2()).map(|power| 1_i64 << power).collect();
    let widths: Vec<_> = widths.into_iter().filter(|&width| !length.is_at_most(&width.into())).collect();
    let count: Size = shape.iter().product();
    let halves = Size::from(2).lesser(&length.div_ceil(&run.into())).greater(&1.into());
    let memory = uninitialized(graph, DType::I64, &[&count * halves])?;
    let call = Call::new(graph, &[memory, keys], 1, [outer.iter().product(), length.clone()])?;

    let host = call.host;
    let [rows, length] = call.sizes;
    let half = host.mul(rows, length);
    let is_needed: Vec<_> = widths.iter().map(|&width| exceeds(host, length, width)).collect();
    // A merge reads the half that the count of those still to come selects.
    let mut to_come = is_needed.iter().fold(host.index(0), |count, &one| host.add(count, one));
    let start = |to_come: Value| host.mul(host.rem(to_come, host.index(2)), half);
    if call.target.has_subgroups() {
        sort_runs_in_tiles(&call, start(to_come));
    } else {
        sort_runs_in_cache(&call, start(to_come));
    }
    if !widths.is_empty() {
        let share = if call.target.has_subgroups() { THREAD_SHARE } else { run };
        let kernel = merge_runs(&call, share).finish();
        let items = host.mul(rows, host.div_ceil(length, host.index(share)));
        for (width, is_needed) in widths.into_iter().zip(is_needed) {
            let source = start(to_come);
            let variables = [host.index(width), source, host.sub(half, source)];
            kernel.launch(host.mul(items, is_needed), host.index(share * MERGE_WORK), &variables);
            to_come = host.sub(to_come, is_needed);
        }
    }
    let sorted = graph.sized(Kind::Narrow { axis: 0, by_tensor: false }, &[call.result()], &[0.into(), count])?;
    graph.reshape(sorted, &shape)
}

fn key(b: Builder, value: i64) -> Value {
    b.int(b.ty(Scalar::I64), value)
}

/// Each grid point takes one tile: a run of a long row, or several short rows that are padded to a power of two.
fn sort_runs_in_tiles(call: &Call<2>, start: Value) {
    let host = call.host;
    let [rows, length] = call.sizes;
    let run = run_length(call.target);
    let exceeded = (0..run.ilog2()).map(|power| (power, exceeds(host, length, 1 << power)));
    let [bits, width] = exceeded.fold([host.index(0), host.index(1)], |[bits, width], (power, one)| {
        [host.add(bits, one), host.add(width, host.mul(one, host.index(1 << power)))]
    });
    let packed = host.div(host.index(run), width);
    let runs = host.div_ceil(length, host.index(run));
    let points = host.mul(host.div_ceil(rows, packed), runs);

    let mut kernel = Kernel::on_tiles(call, "sort_runs", SUBGROUPS);
    let [sorted, keys] = [0, 1].map(|position| kernel.memory(call.memories[position]));
    let [rows, length, start, bits, packed, runs] = [rows, length, start, bits, packed, runs].map(|it| kernel.size(it));
    let b = kernel.b;
    let ty = b.ty(Scalar::I64).tile([1, run]);
    let spread = |b: Builder, size: Value| b.spread(b.resize(size, Scalar::I64), ty);
    let [group, number] = divide(b, b.emit(tile::Point), runs);
    let position = b.emit(tile::Iota { axis: 1, ty });
    let below = b.binary(arith::SHRUI, position, spread(b, bits));
    let within = b.sub(position, b.binary(arith::SHLI, below, spread(b, bits)));
    let row = b.add(spread(b, b.mul(group, packed)), below);
    let column = b.add(spread(b, b.mul(number, b.index(run))), within);
    let exists = b.and(b.compare(Cmp::Lt, row, spread(b, rows)), b.compare(Cmp::Lt, column, spread(b, length)));
    let mask = Some(exists);
    let offsets = b.add(b.mul(row, spread(b, length)), column);
    let [rows, columns] = [1, run].map(|size| b.index(size));
    let loaded = b.emit(tile::Gather { base: keys, offsets, rows, columns, mask, ty });
    let padded = b.select(exists, loaded, b.int(ty, i64::MAX));

    // A level joins sorted stretches in pairs. Its first step compares mirror images, so every stretch ascends.
    let one = b.index(1);
    let value = b.for_loop([b.index(0), bits, one], &[padded], |b, level, tile| {
        b.for_loop([b.index(0), b.add(level, one), one], tile, |b, step, tile| {
            let distance = b.binary(arith::SHLI, one, b.sub(level, step));
            let mirror = b.sub(b.add(distance, distance), one);
            let flipped = b.select(b.compare(Cmp::Eq, step, b.index(0)), mirror, distance);
            let offsets = b.binary(arith::XORI, position, spread(b, flipped));
            let other = b.emit(tile::Take { input: tile[0], rows: 1, columns: run, offsets, mask: None, ty });
            vec![b.select(b.compare(Cmp::Lt, position, offsets), b.min(tile[0], other), b.max(tile[0], other))]
        })
    })[0];
    b.create(tile::Scatter { base: sorted, offsets: b.add(offsets, spread(b, start)), rows, columns, value, mask });
    kernel.finish().launch(points, host.index(run), &[]);
}

/// Each item is a run, which is sorted in groups and then merged to and fro in scratch memory.
fn sort_runs_in_cache(call: &Call<2>, start: Value) {
    let host = call.host;
    let [rows, length] = call.sizes;
    let run = run_length(call.target);
    let runs = host.div_ceil(length, host.index(run));
    let items = host.mul(rows, runs);
    let work = host.mul(host.min(length, host.index(run)), host.index(MERGE_WORK * GROUP));

    let batch = length.as_int().map_or(1, |length| (run / length.max(1)).max(1));
    let mut kernel = Kernel::on_items(call, "sort_runs", batch);
    let [sorted, keys] = [0, 1].map(|position| kernel.memory(call.memories[position]));
    let [length, start, runs, count] = [length, start, runs, items].map(|size| kernel.size(size));
    let ty = kernel.b.ty(Scalar::I64).memory(Some(2 * run));
    let scratch = kernel.b.emit(memref::Alloca { dynamic_sizes: &[], symbol_operands: &[], ty });
    kernel.for_items(count, |b, item| {
        let [zero, one, group] = [0, 1, GROUP].map(|size| b.index(size));
        let [row, number] = divide(b, item, runs);
        let skipped = b.mul(number, b.index(run));
        let first = b.add(b.mul(row, length), skipped);
        let length = b.min(b.sub(length, skipped), b.index(run));
        b.for_each([zero, length, group], |b, at| {
            let places: Vec<_> = (0..GROUP).map(|place| b.add(at, b.index(place))).collect();
            let read = |&place: &Value| {
                let loaded = kernel.read(b, keys, b.add(first, b.min(place, b.sub(length, one))));
                b.select(b.compare(Cmp::Lt, place, length), loaded, key(b, i64::MAX))
            };
            let ordered = network(b, places.iter().map(read).collect());
            places.into_iter().zip(ordered).for_each(|(place, key)| kernel.write(b, scratch, place, key));
        });
        let level = |b: Builder, [width, source]: [Value; 2]| {
            let target = b.sub(b.index(run), source);
            let pair = b.add(width, width);
            b.for_each([zero, length, pair], |b, at| {
                let bounds = [zero, width, pair].map(|past| b.add(source, b.min(b.add(at, past), length)));
                merge(&kernel, b, scratch, [[bounds[0], bounds[1]], [bounds[1], bounds[2]]], b.add(target, at));
            });
            [pair, target]
        };
        let [_, source] = repeat(b, [group, zero], |b, [width, _]| b.compare(Cmp::Lt, width, length), level);
        b.for_each([zero, length, one], |b, at| {
            kernel.write(b, sorted, b.add(b.add(start, first), at), kernel.read(b, scratch, b.add(source, at)));
        });
    });
    kernel.finish().launch(items, work, &[]);
}

/// Sorts a power of two of keys by a bitonic network.
fn network(b: Builder, mut keys: Vec<Value>) -> Vec<Value> {
    for level in 0..keys.len().ilog2() {
        for flipped in [(2 << level) - 1].into_iter().chain((0..level).rev().map(|power| 1 << power)) {
            for low in (0..keys.len()).filter(|low| low ^ flipped > *low) {
                let [x, y] = [keys[low], keys[low ^ flipped]];
                keys[low] = b.min(x, y);
                keys[low ^ flipped] = b.max(x, y);
            }
        }
    }
    keys
}

/// The kernel whose items each write `share` keys of the merge of two runs. Its variables are the runs' width, and the
/// offsets of the halves that it reads and writes.
fn merge_runs(call: &Call<2>, share: i64) -> Kernel {
    let mut kernel = Kernel::on_items(call, "merge_runs", 1);
    let memory = kernel.memory(call.memories[0]);
    let [rows, length] = call.sizes.map(|size| kernel.size(size));
    let [width, source, target] = [(); 3].map(|()| kernel.variable());
    let share = kernel.b.index(share);
    let shares = kernel.b.div_ceil(length, share);
    kernel.for_items(kernel.b.mul(rows, shares), |b, item| {
        let [zero, one] = [0, 1].map(|size| b.index(size));
        let [row, number] = divide(b, item, shares);
        let row = b.mul(row, length);
        let from = b.mul(number, share);
        let pair = b.add(width, width);
        let skipped = b.and(from, b.sub(pair, one));
        let [left, right, end] =
            [zero, width, pair].map(|past| b.add(b.add(source, row), b.min(b.add(b.sub(from, skipped), past), length)));
        // Where the two runs stand once so many keys have been merged.
        let places = |merged: Value| {
            let range = [b.max(b.sub(merged, b.sub(end, right)), zero), b.min(merged, b.sub(right, left))];
            let taken = bisect(b, range, |b, taken| {
                let rival = b.add(right, b.sub(b.sub(merged, one), taken));
                b.compare(Cmp::Le, kernel.read(b, memory, b.add(left, taken)), kernel.read(b, memory, rival))
            });
            [b.add(left, taken), b.add(right, b.sub(merged, taken))]
        };
        let starts = places(skipped);
        let ends = places(b.min(b.add(skipped, share), b.sub(end, left)));
        let destination = b.add(b.add(target, row), from);
        merge(&kernel, b, memory, [[starts[0], ends[0]], [starts[1], ends[1]]], destination);
    });
    kernel
}

/// Merges two ranges of `memory`, of which the first lies lower, into the place at `destination`.
///
/// It has no branch to mispredict, and works from both ends, since each step waits for the last one's loads.
fn merge(kernel: &Kernel, b: Builder, memory: Value, [left, right]: [[Value; 2]; 2], destination: Value) {
    let [zero, one] = [0, 1].map(|size| b.index(size));
    let count = b.add(b.sub(left[1], left[0]), b.sub(right[1], right[0]));
    let last = b.sub(b.add(destination, count), one);
    let final_key = b.sub(right[1], one);
    let inits = [left[0], right[0], b.sub(left[1], one), final_key];
    b.for_loop([zero, b.div_ceil(count, b.index(2)), one], &inits, |b, step, at| {
        let head = |at: Value, end: Value| {
            b.select(b.compare(Cmp::Lt, at, end), kernel.read(b, memory, b.min(at, final_key)), key(b, i64::MAX))
        };
        let tail = |at: Value, start: Value| {
            b.select(b.compare(Cmp::Ge, at, start), kernel.read(b, memory, b.max(at, left[0])), key(b, i64::MIN))
        };
        let heads = [head(at[0], left[1]), head(at[1], right[1])];
        let tails = [tail(at[2], left[0]), tail(at[3], right[0])];
        kernel.write(b, memory, b.add(destination, step), b.min(heads[0], heads[1]));
        kernel.write(b, memory, b.sub(last, step), b.max(tails[0], tails[1]));
        let counted = |cmp, [x, y]: [Value; 2]| b.convert(arith::INDEX_CASTUI, b.compare(cmp, x, y), Scalar::Index);
        vec![
            b.add(at[0], counted(Cmp::Le, heads)),
            b.add(at[1], counted(Cmp::Gt, heads)),
            b.sub(at[2], counted(Cmp::Gt, tails)),
            b.sub(at[3], counted(Cmp::Le, tails)),
        ]
    });
}
