//! Measures work on any device of `sateen-runtime`, as NVIDIA's nvbench does on its GPUs.
//!
//! [`time`] and [`repeat`] time whole calls on the host's clock. [`Options::measure`] takes samples of the device's
//! own time until they settle.
//!
//! ```
//! use sateen_runtime::{Array, DType, Device};
//!
//! let device = Device::cpu();
//! let x = Array::zeros(DType::F32, &[1000], &device)?;
//! let copies = sateen_bench::repeat(&device, 11, || x.copy())?;
//! assert!(copies.min() <= copies.median());
//! # Ok::<(), sateen_runtime::Error>(())
//! ```

mod clock;
mod measure;
mod options;
mod sampler;
mod samples;
mod stopping;
mod timer;

pub use measure::{Batch, Measurement, repeat, time};
pub use options::{Options, Stopping};
pub use samples::Samples;
pub use timer::{Counts, Timer};
