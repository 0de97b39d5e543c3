//! Weights as a safetensors file.

use std::borrow::Cow;
use std::path::PathBuf;

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use safetensors::{Dtype, View};
use sateen::{Array, DType, Device};

use crate::Result;
use crate::dlpack::{self, Location};

/// An array on the host, read only when its turn comes so that a model is not held twice.
struct Weight(Array);

impl View for Weight {
    fn dtype(&self) -> Dtype {
        match self.0.dtype() {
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
        self.0.shape()
    }

    fn data(&self) -> Cow<'_, [u8]> {
        self.0.to_bytes().expect("there is memory for one weight").into()
    }

    fn data_len(&self) -> usize {
        self.0.len() * self.0.dtype().bytes()
    }
}

/// Writes named tensors, which are on the CPU.
#[pyfunction]
pub fn write_safetensors(path: PathBuf, tensors: Vec<(String, Bound<'_, PyAny>)>) -> Result<()> {
    let (host, mut weights) = (Device::cpu(), vec![]);
    for (name, tensor) in &tensors {
        // SAFETY: `tensors` outlives the arrays, and the GIL is held throughout.
        let array = unsafe { dlpack::borrow(tensor, (), |at| (at == Location::HOST).then(|| host.stream())) }?;
        weights.push((name, Weight(array)));
    }
    let written = safetensors::serialize_to_file(weights, None, &path);
    Ok(written.map_err(|cause| PyOSError::new_err(format!("{}: {cause}", path.display())))?)
}
