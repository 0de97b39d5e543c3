//! How much one iteration of a nest takes: how many lanes and vectors of a row, and how many rows side by side.

use std::collections::HashSet;

use sateen_dialects::ir::{Dialect, Op, Opcode, Value, View};
use sateen_dialects::tile::{self, BroadcastOp, Window};

use super::blocking::MAX_LANES;
use super::kernel::Kernel;
use super::nest::{COSTLY_OP, Nest, RECOMPUTED_OPS, instructions};
use super::row::Width;
use super::sink::Sink;

/// A run of the main loop is unrolled to about this many ops, to keep the processor's units busy.
const RUN_OPS: usize = 24;
const MAX_UNROLL: usize = 4;
/// The longest row that is copied one element at a time.
const TINY_ROW: i64 = 3;
/// The fewest multiply-adds for which rows are taken side by side.
const MIN_STEPS: usize = 9;
/// How many may be, best first. Each takes a register for its sum, and one for an element that its neighbour needs next.
const STEPPING_ROWS: [i64; 5] = [6, 7, 4, 5, 3];
/// The same for rows that are summed.
const SUMMED_ROWS: [i64; 2] = [4, 3];

impl Nest {
    fn only_stores(&self) -> bool {
        self.sinks.iter().all(|sink| matches!(sink, Sink::Store(_)))
    }

    /// How many of `rows` to take side by side, so that none is left over if that can be. Sums down the rows that are
    /// `in_memory` are then loaded and stored once for each band.
    pub fn height(&self, kernel: &Kernel, cone: &[Value], in_step: &[Value], in_memory: bool, rows: Value) -> i64 {
        let sums = in_memory && self.sinks.iter().any(|sink| matches!(sink, Sink::Reduce(..)));
        let heights: &[i64] = if !in_step.is_empty() {
            &STEPPING_ROWS
        } else if sums && self.cost(kernel, cone) <= RUN_OPS && self.shape[0] >= SUMMED_ROWS[1] {
            &SUMMED_ROWS
        } else {
            return 1;
        };
        *heights.iter().find(|&height| rows.as_int().is_some_and(|rows| rows % height == 0)).unwrap_or(&heights[0])
    }

    /// The multiply-adds of a nest that weighs many loads, alike in each row, as a depthwise convolution does. Rows are
    /// then best taken side by side: their chains hide each other's latency, and each weight is loaded once for all.
    pub fn in_step(&self, kernel: &Kernel, cone: &[Value]) -> Vec<Value> {
        let is_weight =
            |operand: Value| operand.defining::<BroadcastOp>().is_some_and(|it| tile::shape(it.input())[0] == 1);
        let weighs = |op: &Op| op.opcode() == Opcode::MathFma && op.operands()[..2].iter().copied().any(is_weight);
        let steps: HashSet<_> = cone.iter().filter_map(|&value| self.computes(kernel, value)).filter(weighs).collect();
        let is_plain = self.loads(kernel, cone).iter().all(|load| load.mask().is_none());
        let last =
            self.sinks.last().and_then(Sink::op).filter(|_| steps.len() >= MIN_STEPS && self.only_stores() && is_plain);
        last.into_iter().flat_map(|last| last.block().ops()).filter(|op| steps.contains(op)).map(Op::result).collect()
    }

    /// `width` with several of the machine's vectors in each, for a nest that only stores math functions. Such a
    /// function is a long chain, and the processor does not look far enough ahead to overlap one with the next.
    pub fn widened(&self, kernel: &Kernel, cone: &[Value], width: Width) -> Width {
        let is_function = |op: Op| op.dialect() == Dialect::Math && instructions(op) == COSTLY_OP;
        let wide = cone.iter().filter(|&&value| tile::shape(value)[1] > 1);
        let has_chains = wide.filter_map(|&value| self.computes(kernel, value)).any(is_function);
        let fits =
            |lanes: &i64| *lanes <= MAX_LANES && self.extent[1].as_int().is_some_and(|columns| columns % lanes == 0);
        let lanes = [4, 2].into_iter().map(|chains: i64| chains * width.lanes).find(fits);
        match lanes.filter(|_| has_chains && self.only_stores() && width.masks_the_rest && !kernel.schedule.streaming) {
            Some(lanes) => Width { lanes, unroll: 1, ..width },
            None => width,
        }
    }

    pub fn width(&self, kernel: &Kernel, cone: &[Value], accumulators: usize) -> Width {
        let wide: Vec<_> = cone.iter().copied().filter(|&value| tile::shape(value)[1] > 1).collect();
        let is_atomic = matches!(self.sinks[0], Sink::Atomic(..));
        let Some(bytes) = wide.iter().map(|value| value.scalar().bytes()).max().filter(|_| !is_atomic) else {
            return Width { lanes: 1, unroll: 1, masks_the_rest: false };
        };
        let ops =
            wide.iter().filter_map(|&value| self.computes(kernel, value)).chain(self.sinks.iter().filter_map(Sink::op));
        let mut is_scattered = false;
        let mut is_narrow = false;
        for op in ops {
            let (base, is_contiguous, mask) = match op.view() {
                View::TileGather(gather) => (gather.base(), gather.row_starts().is_some(), gather.mask()),
                View::TileScatter(scatter) => (scatter.base(), scatter.row_starts().is_some(), scatter.mask()),
                View::TileLoad(_) | View::TileStore(_) => {
                    let window = Window::of(op);
                    (window.base, window.strides[1].as_int() == Some(1), window.mask)
                }
                _ => continue,
            };
            let is_small = base.scalar().bytes() < 4;
            is_scattered |= !is_contiguous || (is_small && mask.is_some());
            is_narrow |= is_small;
        }
        // Scattered and narrow elements are moved one at a time under a mask, and that code grows with the lanes.
        let lanes = kernel.target.vector_bytes / if is_scattered { bytes.max(4) } else { bytes };
        let most = if is_scattered {
            1
        } else {
            (kernel.target.registers as usize / 2 / accumulators.max(1)).clamp(1, MAX_UNROLL)
        };
        // A masked store takes as long as several plain ones.
        let is_tiny = self.shape[1] <= TINY_ROW && self.cost(kernel, cone) <= RECOMPUTED_OPS;
        let masks_the_rest = !is_scattered && !is_narrow && !is_tiny;
        let unroll = 1 << (RUN_OPS / (self.cost(kernel, cone) + self.sinks.len())).clamp(1, most).ilog2();
        Width { lanes, unroll: (self.shape[1] / lanes).clamp(1, unroll), masks_the_rest }
    }
}
