//! Sateen's MLIR dialects (`graph`, `plan`, `tile` and `trace`), typed views of their ops, and type inference.
//!
//! This crate is internal to Sateen and has no stable API. It knows nothing of targets.

mod elementwise;
pub mod graph;
pub mod ir;
pub mod keywords;
pub mod size;
pub mod tile;
pub mod trace;
mod verify;

/// The dialects' documentation in Markdown, as `mlir-tblgen` generates it.
pub const GENERATED_DOCS: &str = include_str!(concat!(env!("OUT_DIR"), "/reference.md"));
