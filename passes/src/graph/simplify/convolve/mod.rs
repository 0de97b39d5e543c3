//! Convolutions and their gradients as matmuls.
//!
//! A convolution relates three matrices for each group: the *patches* of the fine tensor, with a row for each window and
//! a column for each of its taps and channels; the *filters*; and the coarse tensor, with a row for each position. Each
//! op multiplies two of them for the third:
//!
//! | Op | Product |
//! |---|---|
//! | `convolve` | coarse = patches x filters |
//! | `convolve_weights` | filters = coarse x patches |
//! | a transposed `convolve` | patches = coarse x filters, which a `fold` then adds up |
//!
//! So no zeros are inserted, and the work does not depend on the stride. Channels lie last in both tensors. Operands
//! that are only widened from half precision, for a result in `f32`, are stored and multiplied as they were.

mod matrices;
mod winograd;

use sateen_core::graph::{Kind, Slide, Sliding};
use sateen_core::keywords::{Binary, Reduction};
use sateen_core::size::Size;
use sateen_dialects::ir::{Result, Value};
use sateen_runtime::DType;

use self::matrices::{Convolution, Order};
use super::rewriter::Rewriter;

/// A plain convolution, with its channels last.
pub fn convolve(graph: &mut Rewriter, x: Value, weights: Value, sliding: &Sliding, groups: i64) -> Result<Value> {
    let dtype = graph.dtype(x);
    let [x, weights] = narrowest(graph, [x, weights]);
    let window = graph.shapes.shape(weights).split_off(2);
    let widths = (0..window.len()).map(|axis| [(); 2].map(|()| sliding.along(axis).padding.into())).collect();
    let convolution = Convolution::new(graph, x, weights, sliding, groups, widths);
    forward(graph, &convolution, x, weights, dtype)
}

fn forward(graph: &mut Rewriter, it: &Convolution, x: Value, weights: Value, dtype: DType) -> Result<Value> {
    if winograd::suits(graph, it, weights) {
        return winograd::convolve(graph, it, x, weights);
    }
    let result = if it.is_depthwise() {
        let windows = it.windows_by_group(graph, x)?;
        let weights = it.filters_by_tap(graph, weights)?;
        let products = product(graph, windows, weights)?;
        let first = it.positions.len() as i64;
        graph.reduce(Reduction::Sum, products, &(first..first + it.window.len() as i64).collect::<Vec<_>>(), false)?
    } else {
        let order = it.order(graph.is_bound(weights));
        let patches = it.patches(graph, x, order)?;
        let filters = it.filters(graph, weights, order, true)?;
        let products = matmul(graph, patches, filters, dtype)?;
        if it.groups.is(1) { products } else { graph.transpose(products, [1, 0, 2])? }
    };
    graph.reshape(result, &[&it.positions[..], &[&it.groups * &it.outputs]].concat())
}

/// A transposed convolution, with its channels last. `lengths` are the result's spatial sizes.
pub fn transposed(
    graph: &mut Rewriter,
    [x, weights]: [Value; 2],
    sliding: &Sliding,
    groups: i64,
    lengths: &[Size],
) -> Result<Value> {
    let dtype = graph.dtype(x);
    let [x, weights] = narrowest(graph, [x, weights]);
    let it = Convolution::over(graph, x, &graph.shapes.shape(weights), sliding, groups);
    let order = it.order(graph.is_bound(weights));
    let axes = 0..it.window.len();
    if order == Order::TapsFirst && axes.clone().all(|axis| sliding.along(axis).stride == 1) {
        // Every weight meets every output but for the borders, so this is a plain convolution, with nothing to add up.
        let widths = |axis: usize| {
            let Slide { padding, dilation, .. } = sliding.along(axis);
            [(&it.window[axis] - 1) * dilation - padding, &lengths[axis] - &it.positions[1 + axis] + padding]
        };
        let weights = reversed(graph, weights, groups)?;
        let plain = Convolution::new(graph, x, weights, sliding, groups, axes.map(widths).collect());
        return forward(graph, &plain, x, weights, dtype);
    }
    let windows = if it.is_depthwise() && it.outputs.is(1) {
        let x = it.coarse_by_group(graph, x)?;
        let weights = it.filters_by_tap(graph, weights)?;
        let products = product(graph, x, weights)?;
        let [first, taps] = [it.positions.len(), it.window.len()];
        graph.transpose(products, (0..first).chain(first + taps..first + taps + 2).chain(first..first + taps))?
    } else {
        let coarse = it.coarse(graph, x)?;
        let filters = it.filters(graph, weights, order, false)?;
        // Only the sums are rounded.
        let wide = if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype };
        let patches = matmul(graph, coarse, filters, wide)?;
        it.windows_of_patches(graph, patches, order)?
    };
    let result = graph.sized(Kind::Fold { axis: 1, sliding: sliding.clone() }, &[windows], lengths)?;
    graph.reshape(result, &[&it.positions[..1], lengths, &[&it.groups * &it.inputs]].concat())
}

/// The gradient by the weights, which have this shape.
pub fn weights(
    graph: &mut Rewriter,
    [x, gradient]: [Value; 2],
    sliding: &Sliding,
    groups: i64,
    shape: &[Size],
) -> Result<Value> {
    let dtype = graph.dtype(x);
    let [x, gradient] = narrowest(graph, [x, gradient]);
    let it = Convolution::over(graph, gradient, shape, sliding, groups);
    let taps = it.window.len();
    if it.is_depthwise() {
        let windows = it.windows_by_group(graph, x)?;
        let gradient = it.coarse_by_group(graph, gradient)?;
        let products = product(graph, windows, gradient)?;
        // Lines of positions are summed first, for all taps while the cache holds them. Those sums must be fewer than
        // the positions' elements, or not many more.
        let first = it.first_axis_of_lines();
        let lines = graph.reduce(Reduction::Sum, products, &(first as i64..=taps as i64).collect::<Vec<_>>(), false)?;
        let sums = match first {
            0 => lines,
            _ => graph.reduce(Reduction::Sum, lines, &(0..first as i64).collect::<Vec<_>>(), false)?,
        };
        let sums = graph.transpose(sums, [taps, taps + 1].into_iter().chain(0..taps))?;
        return graph.reshape(sums, shape);
    }
    let order = it.order(false);
    let coarse = it.coarse(graph, gradient)?;
    let coarse = graph.transpose(coarse, [0, 2, 1])?;
    let patches = it.patches(graph, x, order)?;
    let filters = matmul(graph, coarse, patches, dtype)?;
    if order == Order::ChannelsFirst {
        return graph.reshape(filters, shape);
    }
    let filters = graph.reshape(filters, &[&shape[..1], &shape[2..], &shape[1..2]].concat())?;
    graph.transpose(filters, [0, taps + 1].into_iter().chain(1..=taps))
}

/// The operands before they were widened, if they then had one type.
fn narrowest(graph: &Rewriter, operands: [Value; 2]) -> [Value; 2] {
    let narrow = operands.map(|operand| graph.widenings.get(&operand).copied().unwrap_or(operand));
    if graph.dtype(narrow[0]) == graph.dtype(narrow[1]) { narrow } else { operands }
}

fn matmul(graph: &mut Rewriter, lhs: Value, rhs: Value, dtype: DType) -> Result<Value> {
    let operands = [graph.convert(lhs, dtype)?, graph.convert(rhs, dtype)?];
    graph.op(Kind::Matmul, &operands)
}

fn product(graph: &mut Rewriter, x: Value, y: Value) -> Result<Value> {
    let [x, y] = [graph.widen(x)?, graph.widen(y)?];
    graph.binary(Binary::Mul, x, y)
}

/// The weights of a transposed convolution as those of a plain one.
fn reversed(graph: &mut Rewriter, weights: Value, groups: i64) -> Result<Value> {
    let shape = graph.shapes.shape(weights);
    let inputs = shape[0].div_floor(&groups.into());
    let window = &shape[2..];
    let grouped = graph.reshape(weights, &[&[groups.into(), inputs.clone()], &shape[1..]].concat())?;
    let swapped = graph.transpose(grouped, [0, 2, 1].into_iter().chain(3..=shape.len()))?;
    let plain = graph.reshape(swapped, &[&[&shape[1] * groups, inputs], window].concat())?;
    (2..shape.len() as i64).try_fold(plain, |weights, axis| graph.op(Kind::Flip { axis }, &[weights]))
}
