//! The ops on groups of rows, which a tensor of their ends divides. What their kernels trust is checked here.

use sateen_core::graph::Kind;
use sateen_core::keywords::{Binary, Predicate, Reduction};
use sateen_core::size::Size;
use sateen_dialects::ir::{Result, Value};
use sateen_runtime::DType;

use super::library;
use super::rewriter::Rewriter;

pub fn embedding_bag(
    graph: &mut Rewriter,
    kind: Reduction,
    operands: [Value; 3],
    weights: Option<Value>,
) -> Result<Value> {
    let [table, indices, ends] = operands;
    let [rows, count] = [table, indices].map(|tensor| graph.shapes.shape(tensor).swap_remove(0));
    let message = "embedding_bag has an index out of range for axis 0".into();
    let indices = graph.sized(Kind::InRange { wraps: true, message }, &[indices], &[rows])?;
    let ends = checked(graph, "embedding_bag", ends, count)?;
    library::embedding_bag(graph, kind, [table, indices, ends], weights)
}

pub fn grouped_matmul(graph: &mut Rewriter, [lhs, rhs, ends]: [Value; 3]) -> Result<Value> {
    let divided = usize::from(graph.shapes.shape(rhs).len() == 2);
    let length = graph.shapes.shape(lhs).swap_remove(divided);
    let ends = checked(graph, "grouped_matmul", ends, length)?;
    library::grouped_matmul(graph, [lhs, rhs, ends])
}

/// `ends` as `i64`. The call fails unless they ascend from 0 to at most `length`.
fn checked(graph: &mut Rewriter, name: &str, ends: Value, length: Size) -> Result<Value> {
    let ends = graph.convert(ends, DType::I64)?;
    let starts = graph.pad(ends, 0, [1.into(), (-1).into()], 0.0)?;
    let length = graph.scalar(length, DType::I64)?;
    let ascends = graph.compare(Predicate::Le, starts, ends)?;
    let fits = graph.compare(Predicate::Le, ends, length)?;
    let holds = graph.binary(Binary::And, ascends, fits)?;
    let message = format!("{name} has a group that ends before it starts, or past the end of its axis");
    graph.op(Kind::Assert { message }, &[ends, holds])
}
