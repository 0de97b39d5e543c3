//! Embedding bags: a grid point combines some columns of one bag's rows, straight from the table.

use sateen_core::keywords::{Combiner, Reduction};
use sateen_core::target::CACHE_LINE;
use sateen_dialects::ir::{Builder, Cmp, Result, Scalar, Value};
use sateen_dialects::tile::{self, Window};
use sateen_dialects::{arith, memref};

use super::call::{Call, strided, uninitialized};
use super::kernel::{Kernel, divide, load, position, start_of};
use crate::graph::scalar::{computed_type, from_stored, to_stored};
use crate::graph::simplify::rewriter::Rewriter;

/// The most columns of one grid point.
const COLUMNS: i64 = 256;
/// A CPU asks for rows about this many bytes ahead, since no prefetcher can guess them.
const LEAD_BYTES: i64 = 4096;

/// The bags of `table`. `indices` and `ends` are `i64`, and the call has failed unless they are in range.
pub fn embedding_bag(
    graph: &mut Rewriter,
    kind: Reduction,
    [table, indices, ends]: [Value; 3],
    weights: Option<Value>,
) -> Result<Value> {
    let dtype = graph.dtype(table);
    let [count, bags, columns] = [indices, ends, table].map(|it| graph.shapes.shape(it).pop().expect("it has an axis"));
    let width = columns.as_int().map_or(COLUMNS, |columns| columns.clamp(1, COLUMNS));
    let width = if graph.target().has_subgroups() { (width as u64).next_power_of_two() as i64 } else { width };
    let result = uninitialized(graph, dtype, &[bags.clone(), columns.clone()])?;
    let (table, strides) = strided(graph, table);
    let weights = weights.map(|weights| strided(graph, weights));
    let spacing = weights.as_ref().map_or_else(|| 0.into(), |(_, strides)| strides[0].clone());
    let tensors: Vec<_> = [result, table, indices, ends].into_iter().chain(weights.map(|it| it.0)).collect();
    let call = Call::new(graph, &tensors, 1, [bags, count, columns, strides[0].clone(), strides[1].clone(), spacing])?;
    call.take_strided();

    let mut kernel = Kernel::on_tiles(&call, "embedding_bag", 1);
    let [result, table, indices, ends] = [0, 1, 2, 3].map(|position| kernel.memory(call.memories[position]));
    let weights = call.memories.get(4).map(|&weights| kernel.memory(weights));
    let [_, count, columns, down, across, spacing] = call.sizes.map(|size| kernel.size(size));
    kernel.exit_on_failure();
    let b = kernel.b;
    let [zero, one] = [0, 1].map(|size| b.index(size));
    let [bag, part] = divide(b, b.emit(tile::Point), b.div_ceil(columns, b.index(width)));
    let left = b.mul(part, b.index(width));
    let is_whole = columns.as_int().is_some_and(|columns| columns % width == 0);
    let extent = [one, if is_whole { b.index(width) } else { b.min(b.sub(columns, left), b.index(width)) }];
    let [start, end] = [start_of(b, ends, bag), position(b, ends, bag)];
    let origin = |b: Builder, at: Value| b.add(b.mul(position(b, indices, at), down), b.mul(left, across));

    let ty = b.ty(computed_type(dtype)).tile([1, width]);
    let combiner = if kind == Reduction::Max { Combiner::Max } else { Combiner::Sum };
    let total = b.for_loop([start, end, one], &[b.identity(combiner, ty)], |b, at, total| {
        if !kernel.target.has_subgroups() && across.as_int() == Some(1) {
            let lead = b.index((LEAD_BYTES / (width * dtype.bytes() as i64).max(CACHE_LINE)).max(1));
            prefetch(b, table, origin(b, b.min(b.add(at, lead), b.sub(count, one))), width);
        }
        let window = Window { base: table, origin: origin(b, at), strides: [zero, across], extent, mask: None };
        let row = from_stored(b, window.load(b, [1, width]), dtype);
        let Some(weights) = weights else { return vec![b.combine(combiner, total[0], row)] };
        let weight = from_stored(b, load(b, weights, b.mul(at, spacing)), dtype);
        vec![b.mul_add(row, b.spread(weight, ty), total[0])]
    })[0];
    let total = match kind {
        Reduction::Mean => {
            let length = b.resize(b.max(b.sub(end, start), one), Scalar::I64);
            b.div(total, b.spread(b.convert(arith::SITOFP, length, ty.scalar()), ty))
        }
        Reduction::Max => b.select(b.spread(b.compare(Cmp::Lt, start, end), ty), total, b.int(ty, 0)),
        _ => total,
    };
    let origin = b.add(b.mul(bag, columns), left);
    Window { base: result, origin, strides: [zero, one], extent, mask: None }.store(b, to_stored(b, total, dtype));

    let host = call.host;
    let [bags, count, columns, ..] = call.sizes;
    let length = host.div(count, host.max(bags, host.index(1)));
    let work = host.mul(host.add(length, host.index(1)), host.index(2 * width));
    kernel.finish().launch(host.mul(bags, host.div_ceil(columns, host.index(width))), work, &[]);
    Ok(call.result())
}

fn prefetch(b: Builder, memref: Value, origin: Value, elements: i64) {
    for past in (0..elements).step_by((CACHE_LINE / memref.scalar().bytes()) as usize) {
        let indices = &[b.add(origin, b.index(past))];
        b.create(memref::Prefetch { memref, indices, is_write: false, locality_hint: 3, is_data_cache: true });
    }
}
