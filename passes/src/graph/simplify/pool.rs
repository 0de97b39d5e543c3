//! A pool as a reduction over a view of its padded input's windows.

use sateen_core::graph::{Kind, Pool, Slide, TensorType};
use sateen_core::keywords::{Binary, Predicate, Reduction, Unary};
use sateen_core::size::Size;
use sateen_dialects::ir::{Result, Value};
use sateen_runtime::DType;

use super::rewriter::{Rewriter, Twin};

/// The pool of `x`, for a result like `model`.
pub fn pool(graph: &mut Rewriter, pool: &Pool, x: Value, model: Value) -> Result<Value> {
    let shape = graph.shapes.shape(x);
    let pooled = pool.size.len();
    let twin = graph.twin(x).filter(|twin| twin.axis == 1 && shape.len() == pooled + 2);
    let (input, first) = twin.map_or((x, shape.len() - pooled), |twin| (twin.value, 1));
    // The pooled axes alone, as they broadcast against the input.
    let image = [&shape[shape.len() - pooled..], &vec![1.into(); usize::from(twin.is_some())]].concat();
    let axes: Vec<_> = (-(pooled as i64)..0).collect();

    let input = if pool.kind == Reduction::Max { input } else { graph.widen(input)? };
    let elements = windows(graph, pool, input, first, [graph.identity(pool.kind, input); 2])?;
    let result = match pool.kind {
        Reduction::Argmax => {
            let area: Size = image.iter().product();
            // A vector holds twice as many.
            let dtype = if area.is_at_most(&i64::from(i32::MAX).into()) { DType::I32 } else { DType::I64 };
            let positions =
                graph.sized(Kind::Iota { ty: TensorType { dtype, dims: vec![None] }, axis: 0 }, &[], &[area])?;
            let positions = graph.reshape(positions, &image)?;
            let positions = windows(graph, pool, positions, 0, [graph.identity(Reduction::Min, positions); 2])?;
            best_position(graph, elements, positions, &axes)?
        }
        Reduction::Mean => {
            let sum = graph.reduce(Reduction::Sum, elements, &axes, false)?;
            let count = count(graph, pool, &image, graph.dtype(sum), &axes)?;
            graph.binary(Binary::Div, sum, count)?
        }
        kind => graph.reduce(kind, elements, &axes, false)?,
    };
    twin.map_or(Ok(result), |twin| graph.channels_first(Twin { value: result, ..twin }, model))
}

/// The lowest of `positions` that holds the largest element or, as in PyTorch, the highest that holds a NaN.
fn best_position(graph: &mut Rewriter, elements: Value, positions: Value, axes: &[i64]) -> Result<Value> {
    let best = graph.reduce(Reduction::Max, elements, axes, true)?;
    let is_best = graph.compare(Predicate::Eq, elements, best)?;
    let nowhere = graph.number(graph.identity(Reduction::Min, positions), graph.dtype(positions))?;
    let candidates = graph.select(is_best, positions, nowhere)?;
    // Complements are negative and in reverse order, so one minimum serves both rules.
    let is_nan = graph.compare(Predicate::Ne, elements, elements)?;
    let complements = graph.op(Kind::Unary(Unary::Not), &[positions])?;
    let candidates = graph.select(is_nan, complements, candidates)?;
    let least = graph.reduce(Reduction::Min, candidates, axes, false)?;
    let complement = graph.op(Kind::Unary(Unary::Not), &[least])?;
    graph.binary(Binary::Max, least, complement)
}

/// The windows of the axes from `first` on, with one value in the padding and another in what overhangs it.
fn windows(graph: &mut Rewriter, pool: &Pool, mut x: Value, first: usize, [inner, outer]: [f64; 2]) -> Result<Value> {
    let overhang = |axis: usize, is_alike: bool| if (inner == outer) == is_alike { pool.overhang(axis) } else { 0 };
    // Where one axis's padding meets another's overhang, the overhang wins.
    for axis in 0..pool.size.len() {
        let padding = pool.sliding.along(axis).padding;
        x = graph.pad(x, first + axis, [padding.into(), (padding + overhang(axis, true)).into()], inner)?;
    }
    for (axis, &size) in pool.size.iter().enumerate() {
        let Slide { stride, dilation, .. } = pool.sliding.along(axis);
        x = graph.pad(x, first + axis, [0.into(), overhang(axis, false).into()], outer)?;
        x = graph.sized(Kind::Windows { axis: (first + axis) as i64, step: stride, dilation }, &[x], &[size.into()])?;
    }
    Ok(x)
}

/// How many elements each window's mean is taken over.
fn count(graph: &mut Rewriter, pool: &Pool, image: &[Size], dtype: DType, axes: &[i64]) -> Result<Value> {
    let is_whole = |axis| pool.overhang(axis) == 0 && !(pool.skip_padding && pool.sliding.along(axis).padding > 0);
    if (0..pool.size.len()).all(is_whole) {
        return graph.number(pool.size.iter().map(|&size| size as f64).product(), dtype);
    }
    let one = graph.number(1.0, dtype)?;
    let sizes: Vec<_> = image.iter().filter(|size| size.as_int().is_none()).cloned().collect();
    let ones = graph.sized(Kind::Broadcast { dims: image.iter().map(Size::as_int).collect() }, &[one], &sizes)?;
    let counted = windows(graph, pool, ones, 0, [if pool.skip_padding { 0.0 } else { 1.0 }, 0.0])?;
    graph.reduce(Reduction::Sum, counted, axes, false)
}
