//! Each vendor's clock, its name for where a wave runs, and its way to pick one of the active lanes.

use sateen_dialects::ir::{Attr, Builder, Cmp, Scalar, Value};

use crate::gpu::int32;

pub trait Instruments {
    /// LLVM's name for the scope of all threads on the device.
    const DEVICE_SCOPE: &str;

    /// The device's real-time clock, as an `i64`.
    fn clock(b: Builder) -> Value;
    /// The number of the multiprocessor or compute unit.
    fn unit(b: Builder) -> Value;
    /// What a lane enters an election with; it never wins unless `is_wanted`.
    fn candidate(b: Builder, thread: Value, is_wanted: Value) -> Value;
    /// Whether this is the first active lane, given its thread's number and its candidate.
    fn is_elected(b: Builder, lane: [Value; 2]) -> Value;
    /// Builds `fill` so that it runs only when the atomic that gave `slot` is back, on a slot that is at most `limit`.
    fn once_reserved(b: Builder, slot: Value, limit: Value, fill: impl FnOnce(Builder, Value));
    /// `value`, in each lane's own registers.
    fn keep(_: Builder, value: Value) -> Value {
        value
    }
}

fn intrinsic(b: Builder, name: &str, operands: &[Value], result: Scalar) -> Value {
    let name = ("intrin", Attr::string(b.at, name));
    let attrs = [name, b.segments(&[operands.len(), 0]), ("op_bundle_sizes", Attr::ints32(b.at, &[]))];
    b.value("llvm.call_intrinsic", operands, b.ty(result), &attrs)
}

pub struct Nvidia;

impl Instruments for Nvidia {
    const DEVICE_SCOPE: &str = "device";

    fn clock(b: Builder) -> Value {
        intrinsic(b, "llvm.nvvm.read.ptx.sreg.globaltimer", &[], Scalar::I64)
    }

    fn unit(b: Builder) -> Value {
        intrinsic(b, "llvm.nvvm.read.ptx.sreg.smid", &[], Scalar::I32)
    }

    /// The lanes that would beat it.
    fn candidate(b: Builder, _: Value, is_wanted: Value) -> Value {
        b.select(is_wanted, intrinsic(b, "llvm.nvvm.read.ptx.sreg.lanemask.lt", &[], Scalar::I32), int32(b, -1))
    }

    fn is_elected(b: Builder, [_, rivals]: [Value; 2]) -> Value {
        b.compare(Cmp::Eq, b.and(intrinsic(b, "llvm.nvvm.activemask", &[], Scalar::I32), rivals), int32(b, 0))
    }

    /// The driver schedules the code afresh, and only a branch holds it back.
    fn once_reserved(b: Builder, slot: Value, limit: Value, fill: impl FnOnce(Builder, Value)) {
        b.when(b.compare_unsigned(Cmp::Lt, slot, limit), |b| fill(b, slot));
    }
}

pub struct Amd;

impl Amd {
    /// `s_memrealtime` counts at 100 MHz.
    pub const TICK_NS: u32 = 10;
}

impl Instruments for Amd {
    const DEVICE_SCOPE: &str = "agent";

    fn clock(b: Builder) -> Value {
        intrinsic(b, "llvm.amdgcn.s.memrealtime", &[], Scalar::I64)
    }

    /// The chiplet, the shader engine and the compute unit, packed as by HIP's `__smid`.
    fn unit(b: Builder) -> Value {
        const HW_ID: i64 = 4;
        const XCC_ID: i64 = 20;
        [(XCC_ID, 0, 4), (HW_ID, 13, 2), (HW_ID, 8, 4)].into_iter().fold(
            int32(b, 0),
            |high, (register, first, bits)| {
                let field = int32(b, (bits - 1) << 11 | first << 6 | register);
                b.or(b.mul(high, int32(b, 1 << bits)), intrinsic(b, "llvm.amdgcn.s.getreg", &[field], Scalar::I32))
            },
        )
    }

    fn candidate(b: Builder, thread: Value, is_wanted: Value) -> Value {
        Self::keep(b, b.select(is_wanted, thread, int32(b, -1)))
    }

    fn is_elected(b: Builder, [thread, candidate]: [Value; 2]) -> Value {
        b.compare(Cmp::Eq, intrinsic(b, "llvm.amdgcn.readfirstlane", &[thread], Scalar::I32), candidate)
    }

    /// Assembly that uses the slot gets a wait before it, and keeps its order with the clock.
    fn once_reserved(b: Builder, slot: Value, limit: Value, fill: impl FnOnce(Builder, Value)) {
        let slot = Self::keep(b, b.apply("arith.minui", &[slot, limit]));
        slot.op().into_iter().for_each(|assembly| assembly.set_attr("has_side_effects", Attr::unit(b.at)));
        fill(b, slot);
    }

    /// LLVM would copy a uniform value out of scalar registers at each event, and surround an atomic on a uniform
    /// address with a sum over the lanes. It sees nothing through empty assembly.
    fn keep(b: Builder, value: Value) -> Value {
        let attrs = [("asm_string", Attr::string(b.at, "")), ("constraints", Attr::string(b.at, "=v,0"))];
        b.value("llvm.inline_asm", &[value], value.ty(), &attrs)
    }
}
