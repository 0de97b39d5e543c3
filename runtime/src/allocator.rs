//! The free lists of one stream.
//!
//! A block that comes back may still be in use by queued commands. Handing it out again on the same stream is safe,
//! since the new commands run after those; giving it back to the driver needs a wait first.

pub(crate) use crate::extents::Block;
use crate::extents::Extents;
use crate::plan::ALIGNMENT;

/// Size classes per doubling, as a power of two: a block is at most an eighth larger than what was asked for.
const STEP_BITS: u32 = 3;
/// Idle memory that is always tolerated.
const SLACK: u64 = 64 << 20;
/// No machine has this much, and sums of such sizes still fit in 64 bits.
const LARGEST: u64 = 1 << 56;

/// The size of the block that serves a request, unless it is absurd.
#[inline]
pub(crate) fn block_size(bytes: u64) -> Option<u64> {
    let bytes = bytes.max(1);
    (bytes <= LARGEST).then(|| bytes.next_multiple_of(((1 << bytes.ilog2()) >> STEP_BITS).max(ALIGNMENT)))
}

#[inline]
fn class(block_size: u64) -> usize {
    let doubling = block_size.ilog2();
    let step = (block_size >> (doubling - STEP_BITS)) & ((1 << STEP_BITS) - 1);
    (((doubling - ALIGNMENT.ilog2()) << STEP_BITS) as u64 + step) as usize
}

#[derive(Default)]
pub(crate) struct FreeLists {
    classes: Vec<Vec<Block>>,
    /// Those of the host that are at least a huge page, which have no classes.
    extents: Extents,
    pub cached: u64,
    pub used: u64,
    peak: u64,
}

impl FreeLists {
    /// The block of this size that came back last, and so is the warmest.
    #[inline]
    pub fn take(&mut self, block_size: u64) -> Option<Block> {
        let block = self.classes.get_mut(class(block_size))?.pop()?;
        self.cached -= block.bytes;
        self.count(block);
        Some(block)
    }

    /// Notes that a block is in use.
    pub fn count(&mut self, block: Block) {
        self.used += block.bytes;
        self.peak = self.peak.max(self.used);
    }

    #[inline]
    pub fn put(&mut self, block: Block) {
        let class = class(block.bytes);
        if self.classes.len() <= class {
            self.classes.resize_with(class + 1, Vec::new);
        }
        self.classes[class].push(block);
        self.used -= block.bytes;
        self.cached += block.bytes;
    }

    /// Like [`FreeLists::take`], from the extents.
    pub fn take_extent(&mut self, bytes: u64) -> Option<Block> {
        let block = self.extents.take(bytes)?;
        self.cached -= block.bytes;
        self.count(block);
        Some(block)
    }

    pub fn put_extent(&mut self, block: Block) {
        self.extents.put(block);
        self.used -= block.bytes;
        self.cached += block.bytes;
    }

    /// Keeps new memory that is not needed yet.
    pub fn add_extent(&mut self, block: Block) {
        self.extents.put(block);
        self.cached += block.bytes;
    }

    /// Removes an idle extent, if with `bytes` more the stream would hold well over the most that it has needed.
    pub fn surplus_extent(&mut self, bytes: u64) -> Option<Block> {
        let needed = self.peak.max(self.used + bytes);
        if self.used + self.cached + bytes <= needed + SLACK.max(needed >> STEP_BITS) {
            return None;
        }
        self.idle_extent()
    }

    /// Removes the shortest idle extent, which is the least likely to be of use.
    pub fn idle_extent(&mut self) -> Option<Block> {
        self.extents.take_shortest().inspect(|block| self.cached -= block.bytes)
    }

    /// Whether more is idle than the program can be expected to reuse, as happens when its sizes keep changing.
    pub fn is_bloated(&self) -> bool {
        self.cached > SLACK + 2 * self.peak
    }

    /// Removes every idle block that has a class.
    pub fn drain(&mut self) -> Vec<Block> {
        let blocks: Vec<_> = self.classes.iter_mut().flat_map(|class| class.drain(..)).collect();
        self.cached -= blocks.iter().map(|block| block.bytes).sum::<u64>();
        blocks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_class_holds_one_size_that_wastes_little() {
        let mut sizes = std::collections::HashMap::new();
        for bytes in (0..20_000).chain((15..56).flat_map(|shift| (1..40).map(move |n| (n << shift) / 20))) {
            let size = block_size(bytes).unwrap();
            assert!(size >= bytes && size <= bytes + bytes / 8 + ALIGNMENT && size.is_multiple_of(ALIGNMENT));
            assert_eq!(*sizes.entry(class(size)).or_insert(size), size);
        }
        assert_eq!(block_size(u64::MAX), None);
    }
}
