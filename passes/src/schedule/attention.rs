//! The default schedules for attention. `tile/attention.rs` describes the forms that they choose among.

use sateen_dialects::graph::{Access, Attention, Fusion};
use sateen_dialects::size::Size;

use super::Schedule;
use super::variant::{Variant, clip, contiguous_axis};
use crate::target::Target;

/// The most queries that each read the keys for themselves, rather than share a dot.
pub const FEW_QUERIES: i64 = 3;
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

pub fn variants(fusion: &Fusion, attention: &Attention, target: &Target, may_split: bool) -> Vec<Variant> {
    let Sides { queries, width } = Sides::of(fusion, attention);
    let keys = Some(attention.keys);
    let bytes = attention.score().scalar().bytes();
    let fit = |axis: Option<usize>, limit: i64| match target.has_subgroups() {
        true => (clip(fusion, axis, limit) as u64).next_power_of_two() as i64,
        false => clip(fusion, axis, limit),
    };
    // A known width or depth is one tile if it can be. An unknown one is most likely 64.
    let whole = |axis: Option<usize>, most: i64| {
        fit(axis, if axis.is_some_and(|axis| fusion.sizes[axis].as_int().is_none()) { most.min(64) } else { most })
    };
    let most = if target.has_subgroups() { 256 } else { 1024 } / bytes;
    let (subgroups, inner) = (if target.has_subgroups() { 4 } else { 1 }, whole(Some(Attention::DEPTH), most));
    let base = Schedule { inner, subgroups, ..Schedule::default() };

    let single = Schedule { axes: [keys, width, None], tile: [fit(keys, 64), whole(width, most), 1], ..base.clone() };
    let blocked = |queries: usize| {
        let queries = Some(queries);
        let is_read_per_score =
            |access: &Access| [queries, keys].into_iter().flatten().all(|axis| fusion.varies(access.index, axis));
        let (axes, tile) = if target.has_subgroups() {
            ([queries, width, keys], [fit(queries, 64), whole(width, most), fit(keys, 128 / bytes)])
        } else if fusion.accesses.iter().any(is_read_per_score) {
            ([queries, width, keys], [fit(queries, 128), whole(width, most), fit(keys, 128)])
        } else {
            ([width, queries, keys], [whole(width, most), fit(queries, 64), fit(keys, 192)])
        };
        Schedule { axes, tile, ..base.clone() }
    };

    // Queries along an outer axis, such as the heads of a group, fill the tile where the inner ones are few.
    let counts = || queries.iter().map(|&axis| &fusion.sizes[axis]);
    let mut variants = vec![counts().fold(Variant::from(single), |variant, count| variant.up_to(count, FEW_QUERIES))];
    if let [inner, outer, ..] = queries[..] {
        variants.push(Variant::from(blocked(outer)).up_to(&fusion.sizes[inner], FEW_QUERIES));
    }
    let split = |variant: &Variant| {
        let grid = variant.schedule.tiles(fusion, &fusion.parallel()).greater(&1.into());
        let parts = fusion.sizes[attention.keys].div_floor(&PART.into());
        let parts = parts.lesser(&Size::from(target.parallelism).div_floor(&grid));
        Variant { parts: Some(parts.clone()), ..variant.clone() }.up_to(&2.into(), parts)
    };
    let decoding = variants.into_iter().flat_map(|variant| [may_split.then(|| split(&variant)), Some(variant)]);
    decoding.flatten().chain(queries.first().map(|&axis| blocked(axis).into())).collect()
}
