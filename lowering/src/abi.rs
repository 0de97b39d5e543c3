//! What every back end needs on the way to the LLVM dialect: memrefs made from bare pointers, and upstream's conversions.

use sateen_dialects::ir::{Attr, Builder, Scalar, Type, Value};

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
