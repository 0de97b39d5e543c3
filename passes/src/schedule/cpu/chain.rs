//! The default schedule for chained matmuls on a CPU.

use sateen_dialects::graph::{Attention, Chain, Fusion};

use super::attention::ROW_BYTES;
use crate::kernel::Schedule;
use crate::schedule::attention::{row_length, within_block};
use crate::schedule::variant::clip;

/// The rows and the steps in a tile of the weights. More rows take fewer passes over the steps' memory, but in a causal
/// chain they also compute more hidden weights.
const BLOCK: [i64; 2] = [128, 64];
const CAUSAL_BLOCK: [i64; 2] = [64, 64];

pub fn schedule(fusion: &Fusion, chain: &Chain) -> Schedule {
    let bytes = chain.products[0].result().scalar().bytes();
    let whole = |axis| row_length(fusion, Some(axis), ROW_BYTES / bytes);
    let side = |axis, limit| within_block(fusion, axis, (1..=clip(fusion, Some(axis), limit)).rev());
    let [rows, steps] = if chain.margin.is_some() { CAUSAL_BLOCK } else { BLOCK };
    Schedule {
        axes: [chain.width, chain.rows, chain.steps].map(Some),
        tile: [whole(chain.width), side(chain.rows, rows), side(chain.steps, steps)],
        inner: whole(Attention::K),
        ..Schedule::default()
    }
}
