//! A block's shared memory: who touched each byte since the last barrier, and bank conflicts.
//!
//! A thread's *tag* holds its lane and wave numbers, each beside its complement. So no tag is a subset
//! of another, a set of threads is the OR of their tags, and `set & !tag == 0` says that nobody else
//! is in the set. NVIDIA's lanes run independently between warp barriers. AMD's run in lockstep, so
//! their tags leave the lane out.

use crate::arch::{Arch, Vendor};
use crate::fault::{FaultKind, Outcome, trap};
use crate::lanes::each;

const LANE_BITS: u32 = 0x3ff;
const WAVE_SHIFT: u32 = 10;
const THREAD_BITS: u32 = 0xf_ffff;
/// In a byte's writers: it was last changed by an atomic.
const ATOMIC: u32 = 1 << 30;
/// In a byte's writers: the block has not written it.
const UNWRITTEN: u32 = 1 << 31;

fn with_complement(number: usize) -> u32 {
    (number | (number ^ 31) << 5) as u32
}

pub(crate) struct Shared {
    pub bytes: Vec<u8>,
    writers: Vec<u32>,
    readers: Vec<u32>,
    arch: Arch,
    /// Whether anything was written, and read, since the last barrier.
    written: bool,
    read: bool,
}

impl Shared {
    pub fn new(arch: Arch, size: usize) -> Self {
        let (writers, readers) = (vec![UNWRITTEN; size], vec![0; size]);
        Self { bytes: vec![0; size], writers, readers, arch, written: false, read: false }
    }

    /// Starts a new block.
    pub fn reset(&mut self) {
        self.written = false;
        self.barrier();
        self.writers.fill(UNWRITTEN);
    }

    pub fn barrier(&mut self) {
        if std::mem::take(&mut self.written) {
            self.writers.iter_mut().for_each(|set| *set &= UNWRITTEN);
        }
        if std::mem::take(&mut self.read) {
            self.readers.fill(0);
        }
    }

    /// Orders what the lanes of one warp did before against what they do next.
    pub fn warp_barrier(&mut self, wave: usize) {
        let alone = with_complement(wave);
        for sets in [&mut self.writers, &mut self.readers] {
            for set in sets {
                *set &= if (*set & THREAD_BITS) >> WAVE_SHIFT == alone { !LANE_BITS } else { !0 };
            }
        }
    }

    #[inline(always)]
    fn tag(&self, wave: usize, lane: usize) -> u32 {
        with_complement(wave) << WAVE_SHIFT | if self.arch.vendor == Vendor::Nvidia { with_complement(lane) } else { 0 }
    }

    /// Records a read of bytes that are in bounds.
    #[inline(always)]
    pub fn read<const BYTES: usize>(&mut self, wave: usize, lane: usize, at: usize) -> Outcome {
        let tag = self.tag(wave, lane);
        let writers = self.writers[at..at + BYTES].iter().fold(0, |all, set| all | set);
        if writers & !tag & !ATOMIC != 0 {
            return conflict(lane, at, "read", writers & !tag, "wrote");
        }
        self.readers[at..at + BYTES].iter_mut().for_each(|set| *set |= tag);
        self.read = true;
        Ok(())
    }

    /// Writes bytes that are in bounds. Several threads may write the same value to one place.
    #[inline(always)]
    pub fn write(&mut self, wave: usize, lane: usize, at: usize, value: &[u8]) -> Outcome {
        let (tag, range) = (self.tag(wave, lane), at..at + value.len());
        let others = |sets: &[u32]| sets[range.clone()].iter().fold(0, |all, set| all | set) & THREAD_BITS & !tag;
        if others(&self.writers) | others(&self.readers) != 0 {
            for (at, &byte) in range.clone().zip(value) {
                let (writers, readers) = (self.writers[at] & THREAD_BITS & !tag, self.readers[at] & !tag);
                if writers != 0 && (self.bytes[at] != byte || self.writers[at] & ATOMIC != 0) {
                    return conflict(lane, at, "write", writers, "wrote");
                } else if writers == 0 && readers != 0 {
                    return conflict(lane, at, "write", readers, "read");
                }
            }
        }
        self.writers[range.clone()].fill(tag);
        self.bytes[range].copy_from_slice(value);
        self.written = true;
        Ok(())
    }

    /// Records an atomic update, which races with everything but other atomics.
    pub fn update(&mut self, wave: usize, lane: usize, at: usize, bytes: usize) -> Outcome {
        let tag = self.tag(wave, lane);
        for at in at..at + bytes {
            if self.writers[at] & ATOMIC == 0 && self.writers[at] & !tag != 0 {
                return conflict(lane, at, "atomic update", self.writers[at] & !tag, "wrote");
            } else if self.readers[at] & !tag != 0 {
                return conflict(lane, at, "atomic update", self.readers[at] & !tag, "read");
            }
            self.writers[at] |= tag | ATOMIC;
        }
        self.written = true;
        Ok(())
    }

    /// The extra passes that an aligned access takes. Lanes that want the same word share a pass.
    pub fn bank_conflicts(&self, addresses: &[u64], mask: u64, bytes: usize, write: bool) -> u64 {
        let width = bytes.next_power_of_two().max(4);
        let (banks, phases) = banking(&self.arch, width, write);
        let (shift, last_slot) = (width.ilog2(), (banks * 4 / width - 1) & 63);
        let mut conflicts = 0;
        for phase in phases {
            let units = || each(mask & phase).map(|lane| (addresses[lane] >> shift) as u32);
            let mut slots = [0; 64];
            units().for_each(|unit| slots[unit as usize & last_slot] = unit);
            if units().any(|unit| slots[unit as usize & last_slot] != unit) {
                let mut distinct: Vec<_> = units().collect();
                distinct.sort_unstable();
                distinct.dedup();
                slots.fill(0);
                distinct.iter().for_each(|&unit| slots[unit as usize & last_slot] += 1);
                conflicts += u64::from(slots.into_iter().fold(1, u32::max) - 1);
            }
        }
        conflicts
    }
}

/// The number of 4-byte banks, and the groups of lanes that are served together.
fn banking(arch: &Arch, width: usize, write: bool) -> (usize, &'static [u64]) {
    const HALVES: &[u64] = &[0xffff_ffff, 0xffff_ffff << 32];
    const QUARTERS: &[u64] = &[0xffff, 0xffff << 16, 0xffff << 32, 0xffff << 48];
    const EIGHTHS: &[u64] = &[0xff, 0xff << 8, 0xff << 16, 0xff << 24, 0xff << 32, 0xff << 40, 0xff << 48, 0xff << 56];
    // AMD's 16-byte reads pair up runs of four lanes from different rows of 16.
    const A: u64 = 0x00f0_000f;
    const B: u64 = 0x000f_00f0;
    const C: u64 = 0xf000_0f00;
    const D: u64 = 0x0f00_f000;
    match (arch.name, width, write) {
        ("gfx942", 16, false) => (32, &[A, B, C, D, A << 32, B << 32, C << 32, D << 32]),
        ("gfx950", 16, false) => (64, &[A | D, B | C, (A | D) << 32, (B | C) << 32]),
        ("gfx950", 8, false) => (64, HALVES),
        ("gfx950", 4, false) => (64, &[u64::MAX]),
        (_, 4, _) => (32, HALVES),
        (_, 8, _) => (32, QUARTERS),
        _ => (32, EIGHTHS),
    }
}

/// `others` holds the bits of a set that are not in the accessing thread's tag.
#[cold]
fn conflict(lane: usize, at: usize, access: &str, others: u32, did: &str) -> Outcome {
    if others & UNWRITTEN != 0 {
        return trap(FaultKind::Uninitialized, lane, format!("{access} at offset {at}, which the block never wrote"));
    }
    let who = if (others & THREAD_BITS) >> WAVE_SHIFT == 0 { "another lane of this wave" } else { "another wave" };
    trap(FaultKind::Race, lane, format!("{access} at offset {at}, which {who} {did} since the last barrier"))
}
