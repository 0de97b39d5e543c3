//! The default schedule for chained matmuls on a CPU.

use sateen_dialects::graph::{Attention, Chain, Fusion};

use super::attention::ROW_BYTES;
use crate::kernel::Schedule;
use crate::schedule::attention::{row_length, within_block};
use crate::schedule::variant::clip;

/// The rows and the steps in a tile of the weights.
const BLOCK: [i64; 2] = [64, 64];

pub fn schedule(fusion: &Fusion, chain: &Chain) -> Schedule {
    let bytes = chain.products[0].result().scalar().bytes();
    let whole = |axis| row_length(fusion, Some(axis), ROW_BYTES / bytes);
    let side = |axis, limit| within_block(fusion, axis, (1..=clip(fusion, Some(axis), limit)).rev());
    Schedule {
        axes: [chain.width, chain.rows, chain.steps].map(Some),
        tile: [whole(chain.width), side(chain.rows, BLOCK[0]), side(chain.steps, BLOCK[1])],
        inner: whole(Attention::K),
        ..Schedule::default()
    }
}
