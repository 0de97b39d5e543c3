//! The default schedules for a CPU, where a grid point is a task and a tile is a loop nest.

mod attention;
mod matmul;
mod weights;

use sateen_dialects::graph::{Access, Fusion};
use sateen_dialects::size::Size;

use super::variant::{Variant, clip, contiguous_axis, crossing_axis, row_axis};
use super::{STREAMING_BYTES, Schedule};
use crate::target::Target;

/// The elements in one elementwise task: enough to hide its set-up, and few enough to share among threads.
const TASK: i64 = 4096;
/// The side of a tile that is read by columns and written by rows.
const TRANSPOSED: i64 = 64;
/// The most terms that one `f32` accumulator takes.
const TERMS: i64 = 1024;
/// The fewest elements in one part of a split row.
const PART: i64 = 1 << 16;

pub fn variants(fusion: &Fusion, target: &Target, may_split: bool) -> Vec<Variant> {
    if let Some(attention) = &fusion.attention {
        return attention::variants(fusion, attention, target, may_split);
    }
    if let Some(variants) = matmul::variants(fusion, target, may_split).filter(|variants| !variants.is_empty()) {
        return variants;
    }
    let general =
        if fusion.reduced.is_empty() { vec![elementwise(fusion).into()] } else { reduction(fusion, target, may_split) };
    let axes: Vec<_> = (0..fusion.sizes.len()).collect();
    general
        .into_iter()
        .flat_map(|variant| [streaming(fusion, target, &variant, &axes), Some(variant)])
        .flatten()
        .collect()
}

/// `variant` for calls that touch more memory than the last cache keeps, where reading a result's lines before
/// overwriting them would only cost bandwidth. What counts is the accesses that vary along all of `axes`.
fn streaming(fusion: &Fusion, target: &Target, variant: &Variant, axes: &[usize]) -> Option<Variant> {
    let is_full = |access: &&Access| axes.iter().all(|&axis| fusion.varies(access.index, axis));
    let bytes: i64 = fusion.accesses.iter().filter(is_full).map(|access| access.value.scalar().bytes()).sum();
    let mut variant = variant.aligned(
        variant.schedule.axes[1]?,
        fusion,
        fusion.writes().filter(is_full),
        target.vector_bytes,
        false,
    )?;
    variant.schedule.streaming = true;
    let least = fusion.op.ancestors().find_map(|op| op.int(STREAMING_BYTES)).unwrap_or(target.streaming_bytes());
    Some(variant.up_to(&(least.max(0) / bytes).into(), axes.iter().map(|&axis| &fusion.sizes[axis]).product::<Size>()))
}

fn elementwise(fusion: &Fusion) -> Schedule {
    let axes = fusion.parallel();
    let Some(&columns) = axes.last() else { return Schedule::default() };
    let crossing = crossing_axis(fusion, &axes, columns);
    let rows = crossing.or_else(|| row_axis(fusion, &axes, columns));
    let width = clip(fusion, Some(columns), if crossing.is_some() { TRANSPOSED } else { TASK });
    Schedule {
        axes: [rows, Some(columns), None],
        tile: [clip(fusion, rows, TASK / width), width, 1],
        ..Schedule::default()
    }
}

fn reduction(fusion: &Fusion, target: &Target, may_split: bool) -> Vec<Variant> {
    let lanes = target.vector_bytes / 4;
    let is_short = |axis: usize| fusion.sizes[axis].as_int().is_some_and(|size| size < lanes);
    let along = contiguous_axis(fusion, &fusion.reduced).expect("there is a reduced axis");
    // Vectors run along the rows that are being reduced, unless memory runs across them or they are too short.
    let across = contiguous_axis(fusion, &fusion.parallel()).filter(|&across| {
        !is_short(across) && (is_short(along) || contiguous_axis(fusion, &[across, along]) == Some(across))
    });
    reduction_along(fusion, target, along, across, may_split)
}

/// The variants that tile the reduced axis `along`, with vectors along it or else along the parallel axis `across`.
fn reduction_along(
    fusion: &Fusion,
    target: &Target,
    along: usize,
    across: Option<usize>,
    may_split: bool,
) -> Vec<Variant> {
    let lanes = target.vector_bytes / 4;
    let (axes, limits) = match across {
        Some(_) if fusion.passes() > 1 => ([Some(along), across], [TERMS / 4, 8 * lanes]),
        Some(_) => ([Some(along), across], [TERMS / 16, 64 * lanes]),
        None => ([None, Some(along)], [1, TERMS * lanes]),
    };
    let tile = [clip(fusion, axes[0], limits[0]), clip(fusion, axes[1], limits[1]), 1];
    let looping = Schedule { axes: [axes[0], axes[1], None], tile, ..Schedule::default() };
    let resident = Variant::from(Schedule { resident: true, ..looping.clone() })
        .up_to(&fusion.sizes[along], looping.size_along(along));
    let is_worth_a_variant = fusion.passes() > 1 || fusion.sizes[along].as_int().is_some();
    let looping = Variant::from(looping);
    let steps = (PART / (tile[0] * tile[1])).max(1);
    let split = looping.split(fusion, steps, target.parallelism).filter(|_| may_split);
    // Tiles may be mostly empty, so their number alone does not say that there is much to do.
    let split = split.map(|split| split.up_to(&PART.into(), fusion.sizes.iter().product::<Size>()));
    [(fusion.reduced.len() == 1 && is_worth_a_variant).then_some(resident), split, Some(looping)]
        .into_iter()
        .flatten()
        .collect()
}
