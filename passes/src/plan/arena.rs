//! Places the temporaries in one arena, where those that are never live together share memory.
//!
//! Where all sizes are known, each gets the lowest offset that is free, largest first. Otherwise offsets cannot be
//! compared, so the arena is a row of regions, each with one tenant at a time.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use sateen_core::size::Size;
use sateen_dialects::graph::EmptyOp;
use sateen_dialects::ir::{Builder, Container, Type, Value};
use sateen_dialects::plan;
use sateen_dialects::size::{Reader, Writer};
use sateen_runtime::plan::ALIGNMENT;

/// The most free regions that are searched for one that is large enough.
const MAX_SEARCH: usize = 32;
/// The most temporaries that get offsets of their own, which takes quadratic time.
const MAX_PACKED: usize = 4096;
/// Their sizes add up without overflow.
const MAX_PACKED_BYTES: i64 = 1 << 48;

/// A stretch of the arena that temporaries use one after another.
struct Region {
    bytes: Size,
    /// What else it must hold: earlier values of `bytes`, which had grown too long to compare with others.
    also: Vec<Size>,
    tenants: Vec<EmptyOp>,
}

#[derive(Default)]
struct Arena {
    regions: Vec<Region>,
    /// The regions in use, each after the last launch that uses it so far.
    busy: BTreeSet<(usize, usize)>,
    free: BTreeSet<usize>,
    free_by_size: HashMap<Size, BTreeSet<usize>>,
}

impl Arena {
    /// Gives a temporary a region that is free for all its life, one of just its size if there is one.
    fn place(&mut self, op: EmptyOp, bytes: Size, [first, last]: [usize; 2]) {
        while let Some(&(_, number)) = self.busy.first().filter(|(until, _)| *until < first) {
            self.busy.pop_first();
            self.free.insert(number);
            self.free_by_size.entry(self.regions[number].bytes.clone()).or_default().insert(number);
        }
        let exact = self.free_by_size.get(&bytes).and_then(BTreeSet::first);
        let larger = || self.free.iter().take(MAX_SEARCH).find(|&&it| bytes.is_at_most(&self.regions[it].bytes));
        let number = exact.or_else(larger).or(self.free.first()).copied().unwrap_or_else(|| {
            self.regions.push(Region { bytes: bytes.clone(), also: vec![], tenants: vec![] });
            self.regions.len() - 1
        });
        let region = &mut self.regions[number];
        self.free.remove(&number);
        self.free_by_size.get_mut(&region.bytes).map(|alike| alike.remove(&number));
        self.busy.insert((last, number));
        region.tenants.push(op);
        match region.bytes.greater(&bytes) {
            both if both.is_long() && both != region.bytes => {
                region.also.push(std::mem::replace(&mut region.bytes, bytes))
            }
            both => region.bytes = both,
        }
    }
}

/// An offset for each of these lives and sizes.
fn pack(temporaries: &[([usize; 2], i64)]) -> Vec<i64> {
    let mut by_size: Vec<_> = (0..temporaries.len()).collect();
    by_size.sort_by_key(|&number| Reverse(temporaries[number].1));
    let mut offsets = vec![0; temporaries.len()];
    // Those that have one, lowest first.
    let mut placed: Vec<usize> = vec![];
    for number in by_size {
        let ([first, last], bytes) = temporaries[number];
        let mut offset = 0;
        for &other in &placed {
            let ([from, until], taken) = temporaries[other];
            if offset + bytes <= offsets[other] {
                break;
            } else if from <= last && first <= until {
                offset = offset.max(offsets[other] + taken);
            }
        }
        offsets[number] = offset;
        placed.insert(placed.partition_point(|&other| offsets[other] <= offset), number);
    }
    offsets
}

/// The memref that holds a tensor of type `ty`.
pub fn memref_of(ty: Type) -> Type {
    ty.shaped(Container::MemRef, &ty.dims(), None)
}

/// Replaces each `graph.empty`, which is given with the first and the last launch that use it.
pub fn fill(b: Builder, mut temporaries: Vec<([usize; 2], EmptyOp)>) {
    if temporaries.is_empty() {
        return;
    }
    temporaries.sort_by_key(|(life, _)| life[0]);
    let bytes = fill_packed(b, &temporaries).unwrap_or_else(|| fill_regions(b, &temporaries));
    b.create(plan::Arena { bytes });
}

fn settle(b: Builder, op: EmptyOp, offset: Value) {
    op.replace_with(&[b.emit(plan::Temporary { offset, ty: memref_of(op.result().ty()) })]);
}

/// The arena's size, unless the temporaries need regions.
fn fill_packed(b: Builder, temporaries: &[([usize; 2], EmptyOp)]) -> Option<Value> {
    let measure = |&(life, op): &([usize; 2], EmptyOp)| {
        let ty = op.result().ty();
        let bytes = ty.dims().into_iter().try_fold(ty.scalar().bytes(), |bytes, dim| bytes.checked_mul(dim?))?;
        (bytes <= MAX_PACKED_BYTES).then(|| (life, (bytes as u64).next_multiple_of(ALIGNMENT) as i64))
    };
    let measured: Vec<_> = temporaries.iter().map(measure).collect::<Option<_>>()?;
    let offsets = (measured.len() <= MAX_PACKED).then(|| pack(&measured))?;
    for (&(_, op), &offset) in temporaries.iter().zip(&offsets) {
        settle(b, op, b.index(offset));
    }
    measured.iter().zip(offsets).map(|((_, bytes), offset)| offset + bytes).max().map(|end| b.index(end))
}

fn fill_regions(b: Builder, temporaries: &[([usize; 2], EmptyOp)]) -> Value {
    let mut reader = Reader::default();
    let mut arena = Arena::default();
    for &(life, op) in temporaries {
        let ty = op.result().ty();
        let dynamic: Size = op.sizes().into_iter().map(|size| reader.read(size)).product();
        arena.place(op, dynamic * ty.dims().into_iter().flatten().product::<i64>() * ty.scalar().bytes(), life);
    }
    let mut writer = Writer::for_symbols(&reader);
    let mut end = b.index(0);
    let alignment = Size::from(ALIGNMENT as i64);
    for region in &arena.regions {
        region.tenants.iter().for_each(|&op| settle(b, op, end));
        let mut aligned = |bytes: &Size| writer.write(b, &(bytes.div_ceil(&alignment) * &alignment));
        let own = aligned(&region.bytes);
        end = b.add(end, region.also.iter().fold(own, |most, bytes| b.max(most, aligned(bytes))));
    }
    end
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_temporaries_share_the_memory_of_a_large_one() {
        assert_eq!(pack(&[([0, 1], 8), ([1, 4], 2), ([2, 3], 3), ([2, 4], 4), ([4, 5], 4)]), [0, 8, 4, 0, 4]);
    }

    #[test]
    fn temporaries_that_are_live_together_never_overlap() {
        let temporary = |n: usize| ([n * 7 % 50, n * 7 % 50 + n % 9], (n * n % 23) as i64);
        let temporaries: Vec<_> = (0..200).map(temporary).collect();
        let placed: Vec<_> = temporaries.iter().zip(pack(&temporaries)).collect();
        for (position, &(&([first, last], bytes), offset)) in placed.iter().enumerate() {
            for &(&([from, until], taken), other) in &placed[..position] {
                assert!(last < from || until < first || (offset + bytes).min(other + taken) <= offset.max(other));
            }
        }
    }
}
