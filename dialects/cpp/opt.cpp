// MLIR's own `opt` driver. In a file apart, so that only `sateen-opt` links it.

#include "mlir/CAPI/IR.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"

extern "C" bool sateenOptMain(int argc, char **argv, MlirDialectRegistry registry) {
  return llvm::succeeded(mlir::MlirOptMain(argc, argv, "Sateen's pass driver\n", *unwrap(registry)));
}
