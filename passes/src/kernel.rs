//! Finding the kernels in a module.
//!
//! After `plan` each kernel is a module of its own inside the program's, so that it can be lifted out, compiled on
//! another thread and cached alone. Every later pass takes either the program or one such kernel.

use sateen_dialects::ir::{Op, Result};
use sateen_dialects::tile::SCHEDULE;

use crate::target::Target;

/// Runs `rewrite` on the function of each kernel in `module`, then the upstream passes `cleanup` on its module.
pub fn for_each(module: Op, cleanup: &str, mut rewrite: impl FnMut(Op, &'static Target) -> Result) -> Result {
    let nested = module.body().ops().into_iter().filter(|op| op.is("builtin.module"));
    for kernel in nested.chain([module]) {
        if let Some(function) = kernel.body().ops().into_iter().find(|op| op.attr(SCHEDULE).is_some()) {
            rewrite(function, Target::of(kernel)?)?;
            if !cleanup.is_empty() {
                kernel.run_passes(cleanup)?;
            }
        }
    }
    Ok(())
}
