//! A reduction over a few points, such as a window's, as elementwise ops on a tile of the parallel axes.
//!
//! The partial results then stay in registers, and the epilogue shares their loop.

use sateen_core::keywords::Combiner;
use sateen_dialects::arith;
use sateen_dialects::ir::{Builder, Value};

use super::frame::Frame;
use super::passes::hoist;
use crate::kernel::query::fuses_products;

/// Computes every reduction.
pub fn reduce(b: Builder, frame: &mut Frame) {
    let fusion = frame.fusion;
    let mut points = vec![frame.clone()];
    for &axis in &fusion.reduced {
        let size = fusion.sizes[axis].as_int().expect("the tiling checked it");
        let step = |point: &_, position| {
            let mut point = Frame::clone(point);
            point.origins[axis] = b.index(position);
            point
        };
        points = points.iter().flat_map(|point| (0..size).map(move |position| step(point, position))).collect();
    }
    for reduction in fusion.reductions.iter().filter(|reduction| reduction.kind() != Combiner::First) {
        hoist(b, frame, vec![reduction.input()]);
        let b = b.located(reduction.location());
        let shape = frame.shape_of(reduction.result());
        let term = |point: &mut Frame| {
            point.values.extend(&frame.values);
            Frame::spread(b, point.get(b, reduction.input()), shape)
        };
        let terms: Vec<_> = points.iter_mut().map(term).collect();
        let kind = reduction.kind();
        let fuses = fuses_products(kind, terms.len() as i64) && reduction.input().has_one_use();
        let add = |sum: Value, &term: &Value| match term.defining::<arith::MulFOp>().filter(|_| fuses) {
            Some(product) => b.mul_add(product.lhs(), product.rhs(), sum),
            None => b.combine(kind, sum, term),
        };
        // Starting from 0 makes a sum of negative zeros positive, as it is in a loop.
        let total = terms.iter().fold(b.identity(kind, terms[0].ty()), add);
        frame.values.insert(reduction.result(), total);
    }
}
