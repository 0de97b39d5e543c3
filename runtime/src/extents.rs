//! The idle part of the host's large allocations, as ranges of addresses that are split and joined.
//!
//! Any request can use what one of another size gave back, so functions share their scratch memory, and a backward
//! pass puts gradients where the activations were.

use std::collections::{BTreeMap, BTreeSet};

/// One allocation of the driver's, or on the host any range of its large ones.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Block {
    pub address: u64,
    pub bytes: u64,
}

#[derive(Default)]
pub(crate) struct Extents {
    /// Each range's length. No two touch.
    by_address: BTreeMap<u64, u64>,
    /// The same, as pairs of a length and an address.
    by_length: BTreeSet<(u64, u64)>,
}

impl Extents {
    /// The start of the shortest range that is long enough.
    pub fn take(&mut self, bytes: u64) -> Option<Block> {
        let &(length, address) = self.by_length.range((bytes, 0)..).next()?;
        self.remove(address, length);
        if length > bytes {
            self.insert(address + bytes, length - bytes);
        }
        Some(Block { address, bytes })
    }

    /// All of the shortest range.
    pub fn take_shortest(&mut self) -> Option<Block> {
        let &(length, _) = self.by_length.first()?;
        self.take(length)
    }

    pub fn put(&mut self, Block { mut address, mut bytes }: Block) {
        if let Some(&length) = self.by_address.get(&(address + bytes)) {
            self.remove(address + bytes, length);
            bytes += length;
        }
        if let Some((&start, &length)) = self.by_address.range(..address).next_back()
            && start + length == address
        {
            self.remove(start, length);
            address = start;
            bytes += length;
        }
        self.insert(address, bytes);
    }

    fn insert(&mut self, address: u64, length: u64) {
        self.by_address.insert(address, length);
        self.by_length.insert((length, address));
    }

    fn remove(&mut self, address: u64, length: u64) {
        self.by_address.remove(&address);
        self.by_length.remove(&(length, address));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_split_and_join_again_in_any_order() {
        for order in [[0, 1, 2], [2, 1, 0], [0, 2, 1], [1, 0, 2]] {
            let mut extents = Extents::default();
            extents.put(Block { address: 100, bytes: 60 });
            extents.put(Block { address: 500, bytes: 70 });
            let blocks = [10, 20, 30].map(|bytes| extents.take(bytes).unwrap());
            assert_eq!(blocks.map(|block| block.address), [100, 110, 130]);
            assert!(extents.take(71).is_none());
            order.into_iter().for_each(|position| extents.put(blocks[position]));
            let left: Vec<_> =
                std::iter::from_fn(|| extents.take_shortest()).map(|it| (it.address, it.bytes)).collect();
            assert_eq!(left, [(100, 60), (500, 70)]);
        }
    }
}
