//! Runs what the Sateen compiler built. Links neither MLIR nor LLVM.

mod dtype;
pub mod plan;

pub use dtype::DType;
