//! A `graph.call` as it is being written, and the operands that it takes.

use sateen_core::graph::Kind;
use sateen_core::size::Size;
use sateen_core::target::Target;
use sateen_dialects::graph::{self, CallOp, KindExt, STRIDED, TransposeOp, UNDEFINED};
use sateen_dialects::ir::{Attr, Builder, Container, Result, Scalar, Value};
use sateen_runtime::DType;

use crate::graph::simplify::rewriter::Rewriter;

/// The host's side of a call, which has `S` sizes.
pub struct Call<const S: usize> {
    op: CallOp,
    pub target: &'static Target,
    /// Where kernels and their launches go.
    pub host: Builder,
    pub memories: Vec<Value>,
    pub sizes: [Value; S],
}

impl<const S: usize> Call<S> {
    /// A call that may overwrite the first `written` of `tensors`, which are contiguous by then.
    pub fn new(graph: &mut Rewriter, tensors: &[Value], written: usize, sizes: [Size; S]) -> Result<Self> {
        let b = graph.b;
        let passed = sizes.iter().filter(|size| size.as_int().is_none());
        let inputs: Vec<_> = tensors.iter().copied().chain(passed.map(|size| graph.size(size))).collect();
        let types: Vec<_> = tensors[..written].iter().map(|tensor| tensor.ty()).collect();
        let written: Vec<_> = (0..written as i64).collect();
        let op = b.create(graph::Call { inputs: &inputs, written: &written, types: &types });
        graph.shapes.add(*op)?;

        let host = Builder::at_end(op.body()).located(b.at);
        let memory = |tensor: &Value| tensor.ty().element().shaped(Container::MemRef, &tensor.ty().dims(), None);
        let memories = tensors.iter().map(|tensor| op.body().add_argument(memory(tensor))).collect();
        let argument = || op.body().add_argument(b.ty(Scalar::Index));
        let sizes = sizes.map(|size| size.as_int().map_or_else(argument, |size| host.index(size)));
        tensors.iter().flat_map(|tensor| tensor.ty().dims()).for_each(|_| _ = argument());
        Ok(Self { op, target: graph.target(), host, memories, sizes })
    }

    /// Lets arguments that are not contiguous arrive as they are. Each must have gone through [`strided`].
    pub fn take_strided(&self) {
        self.op.set_attr(STRIDED, Attr::unit(self.host.at));
    }

    /// The first tensor, as the kernels leave it.
    pub fn result(&self) -> Value {
        self.op.results()[0]
    }
}

/// Memory for a kernel to fill.
pub fn uninitialized(graph: &mut Rewriter, dtype: DType, shape: &[Size]) -> Result<Value> {
    let zero = graph.number(0.0, dtype)?;
    let memory = graph.broadcast(zero, shape)?;
    memory.op().expect("an op made it").set_attr(UNDEFINED, Attr::unit(graph.b.at));
    Ok(memory)
}

/// The tensor that `x` is or transposes, and the strides of `x` in its memory. So no weights are copied.
pub fn strided(graph: &Rewriter, x: Value) -> (Value, Vec<Size>) {
    if let Some(transpose) = x.defining::<TransposeOp>() {
        let (base, strides) = strided(graph, transpose.input());
        let stride = |axis: i64| strides[axis.rem_euclid(strides.len() as i64) as usize].clone();
        return (base, transpose.axes().into_iter().map(stride).collect());
    }
    let shape = graph.shapes.shape(x);
    if let Some(op) = x.op().filter(|&op| matches!(Kind::read(op), Some(Kind::Broadcast { .. } | Kind::Reshape { .. })))
        && graph.shapes.shape(op.operands()[0]) == shape
    {
        return strided(graph, op.operands()[0]);
    }
    let contiguous = || (1..=shape.len()).map(|inner| shape[inner..].iter().product()).collect();
    (x, graph.shapes.strides(x).map_or_else(contiguous, <[Size]>::to_vec))
}
