//! What a dot asks of memory while it multiplies.
//!
//! The requests are spread evenly, a few in each *chunk* of the depth. Made all at once they would fill the
//! processor's queue of misses, and stall it as long as the loads themselves.

use sateen_dialects::ir::{Builder, Value};
use sateen_dialects::tile::{self, Window};

use super::Dot;
use super::block::Block;
use super::factor::{Left, Source, outside_loops};
use crate::vectorize::Kernel;
use crate::vectorize::prefetch::{Level, prefetch};
use crate::vectorize::scratch::CACHE_LINE;

/// How far the requests for a right factor that is read in place stay ahead of its loads, at the least.
const LEAD_BYTES: i64 = 4096;
/// With fewer chunks than this, a block's next rows are left to the processor's own prefetcher.
const FEW_CHUNKS: i64 = 8;

pub struct Ahead {
    /// The depth of a chunk: one line of each of the left factor's rows.
    chunk: i64,
    /// The left factor's memory, and the distance to the rows of the next block.
    next_rows: Option<[Value; 2]>,
    following: Option<Following>,
    /// The memory of a right factor with gaps between its rows, and the distance to the next tile down.
    next_depth: Option<[Value; 2]>,
}

/// The memory after a right factor that has no gaps. It is taken to be the next dot's, as packed weights are.
#[derive(Clone, Copy)]
struct Following {
    base: Value,
    start: Value,
    /// The elements that each block asks for, and that each of its chunks does.
    shares: [Value; 2],
}

impl Ahead {
    pub fn of(b: Builder, kernel: &Kernel, dot: &Dot, left: &Left, right: &Source) -> Self {
        let (lhs, rhs) = (dot.op.operand(0), dot.op.operand(1));
        let chunk = CACHE_LINE / dot.op.result().scalar().bytes();
        let changes = |factor: Value| outside_loops(dot.op, factor) == dot.op;
        let next_rows = match left {
            Left::Whole(Source::Memory(window)) if window.strides[1].as_int() == Some(1) => {
                let [rows, depth] = tile::shape(lhs);
                let is_worth_it = changes(lhs) && rows > dot.height && depth >= FEW_CHUNKS * chunk;
                is_worth_it.then(|| [window.base, b.mul(window.strides[0], b.index(dot.height))])
            }
            _ => None,
        };
        let loads = kernel.loads(rhs, [dot.depth, dot.columns]).into_iter().map(Window::of);
        let mut moving = loads.filter(|window| changes(rhs) && window.origin.as_int().is_none());
        let following = moving.find_map(|window| Following::of(b, kernel, dot, window, right, chunk));
        let next_depth = match right {
            Source::Memory(window) if following.is_none() && window.origin.as_int().is_none() => {
                Some([window.base, b.mul(window.strides[0], dot.depth)])
            }
            _ => None,
        };
        Self { chunk, next_rows, following, next_depth }
    }

    /// The depth of a chunk, if there is anything to ask for in one.
    pub fn chunk(&self) -> Option<i64> {
        (self.next_rows.is_some() || self.following.is_some()).then_some(self.chunk)
    }

    /// Where `block`'s share of the memory after the right factor starts.
    pub fn cursor(&self, b: Builder, dot: &Dot, block: Block) -> Option<Value> {
        let Following { start, shares, .. } = self.following?;
        let [band, panel] = [(block.row, dot.height), (block.column, dot.width)].map(|(at, by)| b.div(at, b.index(by)));
        let number = b.add(b.mul(band, b.div_ceil(dot.columns, b.index(dot.width))), panel);
        Some(b.add(start, b.mul(number, shares[0])))
    }

    /// The requests of the chunk that starts at the depth `first`, in a block whose left rows start at `rows`.
    pub fn in_chunk(&self, b: Builder, rows: &[Value], cursor: Option<Value>, first: Value) {
        if let Some([base, distance]) = self.next_rows {
            let distance = b.add(distance, first);
            rows.iter().for_each(|&row| prefetch(b, base, b.add(row, distance), 1, Level::Second));
        }
        if let Some((Following { base, shares, .. }, cursor)) = self.following.zip(cursor) {
            let start = b.add(cursor, b.mul(b.div(first, b.index(self.chunk)), shares[1]));
            let range = [start, b.add(start, shares[1]), b.index(CACHE_LINE / base.scalar().bytes())];
            b.for_each(range, |b, at| prefetch(b, base, at, 1, Level::Second));
        }
    }

    /// The requests of one step, which reads `count` elements of the right factor from `start`.
    pub fn in_step(&self, b: Builder, start: Value, count: i64) {
        if let Some([base, distance]) = self.next_depth {
            prefetch(b, base, b.add(start, distance), count, Level::Second);
        }
    }
}

impl Following {
    fn of(b: Builder, kernel: &Kernel, dot: &Dot, window: Window, right: &Source, chunk: i64) -> Option<Self> {
        let (shape, bytes) = (tile::shape(dot.op.operand(1)), window.base.scalar().bytes());
        let strides = window.strides.map(Value::as_int);
        let outer = (0..2).find(|&side| strides[side] == Some(shape[1 - side]) && strides[1 - side] == Some(1))?;
        if !(LEAD_BYTES..=kernel.target.cache_bytes[1] / 4).contains(&(shape[0] * shape[1] * bytes)) {
            return None;
        }
        let span = b.mul(window.extent[outer], window.strides[outer]);
        let count = |size: Value, unit: i64| b.max(b.div_ceil(size, b.index(unit)), b.index(1));
        let share = b.div_ceil(span, b.mul(count(dot.rows, dot.height), count(dot.columns, dot.width)));
        // A factor that is read in place is not all needed until the end of its first block.
        let distance = match right {
            Source::Memory(_) => b.add(b.sub(span, share), b.index(LEAD_BYTES / bytes)),
            Source::Scratch(_) => span,
        };
        let shares = [share, b.div_ceil(share, count(dot.depth, chunk))];
        Some(Self { base: window.base, start: b.add(window.origin, distance), shares })
    }
}
