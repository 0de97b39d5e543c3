//! A thin layer over MLIR: copyable handles, an expression builder, and passes written in Rust.
//!
//! A handle ([`Op`], [`Value`], [`Block`], [`Type`], [`Attr`], [`Location`]) is a bare pointer that cannot leave its
//! thread. As in C++, it must not be used after its op is erased or its [`Module`] dropped. That is the one rule on
//! which every call in `ffi` rests, and no handle is exposed by Sateen's public API.

mod arith;
mod builder;
mod ffi;
mod screen;

pub use arith::Cmp;
pub use builder::Builder;
pub use ffi::attr::Attr;
pub use ffi::diagnostic::{Diagnostic, Location, Position};
pub use ffi::module::{Module, link_elf, opt_main, small_opt_main};
pub use ffi::op::{Block, Op, Value};
pub use ffi::pass::{PassDefinition, register_pipeline};
pub use ffi::types::{Container, Scalar, Type};
pub use screen::{MAX_TEXT_BYTES, check_values};

/// The result of a pass, or of a step in one.
pub type Result<T = ()> = std::result::Result<T, Diagnostic>;
