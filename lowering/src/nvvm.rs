//! The NVIDIA back end. It ends in PTX, which the driver assembles.

use sateen_dialects::ir::{Attr, Builder, Op, Scalar, Type, Value};
use sateen_passes::Stage;
use sateen_passes::gpu::{DISTRIBUTE, LAYOUT};
use sateen_passes::math::EXPAND_MATH;

use crate::Lowering;
use crate::abi::llvm_type;
use crate::gpu::{self, Access, Vendor, bitcast, bytes, elements, from_elements, int32, words};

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
    const SCOPES: [&str; 2] = ["block", "device"];

    fn declare(function: Op, threads: i64) {
        function.set_attr("nvvm.kernel", Attr::unit(function.location()));
        function.set_attr("nvvm.reqntid", Attr::ints32(function.location(), &[threads as i32]));
        // Left to guess, ptxas spills a few values so that one more block fits on a processor.
        function.set_attr("nvvm.minctasm", Attr::int(Builder::before(function).ty(Scalar::I32), 1));
    }

    fn barrier(b: Builder) {
        b.op("nvvm.barrier0", &[], &[], &[]);
    }

    fn shuffle_xor(b: Builder, value: Value, mask: i64, _: Value) -> Value {
        exchange(b, "bfly", value, int32(b, mask))
    }

    fn shuffle(b: Builder, value: Value, lane: Value) -> Value {
        exchange(b, "idx", value, lane)
    }

    fn exp2(b: Builder, value: Value) -> Value {
        // Keeping subnormal results would take three more instructions, and `expand-math` never needs them.
        let name = ("intrin", Attr::string(b.at, "llvm.nvvm.ex2.approx.ftz"));
        let attrs = [name, b.segments(&[1, 0]), ("op_bundle_sizes", Attr::ints32(b.at, &[]))];
        b.value("llvm.call_intrinsic", &[value], value.ty(), &attrs)
    }

    fn read(b: Builder, access: &Access, ty: Type) -> Value {
        let Some(instruction) = Predicated::of(b, access, ty) else { return access.load(b, ty) };
        let Predicated { count, register, .. } = instruction;
        let all = llvm_type(b, &format!("!llvm.struct<({})>", vec![register.to_string(); count].join(", ")));
        let text = format!("ld.{} {}, {}", instruction.suffix, instruction.registers(), instruction.address);
        let loaded = instruction.emit(b, &text, &[], &[if count == 1 { register } else { all }]).result();
        let part = |position| match count {
            1 => b.cast("arith.trunci", loaded, words(ty).scalar()),
            _ => b.value("llvm.extractvalue", &[loaded], register, &[("position", Attr::ints(b.at, &[position]))]),
        };
        bitcast(b, from_elements(b, &(0..count as i64).map(part).collect::<Vec<_>>(), words(ty)), ty)
    }

    fn write(b: Builder, access: &Access, value: Value) {
        let Some(instruction) = Predicated::of(b, access, value.ty()) else { return access.store(b, value) };
        let data = b.cast("arith.extui", bitcast(b, value, words(value.ty())), instruction.register.scalar());
        let text = format!("st.{} {}, {}", instruction.suffix, instruction.address, instruction.registers());
        instruction.emit(b, &text, &elements(b, data), &[]);
    }
}

/// A `shfl.sync` of this kind among all lanes.
fn exchange(b: Builder, kind: &str, value: Value, source: Value) -> Value {
    let (all_lanes, last_lane) = (int32(b, -1), int32(b, 31));
    let kind = ("kind", Attr::parse(b.at, &format!("#nvvm<shfl_kind {kind}>")).expect("it is an attribute"));
    b.value("nvvm.shfl.sync", &[all_lanes, value, source, last_lane], value.ty(), &[kind])
}

/// A load or store under a predicate, which LLVM can only express as a branch. Branches would cut a kernel into many
/// blocks, into which LLVM then sinks work that should overlap. The data are the first operands of the assembly.
struct Predicated {
    /// The registers that hold the data, and the type of each.
    count: usize,
    register: Type,
    /// The opcode after `ld` or `st`.
    suffix: String,
    address: String,
    /// The address and the predicate.
    operands: [Value; 2],
}

impl Predicated {
    fn of(b: Builder, access: &Access, ty: Type) -> Option<Self> {
        let (condition, word) = (access.predicate(b)?, words(ty).element());
        let count = (bytes(ty) / bytes(word)) as usize;
        let space = if access.is_global(b) { "global" } else { "shared" };
        let vector = if count > 1 { format!(".v{count}") } else { String::new() };
        Some(Self {
            count,
            // PTX has no registers of 8 bits.
            register: if word.scalar() == Scalar::I8 { b.ty(Scalar::I16) } else { word },
            suffix: format!("{space}{vector}.b{}", word.scalar().bits()),
            address: format!("[${count}+{}]", access.displacement),
            operands: [access.lane_start(b), condition],
        })
    }

    fn registers(&self) -> String {
        let list = (0..self.count).map(|position| format!("${position}")).collect::<Vec<_>>().join(", ");
        if self.count > 1 { format!("{{{list}}}") } else { list }
    }

    fn emit(&self, b: Builder, text: &str, inputs: &[Value], results: &[Type]) -> Op {
        let class = match self.register.scalar() {
            Scalar::I16 => "h",
            Scalar::I32 => "r",
            Scalar::F32 => "f",
            Scalar::F64 => "d",
            _ => "l",
        };
        let direction = if results.is_empty() { "" } else { "=" };
        let attrs = [
            ("asm_string", Attr::string(b.at, &format!("@${} {text};", self.count + 1))),
            ("constraints", Attr::string(b.at, &(format!("{direction}{class},").repeat(self.count) + "l,b"))),
            ("has_side_effects", Attr::unit(b.at)),
        ];
        b.op("llvm.inline_asm", &[inputs, &self.operands].concat(), results, &attrs)
    }
}
