//! One run of a function's Rust code on stand-ins for its arguments.
//!
//! A trace belongs to its thread. Ops go to its open graph until a break, which runs that graph and gives every tensor
//! that the code still holds its elements. Such a tensor, like an argument or a captured one, becomes an argument of a
//! later graph when that first uses it.

mod ops;

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use sateen_dialects::graph::{self, TensorType};
use sateen_dialects::size::Size;

pub(crate) use self::ops::Lifted;
use super::guards::{Guard, Guards, size, stored};
use super::piece::{Owner, Piece, Session, Source};
use super::sizes::{Relation, Sizes};
use super::values::{Leaf, Leaves, StandIns};
use crate::graph::{Checked, Recording, Site, blame, mistake};
use crate::tensor::{Repr, random};
use crate::{Array, Device, Diagnostic, Dim, Error, Program, Result, Scalar, Tensor};

/// Tells a trace from every other, on any thread.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct TraceId(u64);

/// A tensor of a trace.
pub(crate) struct Traced {
    pub trace: TraceId,
    pub device: Device,
    /// Its sizes are expressions in the trace's symbols.
    pub ty: graph::Tensor,
    place: Place,
}

enum Place {
    /// A node of the open graph until that has run.
    Node(usize, OnceLock<Checked<Array>>),
    Given(Source, Array),
}

impl Traced {
    /// The same tensor with its elements in `array`, which is on another device.
    pub fn moved(&self, array: Array) -> Self {
        let (device, place) = (array.device(), Place::Given(Source::Earlier(array.clone()), array));
        Self { trace: self.trace, device, ty: self.ty.clone(), place }
    }
}

/// The graph that ops are being added to.
struct Open {
    recording: Recording,
    /// Settled by the first op.
    device: Option<Device>,
    arguments: Vec<(Source, Array)>,
    /// The node of each tensor that is an argument, by its address, which the tensor keeps from being reused.
    lifted: HashMap<usize, (Tensor, usize)>,
    /// A node and an axis that have this size.
    axes: HashMap<Size, (usize, usize)>,
    /// The node of each size that has one.
    sizes: HashMap<Size, usize>,
    made: Vec<Weak<Traced>>,
}

impl Open {
    fn new(session: &Session) -> Self {
        let (device, arguments, lifted, axes, sizes, made) = Default::default();
        Self {
            recording: Recording::new(session.name.clone(), session.site),
            device,
            arguments,
            lifted,
            axes,
            sizes,
            made,
        }
    }
}

/// Where the value of a symbol comes from.
#[derive(Clone)]
enum Origin {
    /// An axis of this argument.
    Tensor(Tensor),
    /// The leaf with this position, which is a size.
    Size(usize),
}

pub(crate) struct Trace {
    pub id: TraceId,
    pub sizes: Sizes,
    session: Session,
    open: Open,
    /// The argument behind each symbol.
    origins: Vec<Origin>,
    /// The stand-in of each scalar that the open graph uses.
    scalars: HashMap<usize, Tensor>,
    seeds: usize,
    graphs: usize,
    breaks: Vec<(Site, &'static str)>,
    /// The graphs that have run, if they are to be explained.
    kept: Option<Vec<Piece>>,
    /// What fails the call, even if the code went on.
    failure: Option<Error>,
}

/// What is left to do when a trace's code has returned.
pub(super) struct Finished {
    pub last: Option<Piece>,
    /// Where each tensor of the result comes from.
    pub outputs: Vec<Source>,
    pub seeds: usize,
    pub relations: Vec<Relation>,
    pub breaks: Vec<(Site, &'static str)>,
    pub kept: Vec<Piece>,
}

thread_local! {
    static TRACE: Cell<Option<Box<Trace>>> = const { Cell::new(None) };
}

fn swap(trace: Option<Box<Trace>>) -> Option<Box<Trace>> {
    TRACE.try_with(|slot| slot.replace(trace)).ok().flatten()
}

/// Holds a trace, or none, that is the thread's again afterwards.
struct Restore(Option<Box<Trace>>);

impl Drop for Restore {
    fn drop(&mut self) {
        swap(self.0.take());
    }
}

/// Whether this thread is tracing.
#[inline]
pub(crate) fn is_active() -> bool {
    Restore(swap(None)).0.is_some()
}

/// The mistake of using a trace's value anywhere else.
pub(crate) fn escaped(site: Site) -> Arc<Diagnostic> {
    mistake(site, "this uses a value of a trace that has ended or is another thread's: return it, or read it there")
}

/// Runs `work` on this thread's trace. Meanwhile the thread has none, so a backend may use tensors.
pub(crate) fn within<T>(site: Site, work: impl FnOnce(&mut Trace) -> Checked<T>) -> Checked<T> {
    let mut held = Restore(swap(None));
    let trace = held.0.as_mut().ok_or_else(|| escaped(site))?;
    // The code may notice a mistake and carry on, down a path that other sizes would not take.
    work(trace).inspect_err(|_| trace.sizes.specialize_all())
}

/// Ends the open graph, if this thread is tracing.
pub(crate) fn interrupt(cause: &'static str, site: Site) {
    if is_active() {
        // The trace keeps a failure for the call to report.
        _ = within(site, |trace| trace.interrupt(cause, site));
    }
}

/// Inside [`jit`](crate::jit()), ends a graph and starts another. Elsewhere it does nothing.
///
/// A function with a break runs its Rust code on every call. Its graphs still compile only once.
#[track_caller]
pub fn graph_break() {
    interrupt("graph_break", Site::caller());
}

impl Trace {
    /// A trace of a call whose arguments meet `guards`, and the stand-ins for them.
    pub(super) fn new(session: &Session, guards: &Guards, leaves: &Leaves, explains: bool) -> (Box<Self>, StandIns) {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = TraceId(NEXT.fetch_add(1, Ordering::Relaxed));
        let (mut sizes, mut origins, mut tensors, mut scalars) = (Sizes::default(), vec![], vec![], vec![]);
        let mut dims = vec![];
        for (position, (guard, leaf)) in guards.leaves.iter().zip(&leaves.all).enumerate() {
            if let (Guard::Tensor { dtype, sizes: dims, .. }, Some(given)) = (guard, stored(leaves, position)) {
                let ty = TensorType { dtype: *dtype, dims: dims.iter().map(|dim| dim.map(|it| it as i64)).collect() };
                let ty = graph::Tensor::new(&ty, |axis| sizes.symbol(given.array.shape()[axis]));
                let place = Place::Given(Source::Leaf(position), given.array.clone());
                let traced = Traced { trace: id, device: given.device.clone(), ty, place };
                let tensor = Tensor(Repr::Traced(Arc::new(traced)));
                origins.extend(dims.iter().filter(|dim| dim.is_none()).map(|_| Origin::Tensor(tensor.clone())));
                tensors.push(tensor);
            } else if let Leaf::Scalar(scalar) = leaf {
                scalars.push(Scalar { origin: Some((id, position)), ..**scalar });
            } else if let Some(size) = size(leaves, position) {
                dims.push(Dim::traced(id, sizes.symbol(size)));
                origins.push(Origin::Size(position));
            }
        }
        let stand_ins =
            StandIns { tensors: tensors.into_iter(), scalars: scalars.into_iter(), sizes: dims.into_iter() };
        let (scalars, seeds, graphs, breaks, failure) = Default::default();
        let (open, session, kept) = (Open::new(session), session.clone(), explains.then(Vec::new));
        (Box::new(Self { id, sizes, session, open, origins, scalars, seeds, graphs, breaks, kept, failure }), stand_ins)
    }

    /// Runs `code` with this as the thread's trace, under the session's config.
    pub(super) fn run<T>(self: Box<Self>, code: impl FnOnce() -> T) -> (Box<Self>, T) {
        let _scope = self.session.settings.clone().enter();
        let _outer = Restore(swap(Some(self)));
        let returned = code();
        (swap(None).expect("whoever borrows the trace puts it back"), returned)
    }

    pub(super) fn has_broken(&self) -> bool {
        !self.breaks.is_empty()
    }

    pub(super) fn take_failure(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Closes the last graph, given the tensors that the code returned.
    pub(super) fn finish(mut self: Box<Self>, returned: &Leaves, site: Site) -> Result<Finished> {
        let (mut results, mut outputs, mut positions) = (Vec::new(), Vec::new(), HashMap::new());
        for tensor in returned.tensors() {
            outputs.push(match self.locate(tensor, site)? {
                Located::Given(source, _) => source,
                Located::Node(node) => Source::Result(*positions.entry(node).or_insert_with(|| {
                    results.push(node);
                    results.len() - 1
                })),
            });
        }
        let last = self.close(results);
        let Self { sizes, seeds, breaks, kept, .. } = *self;
        Ok(Finished { last, outputs, seeds, relations: sizes.relations, breaks, kept: kept.unwrap_or_default() })
    }

    fn locate(&self, tensor: &Tensor, site: Site) -> Checked<Located> {
        match &tensor.0 {
            Repr::Traced(traced) if traced.trace == self.id => Ok(match &traced.place {
                Place::Given(source, array) => Located::Given(source.clone(), array.clone()),
                Place::Node(node, elements) => match elements.get().cloned().transpose()? {
                    Some(array) => Located::Given(Source::Earlier(array.clone()), array),
                    None => Located::Node(*node),
                },
            }),
            _ => {
                let array = tensor.stored(site)?.array.clone();
                let owner = match &tensor.0 {
                    Repr::Stored(stored) => {
                        Some(Owner { tensor: Arc::downgrade(stored), is_from_trace: stored.is_from_trace })
                    }
                    _ => None,
                };
                Ok(Located::Given(Source::Weight(array.clone(), owner), array))
            }
        }
    }

    /// The open graph with these nodes as its first results, unless it has nothing to do. Another is open afterwards.
    fn close(&mut self, mut results: Vec<usize>) -> Option<Piece> {
        let Open { recording, device, arguments, .. } = std::mem::replace(&mut self.open, Open::new(&self.session));
        self.scalars.clear();
        if !self.session.settings.config.dead_code_elimination {
            results.extend(recording.dead_ends(&results));
        }
        let device = device.filter(|_| !results.is_empty())?;
        let (mut recording, arguments) = recording.extract(&results, arguments, |(source, _)| match *source {
            Source::Leaf(leaf) => (0, leaf),
            Source::Result(_) | Source::Earlier(_) => (1, 0),
            Source::Weight(..) => (2, 0),
            Source::Seed(seed) => (3, seed),
        });
        recording.donate_overwritten();
        let (sources, arrays) = arguments.into_iter().unzip();
        self.graphs += 1;
        Some(Piece { program: Program::built(recording), device, sources, arrays, ordinal: self.graphs - 1 })
    }

    /// Runs the open graph, for every tensor of it that is still held.
    fn interrupt(&mut self, cause: &'static str, site: Site) -> Checked<()> {
        let Session { fullgraph, settings, name, .. } = &self.session;
        if *fullgraph {
            let forbidden = mistake(site, format!("{cause} breaks the graph of {name}, which fullgraph forbids"));
            self.failure.get_or_insert_with(|| forbidden.clone().into());
            return Err(forbidden);
        }
        if !self.breaks.contains(&(site, cause)) {
            self.breaks.push((site, cause));
            if settings.config.verbose {
                settings.config.log(format_args!("{}: {cause} breaks the graph of {name}", site.position()));
            }
        }
        let held: Vec<_> = self.open.made.iter().filter_map(Weak::upgrade).collect();
        let held = held.iter().filter_map(|traced| match &traced.place {
            Place::Node(node, elements) => Some((*node, elements)),
            Place::Given(..) => None,
        });
        let Some(piece) = self.close(held.clone().map(|(node, _)| node).collect()) else { return Ok(()) };
        let config = &self.session.settings.config;
        let results = self.session.compiled(&piece).and_then(|compiled| piece.run(compiled.as_deref(), config));
        self.kept.iter_mut().for_each(|kept| kept.push(piece.clone()));
        let results = results.map_err(|error| {
            let mistake = blame(site, &error);
            self.failure.get_or_insert(error);
            mistake
        });
        for (position, (_, elements)) in held.enumerate() {
            _ = elements.set(results.as_ref().map(|results| results[position].clone()).map_err(Arc::clone));
        }
        results.map(drop)
    }

    /// The elements of `tensor`. Even a captured one breaks the graph, since it may be written to before the next call.
    pub fn read(&mut self, tensor: &Tensor, site: Site) -> Checked<Array> {
        self.locate(tensor, site)?;
        self.interrupt("reading a tensor", site)?;
        match self.locate(tensor, site)? {
            Located::Given(_, array) => Ok(array),
            Located::Node(_) => unreachable!("a break gives every tensor that is held its elements"),
        }
    }

    /// Makes `device` that of the open graph.
    pub fn enter(&mut self, device: &Device, site: Site) -> Checked<()> {
        if self.open.device.as_ref().is_some_and(|current| current != device) {
            self.interrupt("an op on another device", site)?;
        }
        self.open.device.get_or_insert_with(|| device.clone());
        Ok(())
    }

    fn given(&self, source: Source, array: Array, dims: Vec<graph::Dim>) -> Tensor {
        let ty = graph::Tensor { dtype: array.dtype(), dims };
        let traced = Traced { trace: self.id, device: array.device(), ty, place: Place::Given(source, array) };
        Tensor(Repr::Traced(Arc::new(traced)))
    }

    /// A new seed, which each call draws again.
    pub fn seed(&mut self, device: &Device, site: Site) -> Checked<Tensor> {
        self.enter(device, site)?;
        let seed = random::draw(device).map_err(|error| blame(site, &error))?;
        self.seeds += 1;
        Ok(self.given(Source::Seed(self.seeds - 1), seed, vec![]))
    }

    /// A scalar argument, as a tensor on `device`.
    pub fn scalar(&mut self, scalar: Scalar, device: &Device, site: Site) -> Checked<Tensor> {
        let (_, leaf) = scalar.origin.filter(|(trace, _)| *trace == self.id).ok_or_else(|| escaped(site))?;
        self.enter(device, site)?;
        if !self.scalars.contains_key(&leaf) {
            let array = scalar.upload(device).map_err(|error| blame(site, &error))?;
            self.scalars.insert(leaf, self.given(Source::Leaf(leaf), array, vec![]));
        }
        Ok(self.scalars[&leaf].clone())
    }
}

/// Where a tensor is to be had. None is ever stored, so its size costs nothing.
#[allow(clippy::large_enum_variant)]
enum Located {
    Node(usize),
    Given(Source, Array),
}
