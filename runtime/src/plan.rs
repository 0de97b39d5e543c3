//! The launch plan: the host's side of a compiled function, as plain data.
//!
//! This is the contract between the compiler and the runtime, and not part of the stable API. A call checks its
//! arguments, evaluates [`Plan::sizes`] in order, tests [`Plan::checks`], allocates, and runs [`Plan::launches`].
//!
//! # Calling convention
//!
//! Every kernel parameter is 8 bytes. A GPU kernel takes them in order, and is launched on `grid` blocks of
//! [`Binary::threads`] threads, both along x. A CPU kernel is
//! `extern "C" fn(parameters: *const u64, first: u64, end: u64, scratch: *mut u8)`: it runs the grid points
//! `first..end`, and `scratch` is [`Binary::scratch_bytes`] of memory, aligned to 64, that only this call uses.

use serde::{Deserialize, Serialize};

use crate::DType;

/// The position of a value in [`Plan::sizes`].
pub type Slot = u32;

/// Every buffer that the runtime allocates, and every offset in the arena, is a multiple of this many bytes.
pub const ALIGNMENT: u64 = 256;

/// All that the host does in one call of a function.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The function's name.
    pub name: String,
    /// What the caller passes.
    pub arguments: Vec<Argument>,
    /// A straight-line program over 64-bit signed integers; each step uses only earlier ones.
    pub sizes: Vec<Size>,
    /// What the compiler could not prove. The first that fails is the call's error.
    pub checks: Vec<Check>,
    /// The memory that launches refer to.
    pub buffers: Vec<Buffer>,
    /// The bytes of the one allocation that holds every [`Buffer::Temporary`].
    pub arena_bytes: Slot,
    /// The names of the kernels that launches refer to.
    pub kernels: Vec<String>,
    /// The launches, in order.
    pub launches: Vec<Launch>,
    /// What the caller gets.
    pub results: Vec<Output>,
}

/// One argument of the function.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Argument {
    /// Its `graph.name`.
    pub name: Option<String>,
    /// Its element type.
    pub dtype: DType,
    /// Its sizes; `None` accepts any.
    pub shape: Vec<Option<u64>>,
    /// Its strides in elements, where `None` accepts any that is not negative. Without them it must be contiguous.
    pub strides: Option<Vec<Option<u64>>>,
    /// The bytes that its address must be a multiple of.
    pub alignment: u64,
    /// Whether it is a weight, which [`Launch::once`] launches may read.
    pub bound: bool,
    /// Whether launches write to it, because it gives its memory to a result.
    pub donated: bool,
}

/// One step of the size program. Overflow is an error; dividing by 0 gives 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Size {
    /// A number.
    Constant(i64),
    /// The size of an argument (the first field) along an axis (the second).
    Dim(u32, u32),
    /// The stride, in elements, of an argument along an axis.
    Stride(u32, u32),
    /// The address of an argument modulo [`ALIGNMENT`].
    Misalignment(u32),
    /// A sum.
    Add(Slot, Slot),
    /// A difference.
    Sub(Slot, Slot),
    /// A product.
    Mul(Slot, Slot),
    /// A quotient, rounded down.
    Div(Slot, Slot),
    /// The smaller value.
    Min(Slot, Slot),
    /// The larger value.
    Max(Slot, Slot),
}

/// A relation between two sizes that must hold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Check {
    /// The left side.
    pub left: Slot,
    /// Whether the sides must be equal; otherwise the left must not be the larger.
    pub equal: bool,
    /// The right side.
    pub right: Slot,
    /// The error, in which `{0}` and `{1}` stand for the two sides.
    pub message: String,
}

/// Where a tensor lives during a call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Buffer {
    /// In the argument with this position.
    Argument(u32),
    /// In a new allocation of this many bytes, which a result takes over.
    Result(Slot),
    /// At this offset in the arena.
    Temporary(Slot),
    /// In an allocation of this many bytes that [`Launch::once`] launches fill, and that outlives the call.
    Derived(Slot),
    /// In an allocation that holds these bytes and is never written.
    Constant(#[serde(with = "serde_bytes")] Vec<u8>),
}

/// One launch of a kernel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    /// The position in [`Plan::kernels`].
    pub kernel: u32,
    /// The number of grid points. At 0 the launch is skipped and its kernel is not even compiled, which is how a plan
    /// picks among a kernel's variants.
    pub grid: Slot,
    /// Roughly the scalar operations of the whole launch, by which a CPU decides how many threads to use.
    pub work: Slot,
    /// Whether it depends on bound arguments alone, and so is skipped until one of them is replaced or written to.
    pub once: bool,
    /// The kernel's parameters.
    pub parameters: Vec<Parameter>,
}

/// One 8-byte parameter of a kernel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Parameter {
    /// The address of the buffer with this position in [`Plan::buffers`].
    Buffer(u32),
    /// A size.
    Size(Slot),
    /// The address of the 32-bit status word, which is 0 until a kernel stores a fault's code there.
    Status,
    /// A code, not 0, that the runtime picks. Found in the status word, it becomes an error with this message.
    Fault(String),
}

/// One result of the function, always contiguous.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Output {
    /// Its element type.
    pub dtype: DType,
    /// Its sizes.
    pub shape: Vec<Slot>,
    /// The position in [`Plan::buffers`] of a [`Buffer::Result`] or a donated argument. No two results share one.
    pub buffer: u32,
}

/// One compiled kernel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Binary {
    /// The kernel's symbol.
    pub entry: String,
    /// PTX text, an AMD code object or a shared object.
    #[serde(with = "serde_bytes")]
    pub code: Vec<u8>,
    /// Threads per block on a GPU; 1 on a CPU.
    pub threads: u32,
    /// Dynamic shared memory per block on a GPU; scratch memory per thread on a CPU.
    pub scratch_bytes: u64,
}
