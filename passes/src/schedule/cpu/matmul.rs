//! The schedules of a matmul on a CPU.
//!
//! The rows and columns of a tile do not affect the result, since each element is summed in the same order anyway.

use sateen_dialects::graph::{Access, Fusion};
use sateen_dialects::ir::Value;

use super::{TERMS, reduction_along};
use crate::schedule::Schedule;
use crate::schedule::variant::{Variant, clip, is_contiguous};
use crate::target::Target;
use crate::vectorize::{BLOCK_ROWS, FEW_ROWS, panel_width};

/// The most rows in a tile. Each tile packs its right factor, which then costs a few percent.
const ROWS: i64 = 88 * BLOCK_ROWS;
/// The columns that make it worth reading the left factor's rows once more, and the most that a shallow tile takes.
const COLUMNS: [i64; 2] = [128, 512];
/// The depth and the columns of a tile with few rows. Each row of its right factor is a stream from memory.
const STREAMS: [i64; 2] = [32, 256];
/// A product of known sizes is cut into this many tiles, while each has at least so many terms.
const SHARES: [f64; 2] = [8.0, (1 << 18) as f64];

/// A matmul with its rows and columns chosen.
struct Matmul<'a> {
    fusion: &'a Fusion,
    target: &'a Target,
    /// The rows, the columns and the depth.
    axes: [usize; 3],
    bytes: i64,
}

pub fn variants(fusion: &Fusion, target: &Target, factors: [Value; 2], [rows, columns]: [usize; 2]) -> Vec<Variant> {
    let depth = *fusion.reduced.last().expect("a matmul has a depth");
    let matmul = Matmul { fusion, target, axes: [rows, columns, depth], bytes: factors[0].scalar().bytes() };
    let vectors = [[rows, columns], [columns, rows]].into_iter().flat_map(|axes| times_vector(fusion, target, axes));
    vectors.chain(matmul.few_rows()).chain([matmul.general().into()]).collect()
}

/// The variants for calls in which the axis `thin` has size 1. Nothing is read twice, so nothing is packed.
fn times_vector(fusion: &Fusion, target: &Target, [thin, wide]: [usize; 2]) -> Vec<Variant> {
    let depth = *fusion.reduced.last().expect("a matmul has a depth");
    let mut matrix = fusion.accesses.iter().filter(|access| fusion.varies(access.index, wide));
    let across = (!matrix.any(|access| is_contiguous(fusion, access, depth))).then_some(wide);
    let variants = reduction_along(fusion, target, depth, across, false);
    variants.into_iter().map(|variant| variant.up_to(&fusion.sizes[thin], 1)).collect()
}

impl Matmul<'_> {
    /// Whether every read of the left (side 0) or right factor's matrix is contiguous along one of the three axes.
    fn runs_along(&self, side: usize, along: usize) -> bool {
        let is_matrix =
            |access: &&Access| [side, 2].iter().all(|&side| self.fusion.varies(access.index, self.axes[side]));
        self.fusion.accesses.iter().filter(is_matrix).all(|access| is_contiguous(self.fusion, access, self.axes[along]))
    }

    /// The side of a tile, up to `limit`. A known size is cut as evenly as multiples of `unit` allow.
    fn side(&self, side: usize, limit: i64, unit: i64) -> i64 {
        match self.fusion.sizes[self.axes[side]].as_int() {
            Some(size) if size > limit => {
                let size = size as u64;
                size.div_ceil(size.div_ceil(limit as u64)).next_multiple_of(unit as u64) as i64
            }
            _ => clip(self.fusion, Some(self.axes[side]), limit),
        }
    }

    fn schedule(&self, tile: [i64; 3]) -> Schedule {
        Schedule { axes: self.axes.map(Some), tile, ..Schedule::default() }
    }

    /// For a right factor that is used so little that it is read in place, many rows of it at once.
    fn few_rows(&self) -> Option<Variant> {
        let width = panel_width(self.target, self.bytes);
        let columns = self.side(1, STREAMS[1], width);
        let depth = self.side(2, if columns <= width { TERMS } else { STREAMS[0] }, 1);
        let variant = Variant::from(self.schedule([self.side(0, FEW_ROWS, 1).min(FEW_ROWS), columns, depth]));
        self.runs_along(1, 1).then(|| variant.up_to(&self.fusion.sizes[self.axes[0]], FEW_ROWS))
    }

    /// The right factor's tile fills half of the second-level cache, and the left one's rows pass through the first.
    fn general(&self) -> Schedule {
        let (room, width) = (self.target.cache_bytes[1] / 2 / self.bytes, panel_width(self.target, self.bytes));
        // A left factor that must be packed is packed again for each tile of columns.
        let least = if self.runs_along(0, 2) { COLUMNS[0] } else { 2 * COLUMNS[0] };
        let depth = self.side(2, (room / least).min(TERMS), self.target.vector_bytes / self.bytes);
        let columns = self.side(1, (room / depth).min(COLUMNS[1]) / width * width, width);
        self.share(self.schedule([self.side(0, ROWS, BLOCK_ROWS), columns, depth]))
    }

    /// Cuts a small product's tiles until threads can share it evenly: columns first, which costs no more packing.
    fn share(&self, mut schedule: Schedule) -> Schedule {
        let (fusion, width) = (self.fusion, panel_width(self.target, self.bytes));
        let terms: f64 = fusion.sizes.iter().map(|size| size.estimate(TERMS as f64)).product();
        while let Some(tiles) = schedule.tiles(fusion, &fusion.parallel()).as_int()
            && (tiles as f64) < SHARES[0].min(terms / SHARES[1] / 2.0)
        {
            let [rows, columns, _] = &mut schedule.tile;
            let halved = |size: i64, unit: i64| (size as u64).div_ceil(2).next_multiple_of(unit as u64) as i64;
            if *columns >= 2 * width {
                *columns = halved(*columns, width);
            } else if *rows > ROWS / 2 || (tiles % 2 == 1 && *rows > 2 * FEW_ROWS) {
                *rows = halved(*rows, BLOCK_ROWS);
            } else {
                break;
            }
        }
        schedule
    }
}
