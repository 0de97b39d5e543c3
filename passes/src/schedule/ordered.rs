//! The schedule of a scan or a scatter, on any target. A grid point walks the reduced axes in order: a GPU's scan a tile
//! at a time, and anything else a point at a time, so that all that runs side by side lies along a parallel axis.

use sateen_core::target::{Gpu, Target};
use sateen_dialects::graph::Fusion;

use super::variant::{clip, contiguous_axis, is_contiguous, power_of_two};
use crate::kernel::Schedule;
use crate::kernel::query::longest_ordered_step;

/// The bytes of a row that one task of a CPU takes.
const TASK_BYTES: i64 = 1024;
/// The elements in the tile of a GPU's scan, and those that each thread holds.
const SCAN_TILE: i64 = 1024;
const SCAN_SHARE: i64 = 8;

pub fn schedule(fusion: &Fusion, target: &Target) -> Schedule {
    // A tile's writes need a stride, and a CPU gains nothing from a vector whose elements lie apart.
    let suits = |&axis: &usize| {
        fusion.writes().all(|write| {
            if target.has_subgroups() {
                fusion.stride(write, axis).is_some()
            } else {
                is_contiguous(fusion, write, axis)
            }
        })
    };
    let columns = contiguous_axis(fusion, &fusion.parallel().into_iter().filter(suits).collect::<Vec<_>>());
    if let Some(gpu) = target.gpu().filter(|_| longest_ordered_step(fusion) > 1) {
        return scan(fusion, gpu, columns);
    }
    let width = if let Some(gpu) = target.gpu() {
        power_of_two(clip(fusion, columns, gpu.lanes))
    } else {
        let widest = fusion.writes().map(|write| write.value.scalar().bytes()).fold(1, i64::max);
        clip(fusion, columns, TASK_BYTES / widest)
    };
    Schedule { axes: [fusion.reduced.last().copied(), columns, None], tile: [1, width, 1], ..Schedule::default() }
}

/// A tile whose rows lie as the result's do, whether that is along the scan or along the parallel axis `beside` it.
fn scan(fusion: &Fusion, gpu: &Gpu, beside: Option<usize>) -> Schedule {
    let along = fusion.reduced.last().copied();
    let side = |axis, limit| power_of_two(clip(fusion, axis, limit));
    let steps = |limit: i64| side(along, limit.min(longest_ordered_step(fusion)));
    let (axes, tile) = if fusion.writes().all(|write| along.is_some_and(|axis| is_contiguous(fusion, write, axis))) {
        // Only rows that are known to be short share a tile.
        ([beside, along, None], [side(beside, SCAN_TILE / side(along, SCAN_TILE)), steps(SCAN_TILE), 1])
    } else {
        let width = side(beside, gpu.lanes);
        ([along, beside, None], [steps(SCAN_TILE / width), width, 1])
    };
    Schedule { axes, tile, subgroups: (tile[0] * tile[1] / SCAN_SHARE / gpu.lanes).max(1), ..Schedule::default() }
}
