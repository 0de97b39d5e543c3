//! A tensor's type: as it is written, and with a symbolic size for each axis.

use serde::{Deserialize, Serialize};

use crate::element::DType;
use crate::size::Size;

/// The bits of a sort's 64-bit key that hold an element's position.
pub const POSITION_BITS: u32 = 31;
/// The longest axis that can be sorted.
pub const MAX_SORTED: i64 = (1 << POSITION_BITS) - 1;

/// A tensor's type as it is written.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TensorType {
    /// Its elements.
    pub dtype: DType,
    /// Its sizes, with `None` for `?`.
    pub dims: Vec<Option<i64>>,
}

impl TensorType {
    /// The most axes that a tensor may have.
    pub const MAX_RANK: usize = 32;

    /// Checks the limits on rank and size.
    pub fn check(&self) -> Result<(), String> {
        if self.dims.len() > Self::MAX_RANK {
            return Err(format!("a tensor has {} axes, and the limit is {}", self.dims.len(), Self::MAX_RANK));
        }
        if self.dims.iter().flatten().any(|&size| size < 0) {
            return Err(format!("{self} has a negative size"));
        }
        let mut sizes = self.dims.iter().flatten().filter(|&&size| size > 0);
        match sizes.try_fold(self.dtype.bytes() as i64, |bytes, &size| bytes.checked_mul(size)) {
            Some(_) => Ok(()),
            None => Err(format!("{self} has more than 2^63 bytes")),
        }
    }
}

impl std::fmt::Display for TensorType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let dims: String = self.dims.iter().map(|dim| dim.map_or("?x".into(), |size| format!("{size}x"))).collect();
        write!(f, "tensor<{dims}{}>", self.dtype)
    }
}

/// One axis of a tensor.
#[derive(Clone, Debug, PartialEq)]
pub struct Dim {
    /// Its size.
    pub size: Size,
    /// Whether the type spells the size out. A `?` never broadcasts, whatever is known of its size.
    pub is_static: bool,
}

impl Dim {
    /// An axis of static size.
    pub fn fixed(size: i64) -> Self {
        Self { size: size.into(), is_static: true }
    }

    /// A `?` axis.
    pub fn dynamic(size: Size) -> Self {
        Self { size, is_static: false }
    }

    /// An axis whose size is worked out from `parts`, and which is static if they all are.
    pub(super) fn of(size: Size, parts: &[&Self]) -> Self {
        Self { size, is_static: parts.iter().all(|part| part.is_static) }
    }

    /// Its size as the type writes it.
    pub fn written(&self) -> Option<i64> {
        self.size.as_int().filter(|_| self.is_static)
    }
}

/// A tensor's type, with a symbolic size for each `?`.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Tensor {
    pub dtype: DType,
    pub dims: Vec<Dim>,
}

impl Tensor {
    /// A tensor of type `ty` whose `?` axes have the sizes that `size` gives for them.
    pub fn new(ty: &TensorType, mut size: impl FnMut(usize) -> Size) -> Self {
        let dim = |(axis, dim): (usize, &Option<i64>)| dim.map_or_else(|| Dim::dynamic(size(axis)), Dim::fixed);
        Self { dtype: ty.dtype, dims: ty.dims.iter().enumerate().map(dim).collect() }
    }

    /// Its type as it is written.
    pub fn ty(&self) -> TensorType {
        TensorType { dtype: self.dtype, dims: self.dims.iter().map(Dim::written).collect() }
    }

    /// Its sizes.
    pub fn shape(&self) -> Vec<Size> {
        self.dims.iter().map(|dim| dim.size.clone()).collect()
    }

    /// The position of `axis`, which counts from the end if negative.
    pub fn axis(&self, axis: i64) -> Result<usize, String> {
        let rank = self.dims.len() as i64;
        let valid = (-rank..rank).contains(&axis);
        if valid { Ok(axis.rem_euclid(rank) as usize) } else { Err(format!("has no axis {axis} in {}", self.ty())) }
    }
}
