//! Building a function in Rust, with its arguments declared one by one.
//!
//! Ops on [`Tensor`]s append to a [`Recording`], plain data that touches MLIR only when the cache misses. No op
//! returns a `Result`: a mistake gives a poisoned tensor, which carries the error and its line to [`Graph::finish`].

mod argument;
pub(crate) mod checks;
mod recording;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sateen_dialects::graph::{Kind, TensorType};
use sateen_dialects::ir::Position;

pub use self::argument::Argument;
pub(crate) use self::argument::{Attributes, Declared};
pub(crate) use self::recording::{Arithmetic, Node, Recording, Site, blame, mistake};
use crate::tensor::{Home, Repr};
use crate::{Array, DType, Diagnostic, Dim, Element, Operand, Program, Result, Shape, Tensor};

/// A value, or the first mistake on the way to it.
pub(crate) type Checked<T> = std::result::Result<T, Arc<Diagnostic>>;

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
pub(crate) struct Handle {
    pub graph: Graph,
    pub node: usize,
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
        self.tensor(node.inspect_err(|mistake| self.lock().spoil(mistake)))
    }

    /// A tensor whose elements, in row-major order, are part of the program. Weights are better bound as arguments.
    #[track_caller]
    pub fn constant<T: Element>(&self, elements: &[T], shape: &[usize]) -> Tensor {
        let site = Site::caller();
        let bytes = Array::from_slice(elements, shape, &crate::Device::cpu()).and_then(|array| array.to_bytes());
        match bytes {
            Ok(data) => self.literal(T::DTYPE, shape, data),
            Err(why) => Tensor::poisoned(mistake(site, why.to_string())),
        }
    }

    /// A tensor with `value`, a number or a [`Dim`], in every element.
    #[track_caller]
    pub fn full(&self, dtype: DType, shape: impl Into<Shape>, value: impl Into<Operand>) -> Tensor {
        value.into().resolve(Home::Graph(self), dtype).convert(dtype).broadcast(shape)
    }

    /// A tensor that holds each element's position along `axis`.
    #[track_caller]
    pub fn iota(&self, dtype: DType, shape: impl Into<Shape>, axis: i64) -> Tensor {
        let (dims, sizes) = shape.into().split();
        self.record(Kind::Iota { ty: TensorType { dtype, dims }, axis }, &[], &sizes, Site::caller())
    }

    /// For a front end in another language: the compiler's and the calls' errors about the ops that follow name this
    /// line, and not the Rust that recorded them.
    pub fn locate(&self, file: impl Into<String>, line: u32) {
        let mut recording = self.lock();
        let first = recording.nodes.len();
        recording.places.push((first, Position { file: file.into(), line, column: 1 }));
    }

    /// The function that returns `results`, or the first mistake that went into them.
    #[track_caller]
    pub fn finish(&self, results: impl IntoIterator<Item = impl AsRef<Tensor>>) -> Result<Program> {
        let site = Site::caller();
        let results = results.into_iter().map(|result| self.operand(result.as_ref(), site));
        let recording = results.collect::<Checked<_>>().and_then(|results| self.lock().returning(results, site));
        Ok(Program::built(recording?))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Recording> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn handle(&self, node: usize) -> Handle {
        Handle { graph: self.clone(), node }
    }

    fn tensor(&self, node: Checked<usize>) -> Tensor {
        node.map_or_else(Tensor::poisoned, |node| Tensor(Repr::Node(self.handle(node))))
    }

    pub(crate) fn node_of(&self, Handle { graph, node }: &Handle, site: Site) -> Checked<usize> {
        match Arc::ptr_eq(&graph.0, &self.0) {
            true => Ok(*node),
            false => Err(mistake(site, format!("this uses a value of another graph, {}", graph.lock().name))),
        }
    }

    fn operand(&self, tensor: &Tensor, site: Site) -> Checked<usize> {
        match &tensor.0 {
            Repr::Node(handle) => self.node_of(handle, site),
            Repr::Poisoned(mistake) => Err(mistake.clone()),
            Repr::Stored(_) | Repr::Traced(..) => Err(self.refuse(site)),
        }
    }

    /// The mistake of using a value that belongs to no graph.
    pub(crate) fn refuse(&self, site: Site) -> Arc<Diagnostic> {
        let name = self.lock().name.clone();
        mistake(site, format!("this uses a value from outside the graph {name}: make it an argument or a constant"))
    }

    /// A constant from the bytes of all its elements.
    #[track_caller]
    pub(crate) fn literal(&self, dtype: DType, shape: &[usize], data: Vec<u8>) -> Tensor {
        let ty = TensorType { dtype, dims: shape.iter().map(|&size| Some(size as i64)).collect() };
        self.record(Kind::Constant { ty, data }, &[], &[], Site::caller())
    }

    pub(crate) fn record(&self, kind: Kind, tensors: &[&Tensor], sizes: &[Dim], site: Site) -> Tensor {
        let record = || {
            let tensors = tensors.iter().map(|tensor| self.operand(tensor, site)).collect::<Checked<_>>()?;
            let sizes = sizes.iter().map(|size| size.node_in(self, site)).collect::<Checked<_>>()?;
            self.lock().add(Node::Op { kind, tensors, sizes }, site)
        };
        self.tensor(record())
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Graph({})", self.lock().name)
    }
}
