//! Sateen's passes, from MLIR to MLIR, and the description of a target that they read.
//!
//! This crate is internal to Sateen and has no stable API. It knows nothing of vendors' ops or of LLVM.

mod check;
mod fuse;
pub mod gpu;
pub mod kernel;
mod mapping;
pub mod math;
pub mod plan;
mod query;
pub mod schedule;
mod simplify;
pub mod target;
mod tile;
mod trace;
mod vectorize;

use sateen_dialects::ir::{Op, Result};

pub use self::fuse::{UNFUSED, scalar};
pub use self::vectorize::VECTORIZE;

/// The stages that every target starts with: from a graph to a launch plan and kernels on tiles.
pub const GRAPH_TO_TILES: &[Stage] = &[check::CHECK, simplify::SIMPLIFY, fuse::FUSE, plan::PLAN, tile::TILE];

/// Upstream's passes that fold constants and remove repeated and unused ops.
const CLEANUP: &str = "canonicalize,cse";
/// The same for a graph or a plan, which has no branches to search for dead blocks and values.
const GRAPH_CLEANUP: &str = "canonicalize{region-simplify=disabled},cse";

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

/// The module's own functions, each of which must be a single block.
fn functions(module: Op) -> Result<Vec<Op>> {
    let check = |function: Op| match function.blocks().len() {
        1 => Ok(function),
        count => Err(function.error(format!("a function must have a body of one block, but this has {count}"))),
    };
    module.body().ops().into_iter().filter(|op| op.is("func.func")).map(check).collect()
}
