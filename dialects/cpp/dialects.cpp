// Instantiates the generated dialects, whose verifier is in Rust.

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/CAPI/IR.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include <atomic>

namespace sateen {
static std::atomic<bool (*)(MlirOperation)> verifyInRust;

template <typename Op> struct VerifiedInRust : mlir::OpTrait::TraitBase<Op, VerifiedInRust> {
  static llvm::LogicalResult verifyTrait(mlir::Operation *op) { return llvm::success(verifyInRust.load()(wrap(op))); }
};
} // namespace sateen

#include "enums.h.inc"
#include "enums.cpp.inc"

// Written by build.rs: each dialect's generated code, and `insertDialects`.
#include "dialects.inc"

extern "C" void sateenInsertDialects(MlirDialectRegistry registry, bool (*verify)(MlirOperation)) {
  sateen::verifyInRust = verify;
  insertDialects(*unwrap(registry));
}
