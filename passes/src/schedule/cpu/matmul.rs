//! The schedules of a matmul on a CPU. Which applies depends on how often the larger factor is used:
//!
//! | The call has | The tile |
//! |---|---|
//! | weights on the right | one panel of them, packed once |
//! | one row or column, and a matrix that runs along the depth | no dot: several of the matrix's rows are summed at once |
//! | a few, and a matrix that runs across the depth | a few rows of it are read in place |
//! | some tens of rows | a small right factor, so that the next can be fetched meanwhile |
//! | more | a right factor that fills half of the second-level cache |

use sateen_dialects::graph::{Access, Fusion};
use sateen_dialects::ir::Value;

use super::weights::is_weight;
use super::{PART, TERMS, reduction_along, streaming};
use crate::schedule::Schedule;
use crate::schedule::variant::{Variant, clip, is_contiguous};
use crate::target::Target;
use crate::vectorize::{BLOCK_ROWS, FEW_ROWS, STREAMS, block_rows, panel_width};

/// The most rows in a tile. Each tile packs its right factor, which then costs a few percent.
const ROWS: i64 = 88 * BLOCK_ROWS;
/// Up to this many rows, waiting for the right factor's memory would take a large part of the time.
const SOME_ROWS: i64 = 16 * BLOCK_ROWS;
/// The columns that make it worth reading the left factor's rows once more, and the most that a shallow tile takes.
const COLUMNS: [i64; 2] = [128, 512];
/// The depth beyond which the multiplying hides the writing of the result.
const SHALLOW: i64 = 256;
/// The depth up to which writing the result takes longer than multiplying, and the columns that a tile then does best with.
const WRITE_BOUND: [i64; 2] = [32, 64];
/// A product of known sizes is cut into this many tiles, while each has at least so many terms.
const SHARES: [f64; 2] = [8.0, (1 << 18) as f64];

/// A matmul with its rows and columns chosen.
#[derive(Clone, Copy)]
struct Matmul<'a> {
    fusion: &'a Fusion,
    target: &'a Target,
    /// The rows, the columns and the depth. A vector has no rows or no columns.
    axes: [Option<usize>; 3],
    bytes: i64,
    /// The columns of a panel.
    width: i64,
    may_split: bool,
}

/// The variants of `fusion`, if it is a matmul. There are none if a plain reduction suits it best.
pub fn variants(fusion: &Fusion, target: &Target, may_split: bool) -> Option<Vec<Variant>> {
    let [x, y] = fusion.factors([None; 2])?;
    let only = |axis: &usize| fusion.varies(x, *axis) != fusion.varies(y, *axis);
    let [rows, columns] = match fusion.contraction() {
        Some((_, axes)) => axes.map(Some),
        None => [None, Some(fusion.parallel().into_iter().rfind(only)?)],
    };
    let (axes, bytes) = ([rows, columns, fusion.reduced.last().copied()], x.scalar().bytes());
    let matmul = Matmul { fusion, target, axes, bytes, width: panel_width(target, bytes), may_split };
    Some(matmul.packed().unwrap_or_else(|| match rows {
        None => matmul.few_rows(),
        Some(_) => {
            let few_columns = matmul.swapped().few_rows();
            [matmul.few_rows(), few_columns, vec![matmul.some_rows()], matmul.with_streaming(matmul.general())].concat()
        }
    }))
}

impl<'a> Matmul<'a> {
    /// The same product, transposed.
    fn swapped(self) -> Self {
        Self { axes: [self.axes[1], self.axes[0], self.axes[2]], ..self }
    }

    /// The reads of the left (side 0) or right factor's matrix.
    fn matrices(&self, side: usize) -> impl Iterator<Item = &'a Access> {
        let (fusion, [own, other, depth]) = (self.fusion, [side, 1 - side, 2].map(|side| self.axes[side]));
        fusion.accesses.iter().filter(move |access| {
            let varies = |axis: usize| fusion.varies(access.index, axis);
            own.into_iter().chain(depth).all(varies) && !other.is_some_and(varies)
        })
    }

    /// Whether all of them are contiguous along one of the three axes.
    fn runs_along(&self, side: usize, along: usize) -> bool {
        self.axes[along].is_some_and(|axis| self.matrices(side).all(|access| is_contiguous(self.fusion, access, axis)))
    }

    /// Whether a factor is just a read, with nothing to compute.
    fn is_read(&self, side: usize) -> bool {
        let read = |factors: [Value; 2]| factors[side].defined_by("graph.read");
        self.fusion.factors([self.axes[0], self.axes[1]]).and_then(read).is_some_and(|read| read.operands().len() == 2)
    }

    fn packs_left(&self) -> bool {
        !(self.is_read(0) && self.runs_along(0, 2))
    }

    fn size(&self, side: usize) -> Option<i64> {
        self.axes[side].map_or(Some(1), |axis| self.fusion.sizes[axis].as_int())
    }

    /// The side of a tile, up to `limit`. A known size is cut as evenly as multiples of `unit` allow.
    fn side(&self, side: usize, limit: i64, unit: i64) -> i64 {
        match self.size(side) {
            Some(size) if size > limit => in_parts(size, (size + limit - 1) / limit, unit),
            _ => clip(self.fusion, self.axes[side], limit),
        }
    }

    fn schedule(&self, tile: [i64; 3]) -> Schedule {
        Schedule { axes: self.axes, tile, ..Schedule::default() }
    }

    /// `variant` for calls with at most `limit` rows.
    fn up_to(&self, variant: impl Into<Variant>, limit: i64) -> Variant {
        self.axes[0].iter().fold(variant.into(), |variant, &rows| variant.up_to(&self.fusion.sizes[rows], limit))
    }

    /// `schedule`, after the same for a result that outgrows the cache, unless the product is too deep for that to show.
    fn with_streaming(&self, schedule: Schedule) -> Vec<Variant> {
        let (variant, is_shallow) = (Variant::from(schedule), self.size(2).is_none_or(|depth| depth <= SHALLOW));
        let streaming = streaming(self.fusion, self.target, &variant, &self.fusion.parallel());
        streaming.filter(|_| is_shallow).into_iter().chain([variant]).collect()
    }

    /// The variants for a right factor of weights, if it is one.
    fn packed(&self) -> Option<Vec<Variant>> {
        let is_whole =
            |access: &&Access| self.fusion.reduced.iter().all(|&axis| self.fusion.varies(access.index, axis));
        let weights = self.matrices(1).filter(is_whole).filter(|access| is_weight(self.fusion, access));
        let packed: Vec<_> = weights.map(|access| access.value).collect();
        if packed.is_empty() || self.fusion.op.attr("once").is_some() {
            return None;
        }
        // A left factor that must be packed is packed again for each panel.
        let width = if self.packs_left() { self.width.max(COLUMNS[0] / 2) } else { self.width };
        let (columns, room) = (clip(self.fusion, self.axes[1], width), self.target.cache_bytes[1] / self.bytes);
        let depth = self.side(2, (room / 8 / width).min(TERMS), self.target.vector_bytes / self.bytes);
        let few = self.schedule([clip(self.fusion, self.axes[0], FEW_ROWS), columns, depth]);
        let many = self.share(self.schedule([self.side(0, ROWS / 2, BLOCK_ROWS), columns, depth]), i64::MAX);
        let variants = [self.up_to(few, FEW_ROWS)].into_iter().chain(self.with_streaming(many));
        Some(variants.map(|variant| Variant { packed: packed.clone(), ..variant }).collect())
    }

    /// The variants for calls in which the right factor is used so little that it is not worth packing.
    fn few_rows(&self) -> Vec<Variant> {
        let (rows, columns, depth) = (self.axes[0], self.axes[1], self.axes[2].expect("a matmul has a depth"));
        let is_wide = |least: i64| self.size(1).is_none_or(|size| size >= least);
        if self.runs_along(1, 2) {
            let sums = reduction_along(self.fusion, self.target, depth, None, false).into_iter().map(|mut variant| {
                variant.schedule.axes[0] = columns;
                variant.schedule.tile[0] = clip(self.fusion, columns, STREAMS * STREAMS);
                self.up_to(variant, 1)
            });
            // With few columns as well, only a split of the depth gives the threads work.
            sums.filter(|_| rows.is_some() || is_wide(2 * STREAMS * STREAMS)).collect()
        } else if self.runs_along(1, 1) && (rows.is_some_and(|rows| Some(rows) < columns) || is_wide(self.width)) {
            let columns = self.side(1, if self.size(1).is_some() { 2 * COLUMNS[1] } else { COLUMNS[1] }, self.width);
            let depth = self.side(2, if columns <= self.width { TERMS } else { 2 * STREAMS }, 1);
            let schedule = self.share(self.schedule([clip(self.fusion, rows, FEW_ROWS), columns, depth]), COLUMNS[1]);
            // Where one tile takes all the columns, threads share the depth: narrower tiles would cut the streams short.
            let is_alone = self.may_split && self.size(1) == Some(schedule.tile[1]);
            let steps = (2 * PART / (columns * depth)).max(STREAMS).min(TERMS / depth).max(1);
            let whole = self.up_to(schedule, FEW_ROWS);
            let split = whole.split(self.fusion, steps, self.target.parallelism);
            split.filter(|_| is_alone).into_iter().chain([whole]).collect()
        } else {
            vec![]
        }
    }

    fn some_rows(&self) -> Variant {
        let (room, lanes) = (self.target.cache_bytes[1] / 8 / self.bytes, self.target.vector_bytes / self.bytes);
        // The tile is longest the way that the factor runs.
        let (limit, narrowest) = match self.runs_along(1, 2) {
            true => (self.width.max(room / COLUMNS[1]), self.width),
            false => ((room / (4 * STREAMS)).min(2 * COLUMNS[1]), COLUMNS[1] / 2),
        };
        let mut schedule =
            self.share(self.schedule([self.side(0, SOME_ROWS, 1), self.side(1, limit, self.width), 1]), narrowest);
        schedule.tile[2] = self.side(2, (room / schedule.tile[1]).min(TERMS), lanes);
        self.up_to(schedule, SOME_ROWS)
    }

    fn general(&self) -> Schedule {
        let room = self.target.cache_bytes[1] / 2 / self.bytes;
        // A left factor that must be packed is packed again for each tile of columns.
        let least = if self.packs_left() { 2 * COLUMNS[0] } else { COLUMNS[0] };
        let depth = self.side(2, (room / least).min(TERMS), self.target.vector_bytes / self.bytes);
        let most = if depth <= WRITE_BOUND[0] { WRITE_BOUND[1] } else { COLUMNS[1] };
        let columns = self.side(1, (room / depth).min(most) / self.width * self.width, self.width);
        self.share(
            self.schedule([self.side(0, ROWS, block_rows(self.target, self.bytes, columns)), columns, depth]),
            self.width,
        )
    }

    /// Cuts a small product's tiles until threads can share it evenly. Columns go first, down to `narrowest`, since
    /// that costs no more packing.
    fn share(&self, mut schedule: Schedule, narrowest: i64) -> Schedule {
        let terms: f64 = self.fusion.sizes.iter().map(|size| size.estimate(TERMS as f64)).product();
        while let Some(tiles) = schedule.tiles(self.fusion, &self.fusion.parallel()).as_int()
            && (tiles as f64) < SHARES[0].min(terms / SHARES[1] / 2.0)
        {
            let [rows, columns, _] = &mut schedule.tile;
            if *columns / 2 >= narrowest {
                *columns = in_parts(*columns, 2, self.width);
            } else if *rows > ROWS / 2 || (tiles % 2 == 1 && *rows > 2 * FEW_ROWS) {
                *rows = in_parts(*rows, 2, block_rows(self.target, self.bytes, *columns));
            } else {
                break;
            }
        }
        schedule
    }
}

/// The least multiple of `unit` of which `parts` cover `size`.
fn in_parts(size: i64, parts: i64, unit: i64) -> i64 {
    (size as u64).div_ceil(parts as u64).next_multiple_of(unit as u64) as i64
}
