//! Asks for memory before it is needed.
//!
//! A kernel that passes over its row several times reads memory only in the first pass, and the processor's own
//! prefetcher rests during the others. So the later passes share out the fetching of the next row.

use sateen_dialects::ir::{Attr, Builder, Op, Scalar, Value};
use sateen_dialects::tile::{self, Window};

use super::Kernel;
use super::scratch::CACHE_LINE;

/// How far ahead of a row's only pass its memory is asked for. A shorter row is not worth it.
const LEAD_BYTES: i64 = 1024;

/// Memory to ask for, column by column, while a nest runs.
#[derive(Clone, Copy)]
pub struct Prefetch {
    base: Value,
    origin: Value,
}

impl Prefetch {
    /// Asks for the lines that lie under `count` columns from `column`.
    pub fn emit(&self, b: Builder, column: Value, count: i64) {
        let flag = |set: bool| Attr::int(b.ty(Scalar::I1), set.into());
        let attrs =
            [("isWrite", flag(false)), ("isDataCache", flag(true)), ("localityHint", Attr::int(b.ty(Scalar::I32), 3))];
        for past in (0..count).step_by((CACHE_LINE / self.base.scalar().bytes()) as usize) {
            b.op("memref.prefetch", &[self.base, b.add(b.add(self.origin, column), b.index(past))], &[], &attrs);
        }
    }
}

impl Kernel {
    /// What the nest that ends at `last`, and does `loads`, should ask for.
    pub(super) fn prefetches(
        &mut self,
        b: Builder,
        last: Op,
        shape: [i64; 2],
        loads: impl Iterator<Item = Op>,
    ) -> Vec<Prefetch> {
        let passes_again = |op: Op| match op.name() {
            "tile.store" => tile::shape(tile::stored(op)) == shape,
            "tile.reduce" => tile::shape(op.operand(0)) == shape,
            _ => false,
        };
        let is_last = !std::iter::successors(last.next(), |op| op.next()).any(passes_again);
        let share = if is_last { self.next_row.len() } else { self.next_row.len().div_ceil(2) };
        let mut now: Vec<_> = self.next_row.drain(..share).collect();
        for load in loads.filter(|load| !self.emitted.contains(load) && shape[0] == 1) {
            let Window { base, origin, strides, extent, .. } = Window::of(load);
            let lead = LEAD_BYTES / base.scalar().bytes();
            // What starts at the same place for every grid point stays in the cache.
            if strides[1].as_int() != Some(1) || origin.as_int().is_some() || shape[1] < lead {
                continue;
            }
            match is_last {
                true => now.push(Prefetch { base, origin: b.add(origin, b.index(lead)) }),
                false => self.next_row.push(Prefetch { base, origin: b.add(origin, extent[1]) }),
            }
        }
        now
    }
}
