//! The module `sateen._native`: the graph builder and calls of compiled functions, for Python.
//!
//! It knows DLPack and nothing of ATen. `sateen/_native.pyi` has its types.

#![expect(unsafe_op_in_unsafe_fn, reason = "PyO3 writes such calls for operators that come from a macro")]

mod attention;
mod bench;
mod cache;
mod commands;
mod dim;
mod dlpack;
mod explain;
mod export;
mod function;
mod gpu;
mod graph;
mod interrupt;
mod kernel;
mod layout;
mod observers;
mod placement;
mod print;
mod profiler;
mod replay;
mod tensor;
mod trace;

use pyo3::exceptions::{PyMemoryError, PyOSError, PyRuntimeError};
use pyo3::prelude::*;
use sateen::runtime;

pyo3::create_exception!(sateen, Error, PyRuntimeError, "An error of Sateen's compiler or runtime.");
pyo3::import_exception!(sateen, OutOfRange);

/// An error on its way to Python.
pub struct Failure(PyErr);

type Result<T> = std::result::Result<T, Failure>;

impl From<sateen::Error> for Failure {
    fn from(error: sateen::Error) -> Self {
        if let Some(raised) = interrupt::raised(&error) {
            return Self(raised);
        }
        let text = error.to_string();
        Self(match error {
            sateen::Error::Runtime(runtime::Error::Fault(_)) => OutOfRange::new_err(text),
            sateen::Error::Runtime(runtime::Error::OutOfMemory { .. }) => PyMemoryError::new_err(text),
            sateen::Error::File { .. } | sateen::Error::Runtime(runtime::Error::File { .. }) => {
                PyOSError::new_err(text)
            }
            _ => Error::new_err(text),
        })
    }
}

impl From<runtime::Error> for Failure {
    fn from(error: runtime::Error) -> Self {
        sateen::Error::from(error).into()
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

fn fail<T>(message: String) -> Result<T> {
    Err(Error::new_err(message).into())
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::Error;
    #[pymodule_export]
    use super::attention::Attention;
    #[pymodule_export]
    use super::bench::{BenchOptions, NVBenchRuntimeError, Timer, Trial, run_benchmarks};
    #[pymodule_export]
    use super::cache::{cache_get, cache_put};
    #[pymodule_export]
    use super::commands::{run_sateen, run_sateen_opt};
    #[pymodule_export]
    use super::dim::Dim;
    #[pymodule_export]
    use super::export::{Outputs, holds_tensors, write_safetensors};
    #[pymodule_export]
    use super::function::{Function, kernels_compiled};
    #[pymodule_export]
    use super::gpu::{raise_fault, synchronize};
    #[pymodule_export]
    use super::graph::{Graph, Program};
    #[pymodule_export]
    use super::replay::Recorded;
    #[pymodule_export]
    use super::tensor::{Combine, Pool, Tensor};
    #[pymodule_export]
    use super::trace::{Capture, Launch, Phase, Summary};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        sateen::internal::watch_compiles(super::interrupt::watch);
        sateen::runtime::print::redirect(super::print::write);
        sateen_cli::log_spans();
        super::kernel::register(module)
    }
}
