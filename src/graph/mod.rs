//! Building a function in Rust.
//!
//! Ops on [`Tensor`]s append to a [`Recording`], plain data that touches MLIR only when the cache misses. No op
//! returns a `Result`: a mistake gives a poisoned tensor, which carries the error and its line to [`Graph::finish`].

mod argument;
mod dim;
mod operators;
mod recording;
mod tensor;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sateen_dialects::graph::{Kind, TensorType};

pub use self::argument::Argument;
pub(crate) use self::argument::Declared;
pub use self::dim::{Dim, Shape};
pub use self::operators::Operand;
pub(crate) use self::recording::{Node, Recording};
use self::recording::{Site, mistake};
pub use self::tensor::{Attention, Axes, Tensor};
use crate::{Array, DType, Diagnostic, Element, Error, Program, Result};

/// A value, or the first mistake on the way to it.
type Checked<T> = std::result::Result<T, Arc<Diagnostic>>;

/// A function being built. Its arguments are in the order in which they are declared.
///
/// ```
/// use sateen::{Argument, Axes, DType, Dim, Graph};
///
/// let graph = Graph::new("classify");
/// let x = graph.input("x", DType::F32, (Dim::ANY, 64));
/// let w = graph.argument(Argument::new(DType::F32, [64, 10]).named("w").bound());
/// let scores = x.matmul(&w);
/// let program = graph.finish([&scores - scores.max(Axes::kept(-1)), scores.argmax(-1)])?;
/// # Ok::<(), sateen::Error>(())
/// ```
#[derive(Clone)]
pub struct Graph(Arc<Mutex<Recording>>);

/// A node of a graph.
#[derive(Clone)]
struct Handle {
    graph: Graph,
    node: usize,
}

impl Graph {
    /// An empty function.
    #[track_caller]
    pub fn new(name: impl Into<String>) -> Self {
        Self(Arc::new(Mutex::new(Recording::new(name.into(), Site::caller()))))
    }

    /// Declares the next argument: contiguous, and passed to each call. [`Dim::ANY`] leaves a size to the call.
    #[track_caller]
    pub fn input(&self, name: impl Into<String>, dtype: DType, shape: impl Into<Shape>) -> Tensor {
        self.argument(Argument::new(dtype, shape).named(name))
    }

    /// Declares the next argument.
    #[track_caller]
    pub fn argument(&self, argument: Argument) -> Tensor {
        let site = Site::caller();
        let declared = argument.declare().map_err(|why| mistake(site, why));
        let node = declared.and_then(|declared| self.lock().add_argument(declared, site));
        // An argument counts even if nothing uses it, so its mistake must too.
        Tensor(node.map(|node| self.handle(node)).inspect_err(|mistake| self.lock().spoil(mistake)))
    }

    /// A tensor whose elements, in row-major order, are part of the program. Weights are better bound as arguments.
    #[track_caller]
    pub fn constant<T: Element>(&self, elements: &[T], shape: &[usize]) -> Tensor {
        let site = Site::caller();
        let bytes = Array::from_slice(elements, shape, &crate::Device::cpu()).and_then(|array| array.to_bytes());
        Tensor(
            bytes.map_err(|why| mistake(site, why.to_string())).and_then(|data| self.literal(T::DTYPE, shape, data).0),
        )
    }

    /// A tensor with `value`, a number or a [`Dim`], in every element.
    #[track_caller]
    pub fn full(&self, dtype: DType, shape: impl Into<Shape>, value: impl Into<Operand>) -> Tensor {
        value.into().resolve(self, dtype).convert(dtype).broadcast(shape)
    }

    /// A tensor that holds each element's position along `axis`.
    #[track_caller]
    pub fn iota(&self, dtype: DType, shape: impl Into<Shape>, axis: i64) -> Tensor {
        let (dims, sizes) = shape.into().split();
        self.record(Kind::Iota { ty: TensorType { dtype, dims }, axis }, &[], &sizes)
    }

    /// The function that returns `results`, or the first mistake that went into them.
    #[track_caller]
    pub fn finish(&self, results: impl IntoIterator<Item = impl AsRef<Tensor>>) -> Result<Program> {
        let site = Site::caller();
        let results = results.into_iter().map(|result| self.node_of(&result.as_ref().0, site));
        let recording = results.collect::<Checked<_>>().and_then(|results| self.lock().returning(results, site));
        recording.map(Program::built).map_err(|mistake| Error::from(Arc::unwrap_or_clone(mistake)))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Recording> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn handle(&self, node: usize) -> Handle {
        Handle { graph: self.clone(), node }
    }

    fn node_of(&self, value: &Checked<Handle>, site: Site) -> Checked<usize> {
        match value.as_ref().map_err(Arc::clone)? {
            Handle { graph, node } if Arc::ptr_eq(&graph.0, &self.0) => Ok(*node),
            Handle { graph, .. } => {
                Err(mistake(site, format!("this uses a value of another graph, {}", graph.lock().name)))
            }
        }
    }

    /// A constant from the bytes of all its elements.
    #[track_caller]
    pub(crate) fn literal(&self, dtype: DType, shape: &[usize], data: Vec<u8>) -> Tensor {
        let ty = TensorType { dtype, dims: shape.iter().map(|&size| Some(size as i64)).collect() };
        self.record(Kind::Constant { ty, data }, &[], &[])
    }

    #[track_caller]
    pub(crate) fn record(&self, kind: Kind, tensors: &[&Tensor], sizes: &[Dim]) -> Tensor {
        let site = Site::caller();
        let record = || {
            let tensors = tensors.iter().map(|tensor| self.node_of(&tensor.0, site)).collect::<Checked<_>>()?;
            let sizes = sizes.iter().map(|size| size.node_in(self, site)).collect::<Checked<_>>()?;
            self.lock().add(Node::Op { kind, tensors, sizes }, site)
        };
        Tensor(record().map(|node| self.handle(node)))
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Graph({})", self.lock().name)
    }
}
