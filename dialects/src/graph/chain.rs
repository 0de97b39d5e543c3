//! The parts of a fusion that chains matmuls, as the backward pass of attention does.
//!
//! Its axis 0 is the K of the `fusion.dot`s from which its weights are computed. Its last three axes are the *rows* of
//! its results, their *width*, and the *steps*. The weights vary along the rows and the steps, of which one counts
//! queries and the other keys. A `fusion.chained_dot` sums weights times values over the steps, or else *crosswise*,
//! over the rows, which are then a reduced axis too. It has no `fusion.reduce`.

use sateen_core::size::Size;

use crate::ir::ops::fusion::{ChainedDotOp, DotOp};

/// The parts of a chain.
#[derive(Clone)]
pub struct Chain {
    /// The dots from which the weights are computed.
    pub dots: Vec<DotOp>,
    /// The products of weights and values. They all hide the same weights.
    pub products: Vec<ChainedDotOp>,
    /// The axis along the rows of the results.
    pub rows: usize,
    /// The axis along a value.
    pub width: usize,
    /// The axis that the results sum over.
    pub steps: usize,
    /// If it is causal: what is negative just where a weight is hidden.
    pub margin: Option<Size>,
}

impl Chain {
    /// Whether `product` sums over the rows, and has a result for each step.
    pub fn is_crosswise(&self, product: ChainedDotOp) -> bool {
        product.axis() == self.rows as i64
    }

    /// Whether any product [is crosswise](Self::is_crosswise).
    pub fn has_crosswise(&self) -> bool {
        self.products.iter().any(|&product| self.is_crosswise(product))
    }

    /// Whether the steps count queries, as far as that hides weights; `None` if the margin is not a causal one.
    pub fn steps_are_queries(&self) -> Option<bool> {
        let Some(margin) = &self.margin else { return Some(false) };
        // An axis of size 1 is in no size.
        match [margin.stride(self.rows)?.as_int()?, margin.stride(self.steps)?.as_int()?] {
            [0 | 1, 0 | -1] => Some(false),
            [0 | -1, 0 | 1] => Some(true),
            _ => None,
        }
    }
}
