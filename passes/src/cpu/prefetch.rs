//! Asks for memory before it is needed.
//!
//! A kernel that passes over its row several times reads memory only in the first pass, and the processor's own
//! prefetcher rests during the others. So the later passes share out the fetching of the next row.

use sateen_core::target::CACHE_LINE;
use sateen_dialects::ir::{Builder, Op, Value, View};
use sateen_dialects::memref;
use sateen_dialects::tile::{self, LoadOp, Window};

use super::blocking::BLOCK_ROWS;
use super::kernel::Kernel;

/// How far ahead of a row's only pass its memory is asked for. A shorter row is not worth it.
const LEAD_BYTES: i64 = 1024;
/// How far ahead the rows of a taller tile are asked for: a dot packs this many at a time.
const LEAD_ROWS: i64 = BLOCK_ROWS;

/// The most places in one tensor that a nest asks for.
const MAX_STREAMS: usize = 4;

/// The cache that a line is brought to, numbered as `memref.prefetch` has it.
#[derive(Clone, Copy)]
pub enum Level {
    First = 3,
    Second = 2,
}

/// Asks for the lines that hold `count` elements of `base` from `start`, which need not exist.
pub fn prefetch(b: Builder, base: Value, start: Value, count: i64, level: Level) {
    for past in (0..count).step_by((CACHE_LINE / base.scalar().bytes()) as usize) {
        let indices = &[b.add(start, b.index(past))];
        b.create(memref::Prefetch {
            memref: base,
            indices,
            is_write: false,
            locality_hint: level as i64,
            is_data_cache: true,
        });
    }
}

/// Memory to ask for, position by position, while a nest runs.
#[derive(Clone, Copy)]
pub struct Prefetch(Window);

impl Prefetch {
    /// Asks for what lies under `count` columns from a position.
    pub fn emit(&self, b: Builder, row: Value, column: Value, count: i64) {
        let Window { base, origin, strides, .. } = self.0;
        prefetch(b, base, b.add(b.add(origin, b.mul(row, strides[0])), column), count, Level::First);
    }
}

impl Kernel {
    /// What a nest that does `loads` should ask for. `last` is its last store or reduction.
    pub fn prefetches(&mut self, b: Builder, last: Option<Op>, shape: [i64; 2], loads: Vec<LoadOp>) -> Vec<Prefetch> {
        let passes_again = |op: Op| match op.view() {
            View::TileStore(store) => tile::shape(store.value()) == shape,
            View::TileReduce(reduce) => tile::shape(reduce.input()) == shape,
            _ => false,
        };
        let is_last = !last.into_iter().flat_map(Op::following).any(passes_again);
        let share = if is_last { self.next_row.len() } else { self.next_row.len().div_ceil(2) };
        let mut now: Vec<_> = self.next_row.drain(..share).collect();
        // Of a sliding window's many loads, only the last meets memory that no earlier row has read.
        let leads = |load: &&LoadOp| {
            let is_sibling = |other: &LoadOp| other.base() == load.base();
            loads.iter().copied().filter(is_sibling).count() <= MAX_STREAMS
                || !load.following().filter_map(Op::cast).any(|later| is_sibling(&later))
        };
        for window in loads.iter().filter(leads).filter(|load| !self.emitted.contains(load)).map(|load| load.window()) {
            let ahead = |distance: Value| Window { origin: b.add(window.origin, distance), ..window };
            let bytes = window.base.scalar().bytes();
            let [rows, columns] = shape;
            match window.strides.map(Value::as_int) {
                // What starts at the same place for every grid point stays in the cache.
                [_, stride] if stride != Some(1) || window.origin.as_int().is_some() => {}
                [pitch, _] if rows > 1 => {
                    let is_gapped = pitch != Some(columns) && columns * bytes >= CACHE_LINE;
                    now.extend(is_gapped.then(|| ahead(b.mul(window.strides[0], b.index(LEAD_ROWS)))));
                }
                _ if columns * bytes < LEAD_BYTES => {}
                _ if is_last => now.push(ahead(b.index(LEAD_BYTES / bytes))),
                _ => self.next_row.push(ahead(window.extent[1])),
            }
        }
        now.into_iter().map(Prefetch).collect()
    }
}
