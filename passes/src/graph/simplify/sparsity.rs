//! Makes an attention or a chained matmul block-sparse if a mask hides its scores, so that it skips what the mask hides
//! wholly. Models often pass a causal or a padding mask as a tensor.
//!
//! A small reduction finds the live blocks, once for all the heads and layers that share the mask. A NaN among the scores
//! of a skipped block then reaches no result.

use sateen_core::graph::Kind;
use sateen_core::keywords::{Binary, Predicate, Reduction, Unary};
use sateen_core::size::Size;
use sateen_dialects::graph::{ConstantOp, KindExt};
use sateen_dialects::ir::{Result, Value};
use sateen_runtime::DType;

use super::rewriter::Rewriter;

/// The queries and the keys in a block, which hold whole tiles of every default schedule.
const SIDE: i64 = 128;
/// The most ops between a chained matmul and the `exp` that gives its weights.
const MAX_DEPTH: usize = 5;

/// The op with the blocks that its mask leaves, if it has a mask that is worth a search.
pub fn with_live_blocks(graph: &mut Rewriter, kind: &Kind, tensors: &[Value], sizes: &[Size]) -> Result<Option<Value>> {
    let mut sparse = kind.clone();
    let (mask, block_size) = match &mut sparse {
        Kind::Attend { or_zeros: true, block_size, .. } => (mask_of_scores(graph, tensors[0]), block_size),
        Kind::ChainedMatmul { block_size, .. } => (mask_of_weights(graph, tensors[0], MAX_DEPTH), block_size),
        _ => return Ok(None),
    };
    let is_whole = |mask: &Value| graph.shapes.shape(tensors[0]).ends_with(&sides(graph, *mask));
    let Some(mask) = mask.filter(|mask| block_size.is_none() && is_whole(mask)) else { return Ok(None) };
    *block_size = Some(vec![SIDE; 2]);
    let live = live_blocks(graph, mask)?;
    graph.sized(sparse, &[tensors, &[live]].concat(), sizes).map(Some)
}

/// The op that gives `value`, and its operands.
fn producer(value: Value) -> Option<(Kind, Vec<Value>)> {
    Some((Kind::read(value.op()?)?, value.op()?.operands()))
}

fn is_constant(value: Value, number: f64) -> bool {
    value.defining::<ConstantOp>().and_then(|constant| constant.value().as_splat()?.as_float()) == Some(number)
}

/// The last two sizes, or as many as there are.
fn sides(graph: &Rewriter, value: Value) -> Vec<Size> {
    let mut shape = graph.shapes.shape(value);
    shape.split_off(shape.len().saturating_sub(2))
}

/// A tensor that is false or -inf only where `scores` are -inf.
fn mask_of_scores(graph: &Rewriter, scores: Value) -> Option<Value> {
    let count = |value: Value| graph.shapes.shape(value).iter().product::<Size>();
    // Reading a float for each score again would slow an attention whose mask is only a bias.
    let is_worth_searching = |mask: &Value| {
        let sides = sides(graph, *mask);
        let has_blocks = sides.len() == 2 && sides.iter().all(|side| side.as_int().is_none_or(|side| side >= 2 * SIDE));
        has_blocks && (graph.dtype(*mask) == DType::Bool || count(*mask) != count(scores))
    };
    let (kind, operands) = producer(scores)?;
    let masks = match kind {
        Kind::Binary(Binary::Add) => &operands[..],
        Kind::Select if is_constant(operands[2], f64::NEG_INFINITY) => &operands[..1],
        _ => return None,
    };
    masks.iter().rev().map(|&mask| unrepeated(graph, mask)).find(is_worth_searching)
}

/// `mask` before it was broadcast or widened.
fn unrepeated(graph: &Rewriter, mut mask: Value) -> Value {
    while let Some((kind, operands)) = producer(mask) {
        let is_widening =
            || kind == Kind::Convert(DType::F32) && matches!(graph.dtype(operands[0]), DType::F16 | DType::BF16);
        if !matches!(kind, Kind::Broadcast { .. }) && !is_widening() {
            break;
        }
        mask = operands[0];
    }
    mask
}

/// A tensor that is false or -inf only where `weights` are 0, since they are a multiple of the `exp` of masked scores.
fn mask_of_weights(graph: &Rewriter, weights: Value, depth: usize) -> Option<Value> {
    let (kind, operands) = producer(weights).filter(|_| depth > 0)?;
    match kind {
        Kind::Binary(Binary::Mul) => operands.iter().find_map(|&factor| mask_of_weights(graph, factor, depth - 1)),
        Kind::Select if is_constant(operands[2], 0.0) => mask_of_weights(graph, operands[1], depth - 1),
        Kind::Unary(Unary::Exp) => match producer(operands[0])? {
            (Kind::Binary(Binary::Sub), terms) => mask_of_scores(graph, terms[0]),
            _ => None,
        },
        _ => None,
    }
}

/// Whether each block of `mask` leaves any score visible.
fn live_blocks(graph: &mut Rewriter, mask: Value) -> Result<Value> {
    let mut visible = mask;
    if graph.dtype(mask) != DType::Bool {
        let hidden = graph.number(f64::NEG_INFINITY, graph.dtype(mask))?;
        visible = graph.compare(Predicate::Ne, mask, hidden)?;
    }
    // The queries go first, so that the large reduction runs down whole rows of keys.
    let rank = graph.shapes.shape(mask).len();
    for axis in [rank - 2, rank - 1] {
        let mut shape = graph.shapes.shape(visible);
        let blocks = shape[axis].div_ceil(&SIDE.into());
        let padded = graph.pad(visible, axis, [0.into(), &blocks * SIDE - &shape[axis]], 0.0)?;
        shape.splice(axis..=axis, [blocks, SIDE.into()]);
        let cut = graph.reshape(padded, &shape)?;
        visible = graph.reduce(Reduction::Sum, cut, &[axis as i64 + 1], false)?;
    }
    Ok(visible)
}
