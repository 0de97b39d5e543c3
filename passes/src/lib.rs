//! Sateen's passes, from MLIR to MLIR, and the description of a target that they read.
//!
//! This crate is internal to Sateen and has no stable API. It knows nothing of vendors' ops or of LLVM.

pub mod gpu;
pub mod kernel;
pub mod math;
pub mod schedule;
pub mod target;

use sateen_dialects::ir::{Op, Result};

/// One step of a pipeline: a pass over a module, registered as `--sateen-NAME`.
#[derive(Clone, Copy)]
pub struct Stage {
    /// What `--emit` calls it.
    pub name: &'static str,
    /// What it does, in one line.
    pub summary: &'static str,
    /// Rewrites the module.
    pub run: fn(Op) -> Result,
}
