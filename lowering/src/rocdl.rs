//! The AMD back end. It ends in a code object that names no xnack or sramecc setting, and so loads under any.

use sateen_dialects::ir::{Attr, Builder, Op, Scalar, Type, Value};
use sateen_passes::Stage;
use sateen_passes::gpu::{DISTRIBUTE, LAYOUT, PIPELINE, vector_of};
use sateen_passes::math::EXPAND_MATH;
use sateen_passes::target::MatrixInstruction;

use crate::Lowering;
use crate::abi::llvm_type;
use crate::gpu::{self, Access, Vendor, bitcast, bytes, int32, intrinsic, words};

pub const LOWERING: Lowering = Lowering {
    stages: &[LAYOUT, PIPELINE, DISTRIBUTE, EXPAND_MATH, LOWER],
    // Vectors are cut into the pairs that packed instructions take. The attributor finds which of the hardware's
    // inputs a kernel leaves unread, which frees their registers and keeps hidden arguments out of its signature.
    optimizations: "function(scalarizer<min-bits=64>,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,\
        loop-mssa(licm,loop-rotate,licm),early-cse,adce,simplifycfg),amdgpu-attributor",
    link: Some(&["-shared", "-z", "defs"]),
    extension: "hsaco",
};

const LOWER: Stage = Stage {
    name: "lower-rocdl",
    summary: "Converts each distributed kernel to the ROCDL and LLVM dialects",
    run: gpu::lower::<Amd>,
};

/// The newest format that every ROCm with these processors loads.
const CODE_OBJECT_VERSION: &str = r#"#llvm.mlir.module_flag<error, "amdhsa_code_object_version", 500 : i32>"#;

struct Amd;

impl Vendor for Amd {
    const IDS: [&str; 2] = ["rocdl.workitem.id.x", "rocdl.workgroup.id.x"];
    const SCOPES: [&str; 2] = ["workgroup", "agent"];

    fn declare(function: Op, threads: i64) {
        let b = Builder::before(function);
        function.set_attr("rocdl.kernel", Attr::unit(b.at));
        function.set_attr("rocdl.flat_work_group_size", Attr::string(b.at, &format!("{threads},{threads}")));
        function.set_attr("rocdl.reqd_work_group_size", Attr::ints32(b.at, &[threads as i32, 1, 1]));
        let version = Attr::parse(b.at, CODE_OBJECT_VERSION).expect("it is an attribute");
        b.op("llvm.module_flags", &[], &[], &[("flags", Attr::list(b.at, &[version]))]);
    }

    fn barrier(b: Builder) {
        b.op("rocdl.barrier", &[], &[], &[]);
    }

    fn shuffle_xor(b: Builder, value: Value, mask: i64, thread: Value) -> Value {
        // The encodings are those of DPP_CTRL and DS_SWIZZLE_B32 in the CDNA3 instruction set.
        const ROW_ROTATE_RIGHT: i64 = 0x120;
        match mask {
            1..4 => data_parallel(b, value, (0..4).map(|lane| (lane ^ mask) << (2 * lane)).sum()),
            8 => data_parallel(b, value, ROW_ROTATE_RIGHT + 8),
            4..32 => b.apply("rocdl.ds_swizzle", &[value, int32(b, mask << 10 | 0x1f)]),
            // The instruction ignores the bits above the lane's.
            _ => Self::shuffle(b, value, b.apply("arith.xori", &[thread, int32(b, mask)])),
        }
    }

    fn shuffle(b: Builder, value: Value, lane: Value) -> Value {
        b.apply("rocdl.ds_bpermute", &[b.mul(lane, int32(b, 4)), value])
    }

    fn exp2(b: Builder, value: Value) -> Value {
        b.apply("rocdl.exp2", &[value])
    }

    fn read(b: Builder, access: &Access, ty: Type) -> Value {
        match buffer(b, access) {
            Some(operands) => bitcast(b, b.value("rocdl.raw.ptr.buffer.load", &operands, words(ty), &[]), ty),
            None => access.load(b, ty),
        }
    }

    fn write(b: Builder, access: &Access, value: Value) {
        match buffer(b, access) {
            Some(operands) => {
                let data = bitcast(b, value, words(value.ty()));
                b.op("rocdl.raw.ptr.buffer.store", &[&[data], &operands[..]].concat(), &[], &[]);
            }
            None => access.store(b, value),
        }
    }

    fn multiply(b: Builder, instruction: &MatrixInstruction, factors: [Value; 2], sums: Value) -> Value {
        // The older `bf16` forms take their factors as integers.
        let element = b.ty(if instruction.name.ends_with(".1k") { Scalar::I16 } else { instruction.factors });
        let [lhs, rhs] = factors.map(|x| bitcast(b, x, vector_of(element, (bytes(x.ty()) / bytes(element)) as usize)));
        let (name, plain) = (format!("llvm.amdgcn.mfma.f32.{}", instruction.name), int32(b, 0));
        intrinsic(b, &name, &[rhs, lhs, sums, plain, plain, plain], &[sums.ty()]).result()
    }

    fn read_matrices(b: Builder, pointer: Value, ty: Type, _: bool) -> Value {
        bitcast(
            b,
            intrinsic(b, "llvm.amdgcn.ds.read.tr16.b64", &[pointer], &[b.ty(Scalar::I16).vector(4)]).result(),
            ty,
        )
    }
}

/// An exchange within rows of 16 lanes, which can fold into the instruction that uses it.
fn data_parallel(b: Builder, value: Value, control: i64) -> Value {
    let attr = |name, scalar, value| (name, Attr::int(b.ty(scalar), value));
    let [control, rows, banks] =
        [("dppCtrl", control), ("rowMask", 0xf), ("bankMask", 0xf)].map(|(name, value)| attr(name, Scalar::I32, value));
    b.value(
        "rocdl.update.dpp",
        &[int32(b, 0), value],
        value.ty(),
        &[control, rows, banks, attr("boundCtrl", Scalar::I1, 1)],
    )
}

/// The operands of a buffer instruction, for a guarded access with a 32-bit offset. The hardware ignores a lane whose
/// offset is past the buffer's end, so a failed condition asks for such a one. There is no branch, and loads overlap.
fn buffer(b: Builder, access: &Access) -> Option<[Value; 4]> {
    const LONGEST: i64 = i32::MAX as i64;
    /// The descriptor's last word: raw 32-bit data.
    const FORMAT: i64 = 7 << 12 | 4 << 15;
    const IMMEDIATE_MASK: i64 = 0xfff;
    access.condition.or(access.limit).filter(|_| access.is_global(b) && access.offset.scalar() == Scalar::I32)?;
    let length = b.cast("arith.extui", access.limit.unwrap_or_else(|| int32(b, LONGEST)), Scalar::I64);
    let fields = [access.start, b.int(b.ty(Scalar::I16), 0), length, int32(b, FORMAT)];
    let descriptor = b.value("rocdl.make.buffer.rsrc", &fields, llvm_type(b, "!llvm.ptr<8>"), &[]);
    let offset = access.condition.map_or(access.offset, |holds| b.select(holds, access.offset, int32(b, LONGEST + 1)));
    // What the instruction has no room for can go in a scalar register, but that is left out of the check.
    let scalar = if access.limit.is_some() { 0 } else { access.displacement & !IMMEDIATE_MASK };
    Some([descriptor, b.add(offset, int32(b, access.displacement - scalar)), int32(b, scalar), int32(b, 0)])
}
