//! The ops that take scores or weights, with a row for each query and a column for each key.

use sateen_core::element::DType;
use sateen_core::graph::Kind;
use sateen_core::keywords::{Binary, Reduction, Unary};
use sateen_core::number::Format;

use crate::element::working;
use crate::{Element, Outcome, Value, common, rows};

/// The error of a sum of weights in units of its last place: that of rescaling, and of a GPU's own `exp2`.
const SUM_ULPS: f64 = 64.0;

/// The result of an `attend` or a `chained_matmul`.
pub fn apply(kind: &Kind, tensors: &[&Value], sizes: &[i64]) -> Outcome<Value> {
    let [scores, values, ref flags @ ..] = *tensors else { return Err("there are no values".into()) };
    let (keep, live) = flags.split_at(flags.len() - usize::from(kind.block_size().is_some()));
    let blocks = live.first().copied().zip(kind.block_size());
    let hide = |with: f64| hidden(scores, blocks, sizes.first().copied(), Element::exactly(with));
    match *kind {
        Kind::Attend { giving: Some(statistic), .. } => statistics(&hide(f64::NEG_INFINITY)?, values, statistic),
        Kind::Attend { or_zeros, .. } => attend(&hide(f64::NEG_INFINITY)?, values, keep.first().copied(), or_zeros),
        Kind::ChainedMatmul { transposed: true, .. } => chained_matmul(&hide(0.0)?.swapped(-1, -2), values),
        _ => chained_matmul(&hide(0.0)?, values),
    }
}

/// `scores`, with `filler` in the blocks that are not live and past the key that is `offset` after each query.
fn hidden(scores: &Value, blocks: Option<(&Value, &[i64])>, offset: Option<i64>, filler: Element) -> Outcome<Value> {
    let (batch, queries, keys) = scores.matrices();
    if let Some((live, sides)) = blocks {
        let (own, down, across) = live.matrices();
        if common(&[batch, own])? != batch
            || down * (sides[0] as usize) < queries
            || across * (sides[1] as usize) < keys
        {
            return Err(format!("the blocks {:?} do not cover the scores {:?}", live.shape, scores.shape));
        }
    }
    Ok(Value::from_fn(scores.dtype, scores.shape.clone(), |index| {
        let [ref batch @ .., query, key] = *index else { unreachable!("scores have two axes") };
        let is_later = offset.is_some_and(|offset| key as i64 - query as i64 > offset);
        let score = if is_later { filler } else { scores.at(index) };
        let Some((live, sides)) = blocks else { return score };
        live.at(&[batch, &[query / sides[0] as usize, key / sides[1] as usize]].concat()).select(score, filler)
    }))
}

/// `sum`, allowing for a scale or a division that is applied to any operand, and for hidden terms that are skipped.
pub fn loosely(sum: Element, pairs: &[(Element, Element)], dtype: DType) -> Element {
    let total: f64 = pairs.iter().map(|(x, y)| x.magnitude() * y.magnitude()).sum();
    let error = 8.0 * total * Format::of(working(dtype)).spacing(1.0) + f64::MIN_POSITIVE;
    if total.is_finite() { sum.give_or_take(error) } else { Element::Unknown }
}

fn attend(scores: &Value, values: &Value, keep: Option<&Value>, or_zeros: bool) -> Outcome<Value> {
    let dtype = values.dtype;
    let softmax = if or_zeros { rows::attention_weights } else { rows::weights };
    let weights = scores.map_rows(|row| softmax(row, dtype));
    if common(&[&weights.shape, keep.map_or(&[], |keep| &keep.shape)])? != weights.shape {
        return Err("the weights to keep are not those of the scores".into());
    }
    let kept = Value::from_fn(dtype, weights.shape.clone(), |index| match (keep, weights.at(index)) {
        // A NaN among the scores reaches the sum that the result is divided by, whatever is kept.
        (Some(_), weight) if weight.is_nan() || weight.is_unknown() => Element::Unknown,
        (Some(keep), weight) => keep.at(index).select(weight, Element::exactly(0.0)),
        (None, weight) => weight,
    });
    kept.attend(values, |sum, pairs| loosely(sum, pairs, dtype))
}

fn statistics(scores: &Value, values: &Value, statistic: Reduction) -> Outcome<Value> {
    let (batch, queries, keys) = scores.matrices();
    let (other_batch, length, width) = values.matrices();
    if length != keys || width == 0 {
        return Err(format!("the values {:?} do not suit the scores {:?}", values.shape, scores.shape));
    }
    let wide = working(scores.dtype);
    let shape = [common(&[batch, other_batch])?, vec![queries, 1]].concat();
    Ok(Value::from_fn(wide, shape, |index| {
        let row: Vec<_> = (0..keys).map(|key| scores.at(&[&index[..index.len() - 1], &[key]].concat())).collect();
        // A mask may hide the block that holds a NaN.
        if row.iter().any(|score| score.is_nan()) {
            return Element::Unknown;
        }
        let max = rows::reduce(Reduction::Max, &row, wide).unwrap_or(Element::exactly(f64::NEG_INFINITY));
        if statistic == Reduction::Max {
            return max;
        } else if max.point() == Some(f64::NEG_INFINITY) {
            return Element::exactly(0.0);
        }
        let weight = |score: &Element| score.binary(Binary::Sub, max, wide).off_by(4.0, wide).unary(Unary::Exp, wide);
        let weights: Vec<_> = row.iter().map(weight).collect();
        rows::reduce(Reduction::Sum, &weights, wide).unwrap_or(Element::Unknown).off_by(SUM_ULPS, wide)
    }))
}

fn chained_matmul(weights: &Value, values: &Value) -> Outcome<Value> {
    let format = Format::of(values.dtype);
    // A weight may be rounded to the type of the values.
    let rounded = |weight: &Element| match weight.magnitude() {
        size if size == 0.0 || values.dtype == weights.dtype => *weight,
        _ if !weight.outward(values.dtype).magnitude().is_finite() => Element::Unknown,
        size => weight.give_or_take(format.spacing(size) / 2.0),
    };
    let rounded = Value { elements: weights.elements.iter().map(rounded).collect(), ..weights.clone() };
    rounded.matmul(values, |sum, pairs| loosely(sum, pairs, weights.dtype).outward(weights.dtype))
}
