//! Placing a tile in shared memory so that neither its writers nor its readers conflict.
//!
//! An address has three fields: from the bottom, the place within a vector, the bank, and the *line*. Lanes that are
//! served in one pass conflict if their positions differ by something that changes the line alone. So it is enough to
//! choose, for each line bit, a position that no such lanes can make. Often that has to be the XOR of a row bit and a
//! column bit, which is the familiar swizzle.

use super::layout::Layout;
use super::linear::{Span, apply, units};
use crate::target::{Banking, Target};

/// A linear map from a tile's positions to bytes of shared memory.
pub struct Swizzle {
    /// The positions that span one vector, which both sides move at once.
    pub vector: Vec<i64>,
    /// The position for each bit of an address, lowest first.
    address: Span,
    element_bytes: i64,
}

const BANK_BYTES: i64 = 4;

impl Swizzle {
    pub fn between(writer: &Layout, reader: &Layout, element_bytes: i64, target: &Target) -> Self {
        let shared = writer.registers.iter().filter(|image| reader.registers.contains(image)).copied();
        let vector: Vec<_> = shared.take((target.vector_bytes / element_bytes).ilog2() as usize).collect();
        // Other registers stay out of the low bits where they can. As neighbours in memory, a back end would merge
        // their accesses into wider ones, which are served in other passes than those planned here.
        let mut order: Vec<_> = units(writer.size()).collect();
        order.sort_by_key(|unit| writer.registers.contains(unit) || reader.registers.contains(unit));
        // Lanes that want parts of one word are served together, so any positions may fill it.
        let (mut word, mut taken) = (vector.clone(), Span::of(vector.clone()));
        for image in order.iter().copied() {
            if element_bytes << word.len() < BANK_BYTES && taken.add(image) {
                word.push(image);
            }
        }
        let width = (element_bytes << word.len()).max(BANK_BYTES);
        let sides = [(writer, Banking::plain(width)), (reader, target.read_banking(width))];
        let rest: Vec<_> = order.into_iter().rev().filter(|&unit| !taken.contains(unit)).collect();
        let mut lines = Vec::new();
        for bit in (0..rest.len()).rev() {
            let [first, second] = sides.each_ref().map(|(layout, banking)| {
                let together = banking.together.iter().map(|&lanes| apply(&layout.lanes, lanes));
                let is_line = width << bit >= banking.banks * BANK_BYTES;
                Span::of(word.iter().chain(&lines).copied().chain(together.filter(|_| is_line)))
            });
            // Two proper subspaces never cover a space: if each holds the other's miss, the sum of the misses is new.
            let miss = |span: &Span| rest.iter().copied().find(|&unit| !span.contains(unit));
            let sum = miss(&first).zip(miss(&second)).map(|(x, y)| x ^ y);
            let free = rest.iter().copied().chain(sum).find(|&line| !first.contains(line) && !second.contains(line));
            let line = free.or(miss(&taken)).expect("an address has as many bits as a position");
            taken.add(line);
            lines.push(line);
        }
        Self { vector, address: Span::of(word.into_iter().chain(lines.into_iter().rev())), element_bytes }
    }

    /// The byte at which a position lies.
    pub fn address(&self, position: i64) -> i64 {
        self.address.solve(position).expect("the position is in the tile") * self.element_bytes
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::gpu::Threads;
    use crate::target::TARGETS;

    #[test]
    fn transposes_are_free_of_conflicts() {
        for target in TARGETS.iter().filter(|target| target.has_subgroups()) {
            let threads = Threads { lanes: target.lanes, subgroups: 4 };
            let shapes = [[64, 64], [16, 128], [128, 4], [2, 2]];
            for (shape, bytes, width) in shapes
                .into_iter()
                .flat_map(|shape| [(1, 16), (2, 1), (4, 1), (4, 4), (8, 2)].map(|(bytes, width)| (shape, bytes, width)))
            {
                let [writer, reader] = [0, 1].map(|axis| Layout::coalesced(shape, axis, width, threads));
                let swizzle = Swizzle::between(&writer, &reader, bytes, target);
                let places: HashSet<_> = (0..writer.size()).map(|position| swizzle.address(position)).collect();
                assert_eq!(places, (0..writer.size()).map(|element| element * bytes).collect());
                let unit = (bytes << swizzle.vector.len()).max(BANK_BYTES);
                for (layout, banking) in [(writer, Banking::plain(unit)), (reader, target.read_banking(unit))] {
                    let lanes = (0..1 << banking.together.len()).map(|lane| apply(banking.together, lane));
                    let words: HashSet<_> =
                        lanes.map(|lane| swizzle.address(apply(&layout.lanes, lane)) / BANK_BYTES).collect();
                    let banks: HashSet<_> = words.iter().map(|word| word % banking.banks).collect();
                    assert_eq!(banks.len(), words.len(), "{} {layout:?} of {bytes} bytes", target.name);
                }
            }
        }
    }
}
