//! Weights as a safetensors file.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::path::PathBuf;

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use safetensors::{Dtype, View};
use sateen::{Array, DType, Device};

use crate::Result;
use crate::dlpack::{self, Location};

/// An array on the host, read only when its turn comes so that a model is not held twice.
struct Weight<'a> {
    array: Array,
    /// Why a weight could not be read, which the writer has no way to hear.
    failure: &'a OnceCell<sateen::runtime::Error>,
}

impl View for Weight<'_> {
    fn dtype(&self) -> Dtype {
        match self.array.dtype() {
            DType::Bool => Dtype::BOOL,
            DType::U8 => Dtype::U8,
            DType::I8 => Dtype::I8,
            DType::I16 => Dtype::I16,
            DType::I32 => Dtype::I32,
            DType::I64 => Dtype::I64,
            DType::F16 => Dtype::F16,
            DType::BF16 => Dtype::BF16,
            DType::F32 => Dtype::F32,
            DType::F64 => Dtype::F64,
            other => unreachable!("PyTorch lends no {other}"),
        }
    }

    fn shape(&self) -> &[usize] {
        self.array.shape()
    }

    fn data(&self) -> Cow<'_, [u8]> {
        self.array.to_bytes().map_err(|error| self.failure.set(error)).unwrap_or_default().into()
    }

    fn data_len(&self) -> usize {
        self.array.len() * self.array.dtype().bytes()
    }
}

/// Writes named tensors, which are on the CPU.
#[pyfunction]
pub fn write_safetensors(path: PathBuf, tensors: Vec<(String, Bound<'_, PyAny>)>) -> Result<()> {
    let (host, failure, mut weights) = (Device::cpu(), OnceCell::new(), vec![]);
    for (name, tensor) in &tensors {
        // SAFETY: `tensors` outlives the arrays, and the GIL is held throughout.
        let array = unsafe { dlpack::borrow(tensor, (), |at| (at == Location::HOST).then(|| host.stream())) }?;
        weights.push((name, Weight { array, failure: &failure }));
    }
    let written = safetensors::serialize_to_file(weights, None, &path);
    failure.into_inner().map_or(Ok(()), Err)?;
    Ok(written.map_err(|cause| PyOSError::new_err(format!("{}: {cause}", path.display())))?)
}
