//! The NVIDIA back end. It ends in PTX, which the driver assembles.

use sateen_dialects::ir::{Attr, Builder, Op, Value};
use sateen_passes::Stage;
use sateen_passes::gpu::{DISTRIBUTE, LAYOUT};
use sateen_passes::math::EXPAND_MATH;

use crate::Lowering;
use crate::gpu::{self, Vendor, int32};

pub const LOWERING: Lowering = Lowering {
    stages: &[LAYOUT, DISTRIBUTE, EXPAND_MATH, LOWER],
    // Nothing is left to inline, unroll or vectorise, and the driver optimises again.
    optimizations: "function(scalarizer,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,loop-mssa(licm,loop-rotate,licm),\
        early-cse,adce,simplifycfg)",
    link: None,
    extension: "ptx",
};

const LOWER: Stage = Stage {
    name: "lower-nvvm",
    summary: "Converts each distributed kernel to the NVVM and LLVM dialects",
    run: gpu::lower::<Nvidia>,
};

struct Nvidia;

impl Vendor for Nvidia {
    const IDS: [&str; 2] = ["nvvm.read.ptx.sreg.tid.x", "nvvm.read.ptx.sreg.ctaid.x"];

    fn declare(function: Op, threads: i64) {
        function.set_attr("nvvm.kernel", Attr::unit(function.location()));
        function.set_attr("nvvm.reqntid", Attr::ints32(function.location(), &[threads as i32]));
    }

    fn barrier(b: Builder) {
        b.op("nvvm.barrier0", &[], &[], &[]);
    }

    fn shuffle_xor(b: Builder, value: Value, mask: i64, _: Value) -> Value {
        let (all_lanes, last_lane) = (int32(b, -1), int32(b, 31));
        let kind = ("kind", Attr::parse(b.at, "#nvvm<shfl_kind bfly>").expect("it is an attribute"));
        b.value("nvvm.shfl.sync", &[all_lanes, value, int32(b, mask), last_lane], value.ty(), &[kind])
    }

    fn exp2(b: Builder, value: Value) -> Value {
        // Keeping subnormal results would take three more instructions, and `expand-math` never needs them.
        let name = ("intrin", Attr::string(b.at, "llvm.nvvm.ex2.approx.ftz"));
        let attrs = [name, b.segments(&[1, 0]), ("op_bundle_sizes", Attr::ints32(b.at, &[]))];
        b.value("llvm.call_intrinsic", &[value], value.ty(), &attrs)
    }
}
