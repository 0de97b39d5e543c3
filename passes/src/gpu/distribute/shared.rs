//! Moving tiles between layouts through shared memory.
//!
//! An exchange is writes, a barrier, then reads. Until the next barrier some threads may still be reading, so the
//! next exchange either goes elsewhere or starts with a barrier of its own.

use std::ops::Range;

use sateen_dialects::ir::{Attr, Block, Builder, Container, Scalar, Type, Value};

use super::access::Address;
use super::{Condition, Lane, int32, pack_group, pick, unpack_groups, vector_of};
use crate::gpu::layout::Layout;
use crate::gpu::swizzle::Swizzle;

/// That of the widest access. Moving a whole buffer only renames its banks.
const ALIGNMENT: i64 = 16;
/// The most memory that is spent to save a barrier.
const SPARE_BYTES: i64 = 4096;

/// The use of a block's shared memory.
#[derive(Default)]
pub struct Shared {
    /// The most that is ever in use.
    pub bytes: i64,
    /// What threads may still be reading.
    busy: Range<i64>,
    exchanges: usize,
}

/// The state on entering a loop's body or a branch.
pub struct Outside(Range<i64>, usize);

pub fn barrier(b: Builder) {
    b.op("gpu.barrier", &[], &[], &[]);
}

/// All of the block's shared memory, as bytes.
pub fn shared_memory(b: Builder) -> Value {
    let workgroup = Attr::parse(b.at, "#gpu.address_space<workgroup>");
    b.value("gpu.dynamic_shared_memory", &[], b.ty(Scalar::I8).shaped(Container::MemRef, &[None], workgroup), &[])
}

impl Shared {
    /// The start of `bytes` that may be written now.
    fn reserve(&mut self, b: Builder, bytes: i64) -> i64 {
        let fits_before = bytes <= self.busy.start || self.busy.is_empty();
        let fits_after = self.busy.end + bytes <= SPARE_BYTES.max(self.bytes);
        let start = if fits_after && !fits_before { self.busy.end } else { 0 };
        if !fits_before && !fits_after {
            barrier(b);
        }
        self.busy = start..start + bytes;
        self.bytes = self.bytes.max(self.busy.end);
        self.exchanges += 1;
        start
    }

    pub fn enter(&self) -> Outside {
        Outside(self.busy.clone(), self.exchanges)
    }

    /// Ends a block, which may have run any number of times, with nothing of its own still being read.
    pub fn leave(&mut self, Outside(busy, exchanges): Outside, block: Block) {
        if self.exchanges != exchanges {
            barrier(Builder::before(block.terminator()));
        }
        self.busy = busy;
    }
}

/// A tile on its way from one layout to another.
pub struct Transfer {
    pub registers: Vec<Value>,
    pub from: Layout,
    pub to: Layout,
}

impl Transfer {
    fn bytes(&self) -> i64 {
        (self.from.size() * self.registers[0].scalar().bytes() + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT
    }
}

/// A tile that is about to be read from shared memory.
pub struct Staged {
    pub swizzle: Swizzle,
    memory: Value,
    start: i64,
    /// The type of its elements there, where booleans are bytes.
    stored: Type,
    scalar: Scalar,
}

/// A byte offset that varies by thread or by iteration, with the bits that it may have set.
#[derive(Clone, Copy)]
pub struct Offset {
    pub value: Value,
    pub bits: i64,
}

impl Staged {
    fn address(&self, b: Builder, offset: Offset, position: i64) -> Address {
        // Where the two have no bit in common, XOR is an addition that the instruction does for free.
        let constant = self.swizzle.address(position);
        let value = match constant & offset.bits {
            0 => offset.value,
            flipped => b.apply("arith.xori", &[offset.value, int32(b, flipped)]),
        };
        Address { displacement: self.start + (constant & !offset.bits), ..Address::at(b, self.memory, value) }
    }

    /// The registers of `layout`, whose threads' share of the address is `offset`.
    pub fn read(&self, b: Builder, layout: &Layout, offset: Offset) -> Vec<Value> {
        unpack_groups(b, &layout.groups(&self.swizzle.vector), |group| {
            let address = self.address(b, offset, layout.position(group[0]));
            b.cast("arith.trunci", address.read(b, vector_of(self.stored, group.len()), Condition::Always), self.scalar)
        })
    }
}

impl Lane {
    /// The threads' share of the addresses of `layout`.
    pub(super) fn offset(&self, staged: &Staged, layout: &Layout) -> Offset {
        let images: Vec<_> = layout.threads().into_iter().map(|image| staged.swizzle.address(image)).collect();
        Offset { bits: images.iter().fold(0, |bits, image| bits | image), value: self.of_thread(images) }
    }

    /// Writes tiles to shared memory and waits for all threads.
    pub(super) fn stage(&mut self, b: Builder, transfers: &[Transfer]) -> Vec<Staged> {
        let mut start = self.shared.reserve(b, transfers.iter().map(Transfer::bytes).sum());
        let memory = shared_memory(self.entry);
        let write = |transfer: &Transfer| {
            let Transfer { registers, from, to } = transfer;
            let scalar = registers[0].scalar();
            let stored = if scalar == Scalar::I1 { Scalar::I8 } else { scalar };
            let swizzle = Swizzle::between(from, to, stored.bytes(), self.target);
            let staged = Staged { swizzle, memory, start, stored: b.ty(stored), scalar };
            start += transfer.bytes();
            let (offset, original) = (self.offset(&staged, from), self.is_original(from));
            for group in from.groups(&staged.swizzle.vector) {
                let value = b.cast("arith.extui", pack_group(b, registers, &group), stored);
                staged.address(b, offset, from.position(group[0])).write(b, value, original);
            }
            staged
        };
        let staged = transfers.iter().map(write).collect();
        barrier(b);
        staged
    }

    /// The registers of each tile in its new layout. They share one barrier, and need none if no element changes lane.
    pub(super) fn convert(&mut self, b: Builder, transfers: &[Transfer]) -> Vec<Vec<Value>> {
        if transfers.iter().all(|transfer| transfer.from.threads() == transfer.to.threads()) {
            let reorder = |Transfer { registers, from, to }: &Transfer| {
                pick(registers, from, (0..to.count()).map(|register| to.position(register)))
            };
            return transfers.iter().map(reorder).collect();
        }
        let staged = self.stage(b, transfers).into_iter().zip(transfers);
        staged.map(|(staged, Transfer { to, .. })| staged.read(b, to, self.offset(&staged, to))).collect()
    }
}
