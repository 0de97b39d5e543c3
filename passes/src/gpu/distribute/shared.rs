//! Moving tiles between layouts through shared memory.
//!
//! An exchange is writes, a barrier, then reads. Until the next barrier some threads may still be reading, so the
//! next exchange either goes elsewhere or starts with a barrier of its own. Exchanges lie above the buffers in use,
//! which have their barriers already.

use std::collections::HashMap;
use std::ops::Range;

use sateen_dialects::ir::{Block, Builder, Op, Result, Scalar, Type, Value};

use super::access::Address;
use super::{Condition, Lane, barrier, int32, pack_group, pick, shared_memory, unpack, unpack_groups, vector_of};
use crate::gpu::bytes;
use crate::gpu::layout::Layout;
use crate::gpu::panels::PATTERN_BYTES;
use crate::gpu::swizzle::{Route, Swizzle};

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
    /// Where each buffer in use lies.
    buffers: HashMap<Value, Range<i64>>,
}

/// The state on entering a loop's body or a branch.
pub struct Outside(Range<i64>, usize);

impl Shared {
    /// The start of `bytes` that may be written now.
    fn reserve(&mut self, b: Builder, bytes: i64) -> i64 {
        let floor = self.floor();
        let fits_before = floor + bytes <= self.busy.start || self.busy.end <= floor;
        let fits_after = self.busy.end + bytes <= (floor + SPARE_BYTES).max(self.bytes);
        let start = if fits_after && !fits_before { self.busy.end } else { floor };
        if !fits_before && !fits_after {
            barrier(b);
        }
        self.busy = start..start + bytes;
        self.bytes = self.bytes.max(self.busy.end);
        self.exchanges += 1;
        start
    }

    /// The end of the buffers in use.
    fn floor(&self) -> i64 {
        self.buffers.values().map(|range| range.end).max().unwrap_or(0)
    }

    fn allocate(&mut self, b: Builder, buffer: Value) {
        let bytes = bytes(buffer.ty());
        if !std::mem::take(&mut self.busy).is_empty() {
            barrier(b);
        }
        let alignment = (bytes / buffer.ty().shape()[0].max(1)).clamp(ALIGNMENT, PATTERN_BYTES);
        let start = (self.floor() + alignment - 1) / alignment * alignment;
        let range = start..start + aligned(bytes.min(i32::MAX.into()));
        self.bytes = self.bytes.max(range.end);
        self.exchanges += 1;
        self.buffers.insert(buffer, range);
    }

    fn release(&mut self, buffer: Value) {
        let freed = self.buffers.remove(&buffer).unwrap_or_default();
        let busy = if self.busy.is_empty() { &freed } else { &self.busy };
        self.busy = busy.start.min(freed.start)..busy.end.max(freed.end);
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
        aligned(self.from.size() * self.registers[0].scalar().bytes())
    }
}

fn aligned(bytes: i64) -> i64 {
    (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT
}

/// A tile in shared memory.
pub struct Staged {
    pub swizzle: Swizzle,
    memory: Value,
    /// Its first byte is the sum of these.
    pub origin: Value,
    pub start: i64,
    /// The type of its elements there, where booleans are bytes.
    pub stored: Type,
    scalar: Scalar,
}

/// A byte offset that varies by thread or by iteration, with the bits that it may have set.
#[derive(Clone, Copy)]
pub struct Offset {
    pub value: Value,
    pub bits: i64,
}

impl Staged {
    pub fn address(&self, b: Builder, offset: Offset, position: i64) -> Address {
        // Where the two have no bit in common, XOR is an addition that the instruction does for free.
        let constant = self.swizzle.address(position);
        let value = match constant & offset.bits {
            0 => offset.value,
            flipped => b.apply("arith.xori", &[offset.value, int32(b, flipped)]),
        };
        let displacement = self.start + (constant & !offset.bits);
        Address { base: self.memory, origin: self.origin, offset: value, displacement, limit: None }
    }

    /// The groups of registers that a lane moves at once.
    pub fn groups(&self, layout: &Layout) -> Vec<Vec<usize>> {
        layout.groups(&Route::of(layout, &self.swizzle.vector, self.stored.scalar().bytes(), &[]).within)
    }

    /// The registers of `layout`, whose threads' share of the address is `offset`.
    pub fn read(&self, b: Builder, layout: &Layout, offset: Offset) -> Vec<Value> {
        unpack_groups(b, &self.groups(layout), |group| {
            let address = self.address(b, offset, layout.position(group[0]));
            b.cast("arith.trunci", address.read(b, vector_of(self.stored, group.len()), Condition::Always), self.scalar)
        })
    }
}

impl Lane {
    /// The threads' share of an address, given the position that each bit of a thread's number stands for.
    pub(super) fn offset(&self, staged: &Staged, threads: &[i64]) -> Offset {
        let images: Vec<_> = threads.iter().map(|&image| staged.swizzle.address(image)).collect();
        Offset { bits: images.iter().fold(0, |bits, image| bits | image), value: self.of_thread(images) }
    }

    /// The tile in a slot of a buffer.
    pub(super) fn slot(&self, b: Builder, slot: Value) -> Result<Staged> {
        let place = slot.defined_by("tile.slot").and_then(|op| Some((op, self.shared.buffers.get(&op.operand(0))?)));
        let (op, range) = place.ok_or_else(|| slot.location().error("expected a slot of a buffer that is in use"))?;
        let bytes = bytes(slot.ty());
        let origin = match op.operand(1).as_int() {
            Some(number) => b.index(number.saturating_mul(bytes)),
            None => b.cast("arith.index_castui", b.mul(op.operand(1), int32(b, bytes)), Scalar::Index),
        };
        let (swizzle, memory) = (Swizzle::of(op.operand(0), self.target)?, shared_memory(self.entry));
        Ok(Staged { swizzle, memory, origin, start: range.start, stored: slot.ty().element(), scalar: slot.scalar() })
    }

    /// Rewrites an op that manages or fills a buffer.
    pub(super) fn use_buffer(&mut self, b: Builder, op: Op) -> Result {
        match op.name() {
            "tile.buffer" => self.shared.allocate(b, op.result()),
            "tile.release" => self.shared.release(op.operand(0)),
            "tile.put" => {
                self.write(b, &self.slot(b, op.operand(1))?, &self.layout(op.operand(0)), &unpack(b, op.operand(0)))
            }
            "tile.copy" => self.copy(b, op)?,
            _ => {}
        }
        Ok(())
    }

    fn write(&self, b: Builder, staged: &Staged, layout: &Layout, registers: &[Value]) {
        let (offset, original) = (self.offset(staged, &layout.threads()), self.is_original(layout));
        for group in staged.groups(layout) {
            let value = b.cast("arith.extui", pack_group(b, registers, &group), staged.stored.scalar());
            staged.address(b, offset, layout.position(group[0])).write(b, value, original);
        }
    }

    /// Writes tiles to shared memory and waits for all threads.
    fn stage(&mut self, b: Builder, transfers: &[Transfer]) -> Vec<Staged> {
        let mut start = self.shared.reserve(b, transfers.iter().map(Transfer::bytes).sum());
        let memory = shared_memory(self.entry);
        let write = |transfer: &Transfer| {
            let Transfer { registers, from, to } = transfer;
            let scalar = registers[0].scalar();
            let stored = if scalar == Scalar::I1 { Scalar::I8 } else { scalar };
            let swizzle = Swizzle::between(from, to, stored.bytes(), self.target);
            let staged = Staged { swizzle, memory, origin: b.index(0), start, stored: b.ty(stored), scalar };
            start += transfer.bytes();
            self.write(b, &staged, from, registers);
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
        staged.map(|(staged, Transfer { to, .. })| staged.read(b, to, self.offset(&staged, &to.threads()))).collect()
    }
}
