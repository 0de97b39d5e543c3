//! How PyTorch sees a result, which Sateen stores contiguously.

use pyo3::prelude::*;

use crate::{Result, fail};

/// For each axis of a tensor: the axis of the contiguous result that it is, and its stride if that is not implied.
#[derive(Debug, FromPyObject)]
pub struct Layout(Vec<(usize, Option<usize>)>);

impl Layout {
    /// The tensor's shape and strides, for a result of the shape `stored`.
    pub fn arrange(&self, stored: &[usize]) -> Result<(Vec<usize>, Vec<usize>)> {
        if self.0.len() != stored.len() || self.0.iter().any(|&(axis, _)| axis >= stored.len()) {
            return fail(format!("{:?} is not a layout of a result of shape {stored:?}", self.0));
        }
        let implied = |axis: usize| stored[axis + 1..].iter().map(|&size| size.max(1)).product();
        Ok(self.0.iter().map(|&(axis, stride)| (stored[axis], stride.unwrap_or_else(|| implied(axis)))).unzip())
    }
}
