//! A tensor compiler for CPUs and NVIDIA and AMD GPUs.
//!
//! A [`Program`] is graph text or a [`Graph`] built in Rust. A [`Compiler`] turns it into an [`Executable`] for a
//! [`Device`], which is called on [`Array`]s.
//!
//! ```
//! use sateen::{Array, Compiler, DType, Device, Dim, Graph};
//!
//! let graph = Graph::new("transform");
//! let x = graph.input("x", DType::F32, [Dim::ANY]);
//! let program = graph.finish([(x * 2.0 + 1.0).relu()])?;
//!
//! let device = Device::best();
//! let transform = Compiler::new().compile(&program, &device)?;
//! let y = transform.call(&[&Array::from_slice(&[-1.0_f32, 0.0, 1.0], &[3], &device)?])?;
//! assert_eq!(y[0].to_vec::<f32>()?, [0.0, 1.0, 3.0]);
//! # Ok::<(), sateen::Error>(())
//! ```

mod compile;
#[doc(hidden)]
pub mod conformance;
mod devices;
mod error;
pub mod files;
mod graph;
mod number;
mod program;
mod reference;
pub mod trace;

pub use compile::{Compiler, Emit, Explanation, Kernel, KernelFile};
pub use devices::open_device;
pub use error::{Diagnostic, Error, Result};
pub use graph::{Argument, Attention, Axes, Dim, Graph, Operand, Shape, Tensor};
#[doc(hidden)]
pub use number::{Number, read_numbers, write_numbers};
pub use program::Program;
/// Streams, events, launch graphs and the rest of the runtime, which also works without the compiler.
pub use sateen_runtime as runtime;
pub use sateen_runtime::{Array, Bundle, Cache, DType, Device, Element, Executable, bf16, f16};

/// This release's version, with a hash of its sources and the version of LLVM. No two builds share cache entries.
pub const BUILD: &str = env!("SATEEN_BUILD");

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct Manual;
