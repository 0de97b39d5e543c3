//! Brings attention, as one op or written out, to one form: ops that compute the scores, and a `graph.attend`.

use sateen_core::graph::Kind;
use sateen_core::keywords::Binary::{Add, Mul};
use sateen_core::size::Size;
use sateen_dialects::graph::{DimOp, MatmulOp, SoftmaxOp};
use sateen_dialects::ir::{Op, Result, Value, View};
use sateen_runtime::DType;

use super::rewriter::Rewriter;
use super::sparsity::with_live_blocks;

/// The widest values of a written-out attention that is worth one kernel: wider ones would compute each score again.
const MAX_WIDTH: i64 = 256;

/// Causal attention has an `offset`.
pub fn attention(
    graph: &mut Rewriter,
    [query, key, value]: [Value; 3],
    mask: Option<Value>,
    scale: f64,
    offset: Option<Size>,
) -> Result<Value> {
    let rank = graph.shapes.tensor(key).dims.len() as i64;
    let axes = (0..rank - 2).chain([rank - 1, rank - 2]).collect();
    let transposed = graph.op(Kind::Transpose { axes }, &[key])?;
    let lhs = graph.widen(query)?;
    let rhs = graph.widen(transposed)?;
    let products = graph.op(Kind::Matmul, &[lhs, rhs])?;
    let dtype = graph.dtype(lhs);
    let scale = graph.number(scale, dtype)?;
    let mut scores = graph.binary(Mul, products, scale)?;
    if let Some(mask) = mask {
        let mask = graph.widen(mask)?;
        scores = if graph.dtype(mask) == DType::Bool {
            let hidden = graph.number(f64::NEG_INFINITY, dtype)?;
            graph.select(mask, scores, hidden)?
        } else {
            graph.binary(Add, scores, mask)?
        };
    }
    let kind = Kind::Attend { or_zeros: true, giving: None, block_size: None };
    // A `?` may be few queries, which need the split keys and the grouped heads that a block-sparse kernel lacks.
    let knows_queries = graph.shapes.shape(query).iter().nth_back(1).is_some_and(|count| count.as_int().is_some());
    if knows_queries && let Some(sparse) = with_live_blocks(graph, &kind, &[scores, value], offset.as_slice())? {
        return Ok(sparse);
    }
    graph.sized(kind, &[scores, value], offset.as_slice())
}

/// Whether a softmax runs along the last axis, and all that uses it, through views that keep its rows, is one matmul.
pub fn is_attention_softmax(graph: &Rewriter, softmax: Value, axis: i64) -> bool {
    if axis != -1 && axis + 1 != softmax.ty().dims().len() as i64 {
        return false;
    }
    let mut weights = softmax;
    loop {
        let mut users = weights.users().filter(|user| !user.isa::<DimOp>());
        let (Some(user), None) = (users.next(), users.next()) else { return false };
        if let Some(matmul) = user.cast::<MatmulOp>() {
            let width = graph.shapes.shape(user.result()).last().and_then(Size::as_int);
            return matmul.lhs() == weights && width.is_some_and(|width| width <= MAX_WIDTH);
        }
        if same_rows(graph, user).is_none() {
            return false;
        }
        weights = user.result();
    }
}

/// The input of `op`, if its result has the same rows, perhaps regrouped or repeated.
fn same_rows(graph: &Rewriter, op: Op) -> Option<Value> {
    let input = match op.view() {
        View::GraphReshape(reshape) => reshape.input(),
        View::GraphBroadcast(broadcast) => broadcast.input(),
        _ => return None,
    };
    let row_length = |tensor: Value| graph.shapes.shape(tensor).pop();
    (row_length(op.result()) == row_length(input)).then_some(input)
}

/// `weights` times `values` as one op, if the weights are a softmax that [`is_attention_softmax`].
pub fn written_out(graph: &mut Rewriter, weights: Value, values: Value) -> Result<Option<Value>> {
    let mut softmax = weights;
    while let Some(input) = softmax.op().and_then(|op| same_rows(graph, op)) {
        softmax = input;
    }
    let Some(op) = softmax.defining::<SoftmaxOp>() else { return Ok(None) };
    // A softmax along rows commutes with the views, so they now apply to its operand.
    let scores = if weights == softmax { op.input() } else { weights };
    softmax.replace_with(op.input());
    graph.op(Kind::Attend { or_zeros: false, giving: None, block_size: None }, &[scores, values]).map(Some)
}
