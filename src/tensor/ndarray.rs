//! Copies to and from the `ndarray` crate's arrays, with the feature `ndarray`.

use ndarray::{ArrayBase, ArrayD, Data, Dimension};

use super::Tensor;
use crate::{Device, Element, Error, Result};

impl Tensor {
    /// A copy of an `ndarray` array or view, in any layout.
    #[track_caller]
    pub fn from_ndarray<T: Element>(array: &ArrayBase<impl Data<Elem = T>, impl Dimension>, device: &Device) -> Self {
        match array.as_slice() {
            Some(elements) => Self::from_slice(elements, array.shape(), device),
            None => Self::from_slice(&array.iter().copied().collect::<Vec<_>>(), array.shape(), device),
        }
    }

    /// A copy of its elements as an `ndarray` array.
    #[track_caller]
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        let array = self.array()?;
        ArrayD::from_shape_vec(array.shape(), array.to_vec()?).map_err(|cause| Error::Invalid(cause.to_string()))
    }
}
