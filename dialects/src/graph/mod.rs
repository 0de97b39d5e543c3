//! The `graph` dialect: its ops, their symbolic shapes, and the analysis of its fusions.

mod attention;
mod attributes;
mod blocks;
mod chain;
mod fault;
mod fusion;
mod kind;
mod shapes;
mod tensor;

pub use self::attention::Attention;
pub use self::attributes::*;
pub use self::blocks::Blocks;
pub use self::chain::Chain;
pub use self::fault::Fault;
pub use self::fusion::{Access, Fusion, FusionKind};
pub use self::kind::{KindExt, split_operands};
pub use self::shapes::{Check, Shapes, Unknown};
pub use self::tensor::TensorTypeExt;
pub use crate::ir::ops::graph::*;
