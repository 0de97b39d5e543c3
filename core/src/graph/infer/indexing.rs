//! Inference for the ops that read or write at positions which a call decides.

use super::{Inference, Result, same_dtype};
use crate::element::DType;
use crate::graph::{Dim, Kind, Tensor};
use crate::keywords::Reduction;
use crate::size::Size;

/// The largest coefficient in a width or an offset, so that a few of them add up without overflow.
const MAX_MAGNITUDE: u128 = 1 << 60;

/// An `index` operand as an axis, which is static if the operand is a constant.
pub(super) fn given(size: &Size) -> Dim {
    Dim { size: size.clone(), is_static: size.as_int().is_some() }
}

/// Checks that arithmetic on `size` times `factor` cannot overflow.
pub(super) fn check_magnitude(size: &Size, factor: i64) -> Result<()> {
    if size.magnitude().saturating_mul(factor.unsigned_abs().into()) <= MAX_MAGNITUDE {
        Ok(())
    } else {
        Err("has a size or an offset beyond 2^60".into())
    }
}

fn scalar(tensor: &Tensor, role: &str) -> Result<()> {
    if tensor.dims.is_empty() { Ok(()) } else { Err(format!("needs a {role} of rank 0, but got {}", tensor.ty())) }
}

/// The axes of `x`, with `dim` for the one at `axis`.
fn replaced(x: &Tensor, axis: usize, dim: Dim) -> Vec<Dim> {
    [&x.dims[..axis], &[dim], &x.dims[axis + 1..]].concat()
}

fn same_rank(x: &Tensor, other: &Tensor) -> Result<()> {
    if x.dims.len() == other.dims.len() {
        Ok(())
    } else {
        Err(format!("needs one rank, but got {} and {}", x.ty(), other.ty()))
    }
}

impl Inference {
    /// Requires `length` elements from `start` to lie within `whole`. A tensor's start is left to the kernel.
    fn stretch(&mut self, whole: &Dim, length: &Size, tensors: &[&Tensor], sizes: &[Size]) -> Result<()> {
        let start = match (tensors, sizes) {
            ([start], []) => scalar(start, "start").map(|()| 0.into())?,
            ([], [start]) => start.clone(),
            _ => return Err("needs one start".into()),
        };
        self.require(&0.into(), false, &start, "starts at the negative position {1}")?;
        self.require(&(start + length), false, &whole.size, "ends at {0}, past an axis of size {1}")
    }

    /// Requires `values` to be like `x` but for their size along `axis`.
    fn across(&mut self, x: &Tensor, values: &Tensor, axis: usize) -> Result<()> {
        same_dtype(&[x, values])?;
        same_rank(x, values)?;
        for other in (0..x.dims.len()).filter(|&other| other != axis) {
            self.same(
                &x.dims[other],
                &values.dims[other],
                "needs its other axes equal, but got size {0} and size {1}",
            )?;
        }
        Ok(())
    }

    pub(super) fn index(&mut self, kind: &Kind, tensors: &[&Tensor], sizes: &[Size]) -> Result<Tensor> {
        sizes.iter().try_for_each(|size| check_magnitude(size, 1))?;
        let dims = match (kind, tensors, sizes) {
            (Kind::Narrow { axis, .. }, [x, start @ ..], [starts @ .., length]) => {
                let axis = x.axis(*axis)?;
                self.require(&0.into(), false, length, "is given the negative length {1}")?;
                self.stretch(&x.dims[axis], length, start, starts)?;
                replaced(x, axis, given(length))
            }
            (Kind::Update { axis, .. }, [x, values, start @ ..], _) => {
                let axis = x.axis(*axis)?;
                self.across(x, values, axis)?;
                self.stretch(&x.dims[axis], &values.dims[axis].size, start, sizes)?;
                x.dims.clone()
            }
            (Kind::GatherAlong { axis }, [x, indices], []) => {
                same_rank(x, indices)?;
                let axis = x.axis(*axis)?;
                let dims = replaced(x, axis, indices.dims[axis].clone());
                self.expand(&indices.dims, &dims)?;
                dims
            }
            (Kind::Scatter { axis, .. }, [x, indices, values], []) => {
                let axis = x.axis(*axis)?;
                self.across(x, values, axis)?;
                same_rank(values, indices)?;
                self.expand(&indices.dims, &values.dims)?;
                let has_any = values.dims.iter().fold(Size::from(1), |least, dim| least.lesser(&dim.size));
                self.require(&has_any, false, &x.dims[axis].size, "has an index out of range for an axis of size {1}")?;
                x.dims.clone()
            }
            (Kind::InRange { .. }, [indices], [bound]) => {
                self.require(&0.into(), false, bound, "is given the negative bound {1}")?;
                return Ok(Tensor { dtype: DType::I64, dims: indices.dims.clone() });
            }
            (Kind::Assert { .. }, [x, condition], []) => {
                if condition.dtype != DType::Bool {
                    return Err(format!("needs a condition of i1, but got {}", condition.dtype));
                }
                self.expand(&condition.dims, &x.dims)?;
                x.dims.clone()
            }
            (Kind::Pad { axis }, [x, value], [before, after]) => {
                same_dtype(tensors)?;
                scalar(value, "value")?;
                let axis = x.axis(*axis)?;
                check_magnitude(&x.dims[axis].size, 1)?;
                let size = &x.dims[axis].size + before + after;
                self.require(&0.into(), false, &size, "leaves the negative size {1}")?;
                replaced(x, axis, Dim::of(size, &[&x.dims[axis], &given(before), &given(after)]))
            }
            (Kind::Windows { axis, step, dilation }, [x], [size]) => {
                let axis = x.axis(*axis)?;
                let count = self.windows(&x.dims[axis], &given(size), *step, *dilation)?;
                [replaced(x, axis, count), vec![given(size)]].concat()
            }
            (Kind::Scan { kind, axis }, [x], []) => {
                if !matches!(kind, Reduction::Sum | Reduction::Prod | Reduction::Max | Reduction::Min) {
                    return Err(format!("takes sum, prod, max or min, but got {}", kind.word()));
                }
                x.axis(*axis).map(|_| x.dims.clone())?
            }
            (Kind::Convolve { sliding, groups }, [x, weights], _) => {
                self.convolve(x, weights, sliding, *groups, sizes)?
            }
            (Kind::ConvolveWeights { sliding, groups }, [x, gradient], _) => {
                self.convolve_weights(x, gradient, sliding, *groups, sizes)?
            }
            (Kind::Fold { axis, sliding }, [x], _) => self.fold(x, *axis, sliding, sizes)?,
            (Kind::Pool(pool), [x], []) => return self.pool(x, pool),
            _ => return Err(format!("cannot take {} tensors and {} sizes", tensors.len(), sizes.len())),
        };
        Ok(Tensor { dtype: tensors[0].dtype, dims })
    }
}
