//! The default schedules for a GPU, where a grid point is a block and tile sizes are powers of two.

use sateen_dialects::graph::Fusion;

use super::Schedule;
use super::variant::{Variant, clip, contiguous_axis, crossing_axis, row_axis};
use crate::target::Target;

/// Threads in a block.
const THREADS: i64 = 256;
/// The elements of a tile that one thread holds in a kernel that streams.
const PER_THREAD: i64 = 4;
/// The longest rows that stay in registers, one variant for each.
const RESIDENT_ROWS: [i64; 3] = [256, 1024, 4096];
/// The tiles that one accumulator takes before it is folded into another.
const STEPS: i64 = 512;

pub fn variants(fusion: &Fusion, target: &Target, may_split: bool) -> Vec<Variant> {
    let general = match fusion.contraction() {
        Some((_, axes)) => vec![matmul(fusion, target, axes).into()],
        None if fusion.reduced.is_empty() => vec![elementwise(fusion, target).into()],
        None => reduction(fusion, target, may_split),
    };
    let with_aligned =
        |variant: Variant| [variant.aligned(fusion, fusion.accesses.iter(), target.vector_bytes, true), Some(variant)];
    general.into_iter().flat_map(with_aligned).flatten().collect()
}

fn fit(fusion: &Fusion, axis: Option<usize>, limit: i64) -> i64 {
    (clip(fusion, axis, limit.max(1)) as u64).next_power_of_two() as i64
}

fn schedule(target: &Target, [rows, columns]: [Option<usize>; 2], [height, width]: [i64; 2]) -> Schedule {
    let subgroups = (height * width / PER_THREAD).clamp(target.lanes, THREADS) / target.lanes;
    Schedule { axes: [rows, columns, None], tile: [height, width, 1], subgroups, ..Schedule::default() }
}

fn elementwise(fusion: &Fusion, target: &Target) -> Schedule {
    let axes = fusion.parallel();
    let Some(&columns) = axes.last() else { return Schedule::default() };
    let crossing = crossing_axis(fusion, &axes, columns);
    let rows = crossing.or_else(|| row_axis(fusion, &axes, columns));
    let width = fit(fusion, Some(columns), if crossing.is_some() { 32 } else { THREADS * PER_THREAD });
    schedule(target, [rows, Some(columns)], [fit(fusion, rows, THREADS * PER_THREAD / width), width])
}

fn reduction(fusion: &Fusion, target: &Target, may_split: bool) -> Vec<Variant> {
    let (parallel, elements) = (fusion.parallel(), THREADS * PER_THREAD);
    let along = contiguous_axis(fusion, &fusion.reduced).expect("there is a reduced axis");
    let across =
        contiguous_axis(fusion, &parallel).filter(|&across| contiguous_axis(fusion, &[across, along]) == Some(across));
    let rows = row_axis(fusion, &parallel, along);
    let by_rows = |limit| {
        let width = fit(fusion, Some(along), limit);
        schedule(target, [rows, Some(along)], [fit(fusion, rows, elements / width), width])
    };
    let mut variants = vec![];
    let looping = match across {
        Some(_) => {
            let width = fit(fusion, across, 64);
            schedule(target, [Some(along), across], [fit(fusion, Some(along), elements / width), width])
        }
        None => {
            if fusion.reduced.len() == 1 && (fusion.passes() > 1 || !parallel.is_empty()) {
                let resident = |limit| Variant::from(Schedule { resident: true, ..by_rows(limit) });
                variants.extend(RESIDENT_ROWS.map(|limit| resident(limit).up_to(&fusion.sizes[along], limit)));
            }
            by_rows(elements)
        }
    };
    let looping = Variant::from(Schedule { steps: STEPS, ..looping });
    variants.extend(looping.split(fusion, target, 4).filter(|_| may_split));
    variants.push(looping);
    variants
}

fn matmul(fusion: &Fusion, target: &Target, [rows, columns]: [usize; 2]) -> Schedule {
    let axes = [Some(rows), Some(columns), fusion.reduced.last().copied()];
    let tile = [fit(fusion, axes[0], 64), fit(fusion, axes[1], 64), fit(fusion, axes[2], 16)];
    Schedule { axes, tile, ..schedule(target, [axes[0], axes[1]], [tile[0], tile[1]]) }
}
