//! From tiles to lanes, for every GPU.
//!
//! [`LAYOUT`] decides which lane holds which element, [`PIPELINE`] how a dot's factors reach it, and [`DISTRIBUTE`]
//! rewrites the kernel as one lane sees it. None knows a vendor: all that differs is a field of the target.

mod assign;
mod build;
mod distribute;
mod factors;
mod facts;
mod layout;
mod linear;
mod matrix;
mod panels;
mod pipeline;
mod swizzle;

use sateen_dialects::ir::{Builder, Op, Result, Value};
use sateen_dialects::tile::is_tile;

pub use self::build::{elements, hardware_id, int32, pack, shared_memory, shuffle, unpack, vector_of};
pub use self::distribute::{Address, Condition};
pub use self::matrix::TF32;
pub(crate) use self::matrix::instructions_for;
pub use self::panels::PATTERN_BYTES;
pub(crate) use self::panels::Panels;
pub(crate) use self::pipeline::MAX_STAGES;
pub use crate::mapping::MAPS;
pub use crate::query::bytes;
use crate::query::{axis_of, is_elementwise, is_read, outermost};
use crate::schedule::Schedule;
use crate::target::Target;
use crate::{Stage, kernel};

/// On a distributed kernel's function: the bytes of shared memory that it uses.
pub const SHARED_BYTES: &str = "tile.shared_bytes";

/// On a kernel that was written for single threads: how many a block has, which need not be whole subgroups.
pub const THREADS: &str = "tile.threads";

/// On a kernel's function: how many threads its block has besides those that hold tiles. They come last.
pub const HELPERS: &str = "tile.helpers";

/// Runs `pass` on each kernel that is not distributed from the start.
fn for_each_tiled(module: Op, pass: fn(Op, &'static Target) -> Result) -> Result {
    kernel::for_each(module, "cse", |function, target| {
        function.attr(THREADS).map_or_else(|| pass(function, target), |_| Ok(()))
    })
}

/// Gives each tile a layout.
pub const LAYOUT: Stage = Stage {
    name: "layout",
    summary: "Gives each tile a layout over registers, lanes and subgroups, and converts where two layouts meet",
    run: |module| for_each_tiled(module, assign::run),
};

/// Sends each dot's factors through shared memory.
pub const PIPELINE: Stage = Stage {
    name: "pipeline",
    summary: "Sends each dot's factors through buffers in shared memory, and in a loop fetches them ahead",
    run: |module| for_each_tiled(module, pipeline::run),
};

/// Replaces each tile with the part of it that one lane holds.
pub const DISTRIBUTE: Stage = Stage {
    name: "distribute",
    summary: "Replaces each tile with the part that one lane holds, and moves data by shuffles and shared memory",
    run: |module| for_each_tiled(module, distribute::run),
};

/// The most threads in a block.
pub const MAX_THREADS: i64 = 1024;

/// The threads that run one grid point.
#[derive(Clone, Copy, Debug)]
pub struct Threads {
    /// Lanes in a subgroup.
    pub lanes: i64,
    /// Subgroups in the block.
    pub subgroups: i64,
}

impl Threads {
    /// The block that a kernel's schedule asks for.
    pub fn of(function: Op, target: &Target) -> Result<Self> {
        let threads = Self { lanes: target.lanes, subgroups: Schedule::of(function)?.subgroups };
        let most = MAX_THREADS / target.lanes;
        if !target.has_subgroups() {
            Err(function.error(format!("expected a GPU, but the target is {}", target.name)))
        } else if threads.subgroups.count_ones() != 1 || threads.subgroups > most {
            let found = threads.subgroups;
            Err(function.error(format!("a block's subgroups must be a power of two up to {most}, but got {found}")))
        } else {
            Ok(threads)
        }
    }

    /// How many there are.
    pub fn count(self) -> i64 {
        self.lanes * self.subgroups
    }
}

/// An `i32` that is the same all over a subgroup, in a form that lets the driver keep it in one register for all lanes.
fn from_first_lane(b: Builder, value: Value, threads: Threads) -> Value {
    shuffle(b, "idx", value, int32(b, 0), threads.lanes)
}

/// Whether `op` only computes, and moves nothing between lanes.
fn is_arithmetic(op: Op) -> bool {
    is_elementwise(op) || op.name().starts_with("vector.")
}

/// Removes the ops that only give values that nothing uses.
fn sweep(function: Op) {
    for op in function.descendants().into_iter().rev() {
        let reads = is_read(op) || op.is("tile.dot") || op.is("tile.transpose");
        if (reads || is_arithmetic(op)) && !op.results().is_empty() && op.is_unused() {
            op.erase();
        }
    }
}

/// Whether `value` is a constant whose bits are all 0.
fn is_zero(value: Value) -> bool {
    value.constant().is_some_and(|x| x.as_int() == Some(0) || x.as_float().is_some_and(|x| x.to_bits() == 0))
}

/// Every tile in `function`, in the order of definition.
fn tiles(function: Op) -> Vec<Value> {
    let defined = |op: Op| op.blocks().into_iter().flat_map(|block| block.arguments()).chain(op.results());
    function.descendants().into_iter().flat_map(defined).filter(|&value| is_tile(value)).collect()
}
