//! The blocks of scores that a block-sparse attention or chain computes. It skips the others, so each of its tiles must
//! lie within one block.

use crate::ir::Value;

/// Which blocks are computed.
#[derive(Clone)]
pub struct Blocks {
    /// Whether the block at a point is.
    pub live: Value,
    /// For each of the fusion's axes, a block's size, if `live` varies along it.
    pub sizes: Vec<Option<i64>>,
}

impl Blocks {
    /// Whether tiles of this side along `axis` each lie within one block.
    pub fn hold(&self, axis: usize, side: i64) -> bool {
        self.sizes[axis].is_none_or(|size| size % side == 0)
    }
}
