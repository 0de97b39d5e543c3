//! Graph ops as plain data, the types and sizes of their results, and recordings of whole functions.

mod arithmetic;
mod infer;
mod kind;
mod recording;
mod tensor;
mod window;

pub use arithmetic::Arithmetic;
pub use infer::{Inferred, Requirement, infer, slice_start};
pub use kind::Kind;
pub use recording::{Attributes, Declared, Extracted, Node, Recording, Relation, SizeCheck};
pub use tensor::{Dim, MAX_SORTED, POSITION_BITS, Tensor, TensorType};
pub use window::{Pool, Slide, Sliding};
