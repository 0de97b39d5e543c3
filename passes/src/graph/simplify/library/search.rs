//! Binary search, with an item for each value that is sought.

use sateen_core::size::Size;
use sateen_dialects::ir::{Cmp, Result, Scalar, Value};
use sateen_runtime::DType;

use super::call::{Call, uninitialized};
use super::kernel::{Kernel, bisect, divide};
use crate::graph::simplify::rewriter::Rewriter;

const BATCH: i64 = 256;
/// Roughly the operations of one search.
const WORK: i64 = 200;

/// Where each of `values` belongs in its row of `sorted`, or in the only row. Both are signed or floats, of 32 or 64 bits.
pub fn search_rows(graph: &mut Rewriter, sorted: Value, values: Value, right: bool) -> Result<Value> {
    let shape = graph.shapes.shape(values);
    let [length, per_row] = [sorted, values].map(|it| graph.shapes.shape(it).pop().unwrap_or_else(|| 1.into()));
    let pitch = if graph.shapes.shape(sorted).len() == 1 { 0.into() } else { length.clone() };
    let result = uninitialized(graph, DType::I64, &shape)?;
    let sizes = [shape.iter().product::<Size>(), per_row, length, pitch];
    let call = Call::new(graph, &[result, sorted, values], 1, sizes)?;

    let mut kernel = Kernel::on_items(&call, "search_sorted", BATCH);
    let [result, sorted, values] = [0, 1, 2].map(|position| kernel.memory(call.memories[position]));
    let [count, per_row, length, pitch] = call.sizes.map(|size| kernel.size(size));
    kernel.for_items(count, |b, item| {
        let row = b.mul(divide(b, item, per_row)[0], pitch);
        let value = kernel.read(b, values, item);
        let found = bisect(b, [b.index(0), length], |b, middle| {
            let element = kernel.read(b, sorted, b.add(row, middle));
            b.not(b.compare(if right { Cmp::Gt } else { Cmp::Ge }, element, value))
        });
        kernel.write(b, result, item, b.resize(found, Scalar::I64));
    });
    kernel.finish().launch(call.sizes[0], call.host.index(WORK), &[]);
    Ok(call.result())
}
