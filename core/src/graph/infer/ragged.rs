//! Inference for the ops whose loops depend on data: sorts, searches, and the ops on groups of rows.

use super::indexing::given;
use super::{Inference, Result, same_dtype};
use crate::element::DType;
use crate::graph::{Dim, MAX_SORTED, Tensor};
use crate::keywords::{Domain, Reduction};
use crate::size::Size;

/// The one axis of a tensor of integers.
fn positions<'a>(tensor: &'a Tensor, role: &str) -> Result<&'a Dim> {
    match &tensor.dims[..] {
        [dim] if Domain::Integers.check(tensor.dtype).is_ok() => Ok(dim),
        _ => Err(format!("needs its {role} as integers along one axis, but got {}", tensor.ty())),
    }
}

impl Inference {
    pub(super) fn sort(&mut self, x: &Tensor, axis: i64, top: &[Size]) -> Result<Vec<Dim>> {
        let axis = x.axis(axis)?;
        let mut dims = x.dims.clone();
        self.require(&dims[axis].size, false, &MAX_SORTED.into(), "takes an axis of at most {1}, but got {0}")?;
        match top {
            [] => {}
            [top] => {
                self.require(&0.into(), false, top, "is given the negative count {1}")?;
                self.require(top, false, &dims[axis].size, "cannot take {0} elements from an axis of size {1}")?;
                dims[axis] = given(top);
            }
            _ => return Err(format!("takes one count, but got {}", top.len())),
        }
        Ok(dims)
    }

    pub(super) fn search_sorted(&mut self, sorted: &Tensor, values: &Tensor) -> Result<(DType, Vec<Dim>)> {
        same_dtype(&[sorted, values])?;
        let outer = &sorted.dims[..sorted.axis(-1)?];
        if !outer.is_empty() && sorted.dims.len() != values.dims.len() {
            return Err(format!("needs one row or one rank, but got {} and {}", sorted.ty(), values.ty()));
        }
        for (x, y) in outer.iter().zip(&values.dims) {
            self.same(x, y, "needs its other axes equal, but got size {0} and size {1}")?;
        }
        Ok((DType::I64, values.dims.clone()))
    }

    pub(super) fn embedding_bag(&mut self, kind: Reduction, tensors: &[&Tensor]) -> Result<Vec<Dim>> {
        let ([table, indices, ends] | [table, indices, ends, _]) = tensors else {
            return Err(format!("takes 3 or 4 tensors, but got {}", tensors.len()));
        };
        if !matches!(kind, Reduction::Sum | Reduction::Mean | Reduction::Max) {
            return Err(format!("takes sum, mean or max, but got {}", kind.word()));
        }
        let [_, columns] = &table.dims[..] else { return Err(format!("needs a matrix, but got {}", table.ty())) };
        let count = positions(indices, "indices")?;
        if let Some(weights) = tensors.get(3) {
            same_dtype(&[table, weights])?;
            let ([length], Reduction::Sum) = (&weights.dims[..], kind) else {
                return Err(format!("takes weights only for a sum and along one axis, but got {}", weights.ty()));
            };
            self.same(count, length, "has {0} indices, but {1} weights")?;
        }
        Ok(vec![positions(ends, "ends")?.clone(), columns.clone()])
    }

    pub(super) fn grouped_matmul(&mut self, [lhs, rhs, ends]: [&Tensor; 3]) -> Result<Vec<Dim>> {
        same_dtype(&[lhs, rhs])?;
        let groups = positions(ends, "ends")?;
        let (dims, depths) = match (&lhs.dims[..], &rhs.dims[..]) {
            ([rows, k], [matrices, other_k, columns]) => {
                self.same(groups, matrices, "has {0} groups, but {1} matrices")?;
                (vec![rows, columns], [k, other_k])
            }
            ([rows, k], [other_k, columns]) => (vec![groups, rows, columns], [k, other_k]),
            _ => return Err(format!("needs 2 axes and then 2 or 3, but got {} and {}", lhs.ty(), rhs.ty())),
        };
        self.same(depths[0], depths[1], "contracts {0} with {1}")?;
        Ok(dims.into_iter().cloned().collect())
    }
}
