//! What the schedules for attention share. `tile/attention.rs` describes the forms that they choose among.

use sateen_dialects::graph::{Attention, Fusion};

use super::variant::{Variant, clip, contiguous_axis};

/// The most queries along an axis that are too few to share a dot.
pub const FEW_QUERIES: i64 = 3;
/// The length of a key or a value that is not known before the call.
const LIKELY_LENGTH: i64 = 64;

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

/// The side of a tile along a key or a value, which is all of it if that is known to be at most `longest`.
pub fn row_length(fusion: &Fusion, axis: Option<usize>, longest: i64) -> i64 {
    let is_known = axis.is_none_or(|axis| fusion.sizes[axis].as_int().is_some());
    clip(fusion, axis, if is_known { longest } else { LIKELY_LENGTH })
}

/// The first of `sides` with which no tile along `axis` straddles two blocks of a block-sparse fusion.
pub fn within_block(fusion: &Fusion, axis: usize, sides: impl IntoIterator<Item = i64>) -> i64 {
    sides.into_iter().find(|&side| fusion.blocks.as_ref().is_none_or(|blocks| blocks.hold(axis, side))).unwrap_or(1)
}

/// `variant` with its keys in parts of at least `least`, for calls whose grid would have under half of `wanted` points.
pub fn split_keys(variant: &Variant, fusion: &Fusion, attention: &Attention, least: i64, wanted: i64) -> Variant {
    variant.in_parts(fusion, fusion.sizes[attention.keys].div_floor(&least.into()), wanted)
}
