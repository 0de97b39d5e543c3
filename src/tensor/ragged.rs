//! Sorting, searching, and the ops on groups of rows.

use sateen_core::graph::Kind;
use sateen_core::keywords::Reduction;

use super::{Dim, Tensor};

/// The direction of a sort. NaN counts as the largest number, and equal elements keep their order either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// The least element first.
    Ascending,
    /// The largest element first.
    Descending,
}

/// Where [`Tensor::search_sorted`] puts a value that equals some elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Before them.
    Left,
    /// After them.
    Right,
}

/// How [`Tensor::embedding_bag`] combines the rows of a bag. An empty bag gives zeros.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Bag<'a> {
    /// Their sum.
    Sum,
    /// Their sum, with a weight for each index.
    WeightedSum(&'a Tensor),
    /// Their mean.
    Mean,
    /// The largest element in each column, or NaN if any is.
    Max,
}

impl Tensor {
    /// The elements of an axis in order.
    #[track_caller]
    pub fn sort(&self, axis: i64, order: Order) -> Self {
        self.apply(Kind::Sort { axis, descending: order == Order::Descending, indices: false }, &[], &[])
    }

    /// The `i64` positions that [`sort`](Self::sort) takes its elements from.
    #[track_caller]
    pub fn argsort(&self, axis: i64, order: Order) -> Self {
        self.apply(Kind::Sort { axis, descending: order == Order::Descending, indices: true }, &[], &[])
    }

    /// The first `k` elements of a sort, and their positions. A small `k` costs little more than one pass over the axis.
    ///
    /// ```
    /// use sateen::{Device, Order, Tensor};
    ///
    /// let scores = Tensor::from_slice(&[3.0_f32, 9.0, 1.0, 9.0], &[4], &Device::cpu());
    /// let (best, positions) = scores.top_k(0, 3, Order::Descending);
    /// assert_eq!(best.to_vec::<f32>()?, [9.0, 9.0, 3.0]);
    /// assert_eq!(positions.to_vec::<i64>()?, [1, 3, 0]);
    /// # Ok::<(), sateen::Error>(())
    /// ```
    #[track_caller]
    pub fn top_k(&self, axis: i64, k: impl Into<Dim>, order: Order) -> (Self, Self) {
        let kind = Kind::Sort { axis, descending: order == Order::Descending, indices: true };
        let positions = self.apply(kind, &[], &[k.into()]);
        (self.gather_along(axis, &positions), positions)
    }

    /// For each of `values`, the `i64` position at which it would keep the last axis of this tensor ascending.
    ///
    /// This tensor has one axis, or else the axes of `values` but for the last.
    #[track_caller]
    pub fn search_sorted(&self, values: &Self, side: Side) -> Self {
        self.apply(Kind::SearchSorted { right: side == Side::Right }, &[values], &[])
    }

    /// A row for each bag of this matrix's rows. Bag `b` has the `indices` from `ends[b - 1]`, or 0, up to `ends[b]`.
    ///
    /// An index outside `[-n, n)` makes the call fail, and so do `ends` that descend or pass the last index.
    #[track_caller]
    pub fn embedding_bag(&self, indices: &Self, ends: &Self, bag: Bag<'_>) -> Self {
        let kind = match bag {
            Bag::Sum | Bag::WeightedSum(_) => Reduction::Sum,
            Bag::Mean => Reduction::Mean,
            Bag::Max => Reduction::Max,
        };
        match bag {
            Bag::WeightedSum(weights) => self.apply(Kind::EmbeddingBag(kind), &[indices, ends, weights], &[]),
            _ => self.apply(Kind::EmbeddingBag(kind), &[indices, ends], &[]),
        }
    }

    /// The matmuls of a mixture of experts. Group `g` runs from `ends[g - 1]`, or 0, up to `ends[g]`.
    ///
    /// If `other` has a matrix for each group, the groups divide this matrix's rows, and any rows after the last give
    /// zeros. If it is one matrix they divide K, and the result has a product for each, as the weights' gradient does.
    /// `ends` that descend or leave their axis make the call fail.
    #[track_caller]
    pub fn grouped_matmul(&self, other: &Self, ends: &Self) -> Self {
        self.apply(Kind::GroupedMatmul, &[other, ends], &[])
    }
}
