//! The front end's own entries in the cache, under the same limits and checks as kernels.

use std::convert::Infallible;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use sateen::Cache;
use sateen::internal::cache_key;

fn key_of(name: &[u8]) -> [u8; 32] {
    cache_key("python").update(name).finalize().into()
}

#[pyfunction]
pub fn cache_get<'py>(py: Python<'py>, name: &[u8]) -> Option<Bound<'py, PyBytes>> {
    py.detach(|| Cache::global().get(key_of(name))).map(|entry| PyBytes::new(py, &entry))
}

/// Adds an entry, unless there is one of this name.
#[pyfunction]
pub fn cache_put(py: Python<'_>, name: &[u8], entry: &[u8]) {
    let Ok(_) = py.detach(|| Cache::global().get_or_insert_with(key_of(name), || Ok::<_, Infallible>(entry.to_vec())));
}
