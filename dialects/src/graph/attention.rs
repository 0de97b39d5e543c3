//! A typed view of a fusion that computes attention.
//!
//! Such a fusion has two reduced axes. The first, axis 0, is the depth of the `graph.inner` that scores each key, and
//! the second runs over the keys, which `graph.weigh` combines. It has no `graph.fold`.

use super::Fusion;
use crate::ir::{Op, Value};
use crate::size::Size;

/// The parts of an attention.
#[derive(Clone)]
pub struct Attention {
    /// The `graph.weigh`, whose results are the top score, the total weight and the weighted sum.
    pub weigh: Op,
    /// The `graph.inner` of a query and a key, unless the scores come from elsewhere.
    pub inner: Option<Op>,
    /// The axis along the keys.
    pub keys: usize,
    /// How many keys a query sees, if it is causal. It may be negative or more than there are.
    pub visible: Option<Size>,
}

impl Attention {
    /// The axis along the depth of a query and a key.
    pub const DEPTH: usize = 0;

    /// A key's score.
    pub fn score(&self) -> Value {
        self.weigh.operand(0)
    }

    /// An element of a key's value.
    pub fn value(&self) -> Value {
        self.weigh.operand(1)
    }

    /// Whether the queries along `axis` share their keys and values, and each sees no key or one key more than the last.
    pub fn has_queries_along(&self, fusion: &Fusion, axis: usize) -> bool {
        let shared = self.inner.map(|inner| inner.operand(1)).into_iter().chain([self.value()]);
        shared.into_iter().all(|value| !fusion.varies(value, axis)) && self.advance(axis).is_some()
    }

    /// Whether `axis` runs along a value, whose elements all have the same weight.
    pub fn has_width_along(&self, fusion: &Fusion, axis: usize) -> bool {
        !fusion.varies(self.score(), axis) && self.advance(axis) == Some(0)
    }

    /// How many more keys each next query along `axis` sees, if that is 0 or 1.
    pub fn advance(&self, axis: usize) -> Option<i64> {
        let Some(visible) = &self.visible else { return Some(0) };
        visible.stride(axis)?.as_int().filter(|step| (0..=1).contains(step))
    }
}
