//! The ops and types of the LLVM dialect that the back ends build, and upstream's conversions to it.

use sateen_dialects::ir::{Attr, Builder, Op, Scalar, Type, Value};
use sateen_dialects::keywords::Update;

/// Upstream's passes from `scf`, `vector`, `math`, `arith`, `memref` and `func` to the LLVM dialect.
pub const TO_LLVM: &str = "convert-scf-to-cf,convert-vector-to-llvm,convert-math-to-llvm,convert-arith-to-llvm,\
    finalize-memref-to-llvm,convert-func-to-llvm,convert-cf-to-llvm,convert-ub-to-llvm,reconcile-unrealized-casts";

/// A type of the LLVM dialect, which the C API builds only from its spelling.
pub fn llvm_type(b: Builder, spelling: &str) -> Type {
    Type::parse(b.at, spelling).unwrap_or_else(|| panic!("{spelling} is not a type"))
}

/// A memref of one axis and type `ty` that starts at `pointer`, whose address space must be the memref's.
pub fn memref_at(b: Builder, pointer: Value, ty: Type) -> Value {
    let descriptor =
        llvm_type(b, &format!("!llvm.struct<({0}, {0}, i64, array<1 x i64>, array<1 x i64>)>", pointer.ty()));
    // Accesses read the aligned pointer alone, since the layout is the identity and nothing asks for the length.
    let blank = b.value("llvm.mlir.poison", &[], descriptor, &[]);
    let filled = b.value("llvm.insertvalue", &[blank, pointer], descriptor, &[("position", Attr::ints(b.at, &[1]))]);
    b.value("builtin.unrealized_conversion_cast", &[filled], ty, &[])
}

/// `pointer` moved on by a constant number of bytes.
pub fn offset(b: Builder, pointer: Value, bytes: i32) -> Value {
    let attrs = [("rawConstantIndices", Attr::ints32(b.at, &[bytes])), ("elem_type", Attr::of_type(b.ty(Scalar::I8)))];
    b.value("llvm.getelementptr", &[pointer], pointer.ty(), &attrs)
}

/// `pointer` moved on by `bytes`.
pub fn advance(b: Builder, pointer: Value, bytes: Value) -> Value {
    const IS_AN_OPERAND: i32 = i32::MIN;
    let attrs =
        [("rawConstantIndices", Attr::ints32(b.at, &[IS_AN_OPERAND])), ("elem_type", Attr::of_type(b.ty(Scalar::I8)))];
    b.value("llvm.getelementptr", &[pointer, bytes], pointer.ty(), &attrs)
}

pub fn bitcast(b: Builder, value: Value, ty: Type) -> Value {
    if value.ty() == ty { value } else { b.value("llvm.bitcast", &[value], ty, &[]) }
}

/// A vector of type `ty` with these elements, or the only one if `ty` is a scalar.
pub fn from_elements(b: Builder, elements: &[Value], ty: Type) -> Value {
    if ty.container().is_none() { elements[0] } else { b.value("vector.from_elements", elements, ty, &[]) }
}

/// One field of a struct.
pub fn field(b: Builder, all: Value, position: i64, ty: Type) -> Value {
    b.value("llvm.extractvalue", &[all], ty, &[("position", Attr::ints(b.at, &[position]))])
}

/// A call of one of LLVM's intrinsics.
pub fn intrinsic(b: Builder, name: &str, operands: &[Value], results: &[Type]) -> Op {
    let name = ("intrin", Attr::string(b.at, name));
    let attrs = [name, b.segments(&[operands.len(), 0]), ("op_bundle_sizes", Attr::ints32(b.at, &[]))];
    b.op("llvm.call_intrinsic", operands, results, &attrs)
}

/// The constraint by which assembly says that it reads and writes memory.
pub const MEMORY: &str = "~{memory}";

/// Assembly that LLVM keeps, and keeps in order with its like. `constraints` lists the results and then the operands.
pub fn assembly(b: Builder, text: &str, constraints: &str, operands: &[Value], results: &[Type]) -> Op {
    let op = pure_assembly(b, text, constraints, operands, results);
    op.set_attr("has_side_effects", Attr::unit(b.at));
    op
}

/// Assembly that only computes its results, and so may be moved or dropped.
pub fn pure_assembly(b: Builder, text: &str, constraints: &str, operands: &[Value], results: &[Type]) -> Op {
    let attrs = [("asm_string", Attr::string(b.at, text)), ("constraints", Attr::string(b.at, constraints))];
    b.op("llvm.inline_asm", operands, results, &attrs)
}

/// A relaxed atomic in one of LLVM's scopes, which gives the old value. `values` has the new one, and then for a
/// compare-and-swap the one that it expects.
pub fn atomic(b: Builder, update: Update, pointer: Value, values: &[Value], scope: &str) -> Value {
    const MONOTONIC: i64 = 2;
    let (value, ty, scope) = (values[0], values[0].ty(), ("syncscope", Attr::string(b.at, scope)));
    let relaxed = |name| (name, Attr::i64(b.at, MONOTONIC));
    // The numbers are those of the LLVM dialect's `AtomicBinOp`.
    let operation = match update {
        Update::CompareSwap => {
            let pair = llvm_type(b, &format!("!llvm.struct<({ty}, i1)>"));
            let attrs = [scope, relaxed("success_ordering"), relaxed("failure_ordering")];
            return field(b, b.value("llvm.cmpxchg", &[pointer, values[1], value], pair, &attrs), 0, ty);
        }
        Update::Swap => 0,
        Update::Add if ty.scalar().is_float() => 11,
        Update::Add => 1,
        Update::And => 3,
        Update::Or => 5,
        Update::Xor => 6,
        Update::Max => 7,
        Update::Min => 8,
    };
    let attrs = [scope, relaxed("ordering"), ("bin_op", Attr::i64(b.at, operation))];
    b.value("llvm.atomicrmw", &[pointer, value], ty, &attrs)
}
