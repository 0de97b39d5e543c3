//! The attributes that graph text and the passes put on arguments and ops, besides those that the ops define.

/// On an argument: its name, by which a safetensors file or a caller can give it.
pub const NAME: &str = "graph.name";
/// On an `index` argument, which follows the tensors: it is a size that each call passes. Only eager ops have any.
pub const SIZE: &str = "graph.size";
/// On an argument: it is a weight, so work that depends on weights alone is done once.
pub const BOUND: &str = "graph.bound";
/// On an argument: its strides in elements, with -1 for one known only at the call. Without it, it is contiguous.
pub const STRIDES: &str = "graph.strides";
/// On an argument: the bytes that its address is a multiple of.
pub const ALIGNMENT: &str = "graph.alignment";
/// On an argument: the position of the result that may take over its memory.
pub const DONATE: &str = "graph.donate";

/// On an op: its result is written to memory, even if its users could compute it.
pub const STORED: &str = "graph.stored";
/// On an op: no element of its result is read before it has been overwritten, so none need be computed.
pub const UNDEFINED: &str = "graph.undefined";

/// On a call: its kernels take the strides of the arguments that they read, so those need not be contiguous.
pub const STRIDED: &str = "graph.strided";

/// On a fusion: it only copies all of a tensor's elements, in their order.
pub const COPY: &str = "copy";
/// On a fusion: it has an update or a scatter, which leaves some of its output as that was.
pub const OVERWRITES: &str = "overwrites";
/// On an online softmax: its weighted sum is divided by the sum of the weights, since it may be out of range itself.
/// With no weight it is 0.
pub const MEAN: &str = "mean";

/// On a fusion: what to call its kernel.
pub const NAME_HINT: &str = "name";
