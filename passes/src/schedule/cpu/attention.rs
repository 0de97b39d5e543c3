//! The default schedules for attention on a CPU.

use sateen_core::target::Cpu;
use sateen_dialects::graph::{Access, Attention, Fusion};

use crate::kernel::Schedule;
use crate::schedule::attention::{FEW_QUERIES, Sides, row_length, split_keys, within_block};
use crate::schedule::variant::{Variant, clip};

/// The most bytes of a key or a value in one tile. A longer one takes several.
pub const ROW_BYTES: i64 = 1024;
/// The queries and keys in a tile whose vectors run along the queries. Its scores stay in the first-level cache.
const BLOCK: [i64; 2] = [64, 96];
/// The same where vectors run along the keys, because there are too few queries to fill them or a mask lies that way.
const SHORT: [i64; 2] = [16, 64];
const MASKED: [i64; 2] = [128, 256];
/// The fewest keys in one part of a long cache that is split among grid points.
const PART: i64 = 1024;

pub fn variants(fusion: &Fusion, attention: &Attention, target: &Cpu, may_split: bool) -> Vec<Variant> {
    let Sides { queries, width } = Sides::of(fusion, attention);
    let keys = Some(attention.keys);
    let bytes = attention.score().scalar().bytes();
    let may_split = may_split && attention.may_split(fusion);
    let fit = |axis: Option<usize>, limit: i64| {
        axis.map_or(1, |axis| within_block(fusion, axis, (1..=clip(fusion, Some(axis), limit)).rev()))
    };
    let whole = |axis| row_length(fusion, axis, ROW_BYTES / bytes);
    let schedule = |axes, tile| Schedule { axes, tile, inner: whole(Some(Attention::K)), ..Schedule::default() };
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
        if fusion.accesses.iter().any(is_read_per_score) {
            by_rows(Some(axis), MASKED)
        } else {
            schedule([width, Some(axis), keys], [whole(width), fit(Some(axis), BLOCK[0]), fit(keys, BLOCK[1])]).into()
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
