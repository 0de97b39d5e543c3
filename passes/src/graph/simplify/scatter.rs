//! Makes a scatter parallel on a GPU, and one of `f16` or `bf16` accumulate in `f32` and round each element once.
//!
//! Both sort the *keys* `index * count + position`, which brings together the values that meet, in their order.

use sateen_core::graph::Kind;
use sateen_core::keywords::{Binary, Combine};
use sateen_core::size::Size;
use sateen_dialects::graph::{BroadcastOp, InRangeOp, KindExt};
use sateen_dialects::ir::{Result, Value};
use sateen_runtime::DType;

use super::library::{Scatter, search_rows, sort_rows, sorted_scatter};
use super::rewriter::Rewriter;

/// A destination is widened whole if its axis is at most this many times as long as the values'.
const DENSE: i64 = 2;
/// A GPU takes this many steps along the axis in less time than it sorts them.
const FEW_STEPS: i64 = 16;

/// What to use in place of a scatter, unless one kernel that walks its axis in order is best.
pub fn scatter(graph: &mut Rewriter, combine: Combine, operands: [Value; 3], axis: i64) -> Result<Option<Value>> {
    let [table, indices, values] = operands;
    let position = axis.rem_euclid(graph.shapes.shape(table).len() as i64) as usize;
    let [rows, count] = [table, values].map(|tensor| graph.shapes.shape(tensor).swap_remove(position));
    let is_half = matches!(graph.dtype(table), DType::F16 | DType::BF16);
    let rounds_often = is_half && matches!(combine, Combine::Add | Combine::Mul) && !count.is(1);
    let is_dense = rows.is_at_most(&(&count * DENSE));
    if graph.target().has_subgroups() && (!count.is_at_most(&FEW_STEPS.into()) || (rounds_often && !is_dense)) {
        return in_parallel(graph, combine, operands, axis).map(Some);
    }
    if !rounds_often {
        return Ok(None);
    }
    let values = graph.widen(values)?;
    if is_dense {
        let table = graph.widen(table)?;
        return graph.op(Kind::Scatter { combine, axis }, &[table, indices, values]).map(Some);
    }

    // There is an accumulator for each value, and those that meet all use the last one's. That one is also the last to
    // be written back, so it wins. No step touches an element of the table that no index names.
    let indices = checked(graph, [table, indices, values], axis)?;
    let mut shape = graph.shapes.shape(indices);
    shape[position] = count;
    let indices = graph.broadcast(indices, &shape)?;
    let slots = last_occurrences(graph, indices, position)?;
    let starts = graph.op(Kind::GatherAlong { axis }, &[table, indices])?;
    let starts = graph.widen(starts)?;
    let totals = graph.op(Kind::Scatter { combine, axis }, &[starts, slots, values])?;
    let totals = graph.convert(totals, graph.dtype(table))?;
    graph.op(Kind::Scatter { combine: Combine::Set, axis }, &[table, indices, totals]).map(Some)
}

/// The indices as positions in the table, with size 1 along any axis on which they only repeat.
fn checked(graph: &mut Rewriter, [table, indices, values]: [Value; 3], axis: i64) -> Result<Value> {
    let shape = graph.shapes.shape(table);
    let mut rows = shape[axis.rem_euclid(shape.len() as i64) as usize].clone();
    let mut indices = unrepeated(graph, indices)?;
    // An index that moves no value is never out of range.
    let has_values = graph.shapes.shape(values).iter().fold(Size::from(1), |least, size| least.lesser(size));
    if !has_values.is(1) {
        let has_values = graph.scalar(has_values, graph.dtype(indices))?;
        indices = graph.binary(Binary::Mul, indices, has_values)?;
        rows = rows.greater(&1.into());
    }
    let message = format!("scatter has an index out of range for axis {axis}");
    graph.sized(Kind::InRange { wraps: true, message }, &[indices], &[rows])
}

/// `indices` without the broadcast that made them, as PyTorch's whole rows are sent.
fn unrepeated(graph: &mut Rewriter, indices: Value) -> Result<Value> {
    let rank = |value: Value| value.ty().dims().len();
    if let Some(op) = indices.defining::<BroadcastOp>().filter(|op| rank(op.input()) == rank(indices)) {
        return Ok(op.input());
    }
    let Some(op) = indices.defining::<InRangeOp>() else { return Ok(indices) };
    let inner = unrepeated(graph, op.indices())?;
    // An index that is repeated no times is never tested.
    let [given, repeated] = [inner, indices].map(|it| graph.shapes.shape(it));
    if given == repeated || given.iter().zip(&repeated).any(|(from, to)| from != to && to.as_int().is_none()) {
        return Ok(indices);
    }
    let bound = graph.shapes.size(op.bound());
    graph.sized(Kind::read(*op).expect("it is a graph op"), &[inner], &[bound])
}

/// The least key of each of `indices`, and their own keys in order. Their axis is the last.
fn sorted_keys(graph: &mut Rewriter, indices: Value) -> Result<[Value; 2]> {
    let count = graph.shapes.shape(indices).pop().expect("it has an axis");
    let count = graph.scalar(count, DType::I64)?;
    let least = graph.binary(Binary::Mul, indices, count)?;
    let positions = graph.positions(indices, -1)?;
    let keys = graph.binary(Binary::Add, least, positions)?;
    Ok([least, sort_rows(graph, keys)?])
}

/// For each of `indices`, the last position along `axis` of one that is equal to it.
fn last_occurrences(graph: &mut Rewriter, indices: Value, axis: usize) -> Result<Value> {
    let shape = graph.shapes.shape(indices);
    let mut axes: Vec<_> = (0..shape.len()).collect();
    axes.swap(axis, shape.len() - 1);
    let indices = graph.transpose(indices, axes.clone())?;
    let [least, sorted] = sorted_keys(graph, indices)?;
    let [count, one] = [graph.scalar(shape[axis].clone(), DType::I64)?, graph.number(1.0, DType::I64)?];
    let beyond = graph.binary(Binary::Add, least, count)?;
    let ends = search_rows(graph, sorted, beyond, false)?;
    let lasts = graph.binary(Binary::Sub, ends, one)?;
    let keys = graph.op(Kind::GatherAlong { axis: -1 }, &[sorted, lasts])?;
    let positions = graph.binary(Binary::Sub, keys, least)?;
    graph.transpose(positions, axes)
}

fn in_parallel(graph: &mut Rewriter, combine: Combine, operands: [Value; 3], axis: i64) -> Result<Value> {
    let [table, _, values] = operands;
    let shape = graph.shapes.shape(values);
    let position = axis.rem_euclid(shape.len() as i64) as usize;
    let rows = graph.shapes.shape(table).swap_remove(position);
    let indices = checked(graph, operands, axis)?;

    // On each side of the axis the indices either are the same everywhere, or are spelled out.
    let sides = [0..position, position + 1..shape.len()];
    let given = graph.shapes.shape(indices);
    let varies = sides.clone().map(|side| given[side].iter().any(|size| !size.is(1)));
    let mut spelled = shape.clone();
    for (side, _) in sides.iter().zip(varies).filter(|(_, varies)| !varies) {
        spelled[side.clone()].fill(1.into());
    }
    let indices = graph.broadcast(indices, &spelled)?;
    let indices = graph.transpose(indices, sides.clone().into_iter().flatten().chain([position]))?;
    let [_, keys] = sorted_keys(graph, indices)?;

    let down = spelled[sides[1].clone()].iter().product::<Size>() * i64::from(varies[0]);
    let key_strides = [down, i64::from(varies[1]).into()];
    let [outer, inner] = sides.map(|side| shape[side].iter().product());
    let count = shape[position].clone();
    sorted_scatter(graph, Scatter { combine, table, values, keys, outer, rows, count, inner, key_strides })
}
