//! Tracing from inside kernels.
//!
//! While a [`Capture`] is open on a device, kernels there record when each wave enters and leaves each phase. With none
//! open they run as if they had no events. A generated kernel has the phases that the compiler knows, and a
//! [hand-written](mod@crate::kernel) one those that it names with [`range`], [`start`] and [`mark`].
//!
//! ```
//! use sateen::trace::CaptureOptions;
//! use sateen::{Array, Compiler, DType, Graph};
//!
//! let graph = Graph::new("rows");
//! let x = graph.input("x", DType::F32, [8, 256]);
//! let device = sateen::open_device("sim:gfx942")?;
//! let rows = Compiler::new().compile(&graph.finish([x.softmax(1)])?, &device)?;
//!
//! let capture = CaptureOptions::new("rows").block([0, 0, 0]).open(&device)?;
//! rows.call(&[&Array::zeros(DType::F32, &[8, 256], &device)?])?;
//! let summary = capture.summary()?.expect("a generated kernel records its phases");
//! assert!(summary.phase("reduce").is_some() && summary.is_modelled);
//! # Ok::<(), sateen::Error>(())
//! ```

pub use sateen_runtime::trace::{Capture, CaptureOptions, Launch, Phase, Summary};

pub use crate::kernel::events::{Payload, Token, inactive, mark, range, range_with, start, stop};
