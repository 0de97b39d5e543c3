//! The default schedules for attention. `tile/attention.rs` describes the forms that they choose among.

use sateen_dialects::graph::{Access, Attention, Fusion};
use sateen_dialects::size::Size;

use super::Schedule;
use super::variant::{Variant, clip, contiguous_axis};
use crate::target::Target;

/// The most queries along an axis that are too few to share a dot.
pub const FEW_QUERIES: i64 = 3;
/// The length of a key or a value that is not known before the call.
pub const LIKELY_LENGTH: i64 = 64;
/// The most bytes of a key or a value in one tile. A longer one takes several.
const ROW_BYTES: i64 = 1024;
/// The queries and keys in a tile whose vectors run along the queries. Its scores stay in the first-level cache.
const BLOCK: [i64; 2] = [64, 96];
/// The same where vectors run along the keys, because there are too few queries to fill them or a mask lies that way.
const SHORT: [i64; 2] = [16, 64];
const MASKED: [i64; 2] = [128, 256];
/// The fewest keys in one part of a long cache that is split among grid points.
const PART: i64 = 1024;

/// The axes that can lie along an attention's tiles.
pub struct Sides {
    /// The axes of queries that share their keys, the innermost first.
    pub queries: Vec<usize>,
    pub width: Option<usize>,
}

impl Sides {
    pub fn of(fusion: &Fusion, attention: &Attention) -> Self {
        let (widths, others): (Vec<_>, Vec<_>) =
            fusion.parallel().into_iter().partition(|&axis| attention.has_width_along(fusion, axis));
        let queries = others.into_iter().rev().filter(|&axis| attention.has_queries_along(fusion, axis)).collect();
        Self { queries, width: contiguous_axis(fusion, &widths) }
    }
}

/// The default schedules on a CPU.
pub fn variants(fusion: &Fusion, attention: &Attention, target: &Target, may_split: bool) -> Vec<Variant> {
    let Sides { queries, width } = Sides::of(fusion, attention);
    let (keys, bytes) = (Some(attention.keys), attention.score().scalar().bytes());
    let fit = |axis: Option<usize>, limit: i64| clip(fusion, axis, limit);
    let whole = |axis: Option<usize>| {
        let is_known = axis.is_none_or(|axis| fusion.sizes[axis].as_int().is_some());
        fit(axis, if is_known { ROW_BYTES / bytes } else { LIKELY_LENGTH })
    };
    let schedule = |axes, tile| Schedule { axes, tile, inner: whole(Some(Attention::DEPTH)), ..Schedule::default() };
    let by_rows = |queries, [height, length]: [i64; 2]| {
        Variant::from(schedule([queries, width, keys], [fit(queries, height), whole(width), fit(keys, length)]))
    };
    let count = |axis: usize| &fusion.sizes[axis];

    // Queries along an outer axis, such as the heads of a group, fill the tile where the inner ones are few.
    let grouped = queries.get(1).map(|&outer| by_rows(Some(outer), SHORT).up_to(count(queries[0]), FEW_QUERIES));
    let short = by_rows(queries.first().copied(), SHORT);
    let short = queries.first().into_iter().fold(short, |variant, &axis| variant.up_to(count(axis), SHORT[0]));
    let general = queries.first().map(|&axis| {
        let is_read_per_score =
            |access: &Access| [axis, attention.keys].iter().all(|&axis| fusion.varies(access.index, axis));
        match fusion.accesses.iter().any(is_read_per_score) {
            true => by_rows(Some(axis), MASKED),
            false => {
                schedule([width, Some(axis), keys], [whole(width), fit(Some(axis), BLOCK[0]), fit(keys, BLOCK[1])])
                    .into()
            }
        }
    });
    let split = |variant: &Variant| may_split.then(|| split_keys(variant, fusion, attention, PART, target.parallelism));
    grouped
        .into_iter()
        .chain([short])
        .flat_map(|variant| [split(&variant), Some(variant)])
        .chain([general])
        .flatten()
        .collect()
}

/// `variant` with its keys in parts of at least `least`, for calls whose grid would have under half of `wanted` points.
pub fn split_keys(variant: &Variant, fusion: &Fusion, attention: &Attention, least: i64, wanted: i64) -> Variant {
    let grid = variant.schedule.tiles(fusion, &fusion.parallel()).greater(&1.into());
    let parts = fusion.sizes[attention.keys].div_floor(&least.into()).lesser(&Size::from(wanted).div_floor(&grid));
    Variant { parts: Some(parts.clone()), ..variant.clone() }.up_to(&2.into(), parts)
}
