//! A call of a kernel: its arguments, and the search for a variant that is compiled for them.

use std::collections::HashMap;
use std::panic::Location;
use std::sync::Arc;

use sateen_passes::gpu::MAX_THREADS;
use sateen_passes::target::Target;
use sateen_runtime::sync::{Lazy, RwLock};

use super::call::KernelCall;
use super::detached::Detached;
use super::parameters::{MAX_GRID, Parameters, bits_of};
use super::recorder::{Recorder, mistake, record_at};
use super::recording::{ALIGNMENT, Op, Recording, Region, ScalarKind, Signature, Site, Step, TensorKind};
use crate::jit::trace;
use crate::runtime::Stream;
use crate::{Array, Compiler, DType, Device, Element, Error, Executable, Program, Result, Tensor, graph};

/// What can be passed for an [`In`](super::In): a contiguous `&Array`, or a `&Tensor`.
#[derive(Debug)]
pub struct Input<'a>(Operand<'a>);

/// What can be passed for an [`Out`](super::Out): a contiguous `&Array` that overlaps no other argument, which is
/// written in place, or a `&mut Tensor`, which is replaced with a copy that the kernel has written to.
#[derive(Debug)]
pub struct Output<'a>(Operand<'a>);

#[derive(Debug)]
enum Operand<'a> {
    Array { array: &'a Array, is_written: bool },
    Tensor(&'a Tensor),
    Replaced(&'a mut Tensor),
}

impl<'a> From<&'a Array> for Input<'a> {
    fn from(array: &'a Array) -> Self {
        Self(Operand::Array { array, is_written: false })
    }
}

impl<'a> From<&'a Tensor> for Input<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self(Operand::Tensor(tensor))
    }
}

impl<'a> From<&'a Array> for Output<'a> {
    fn from(array: &'a Array) -> Self {
        Self(Operand::Array { array, is_written: true })
    }
}

impl<'a> From<&'a mut Tensor> for Output<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        Self(Operand::Replaced(tensor))
    }
}

impl Operand<'_> {
    /// The memory that the kernel gets, and whether it writes there.
    #[track_caller]
    fn array(&self) -> Result<(Array, bool)> {
        match self {
            &Self::Array { array, is_written } => Ok((array.clone(), is_written)),
            Self::Tensor(tensor) => private_copy(tensor.array()?, false),
            Self::Replaced(tensor) => private_copy(tensor.array()?, true),
        }
    }

    /// The same as a value of a graph, unless it is written in place.
    fn tensor(&self) -> Option<(Tensor, bool)> {
        match self {
            &Self::Array { array, is_written } => (!is_written).then(|| (array.clone().into(), false)),
            Self::Tensor(tensor) => Some((Tensor::clone(tensor), false)),
            Self::Replaced(tensor) => Some((Tensor::clone(tensor), true)),
        }
    }
}

/// A tensor's elements where a kernel can use them without anyone seeing a change, and `is_written`.
pub(super) fn private_copy(array: Array, is_written: bool) -> Result<(Array, bool)> {
    let is_usable = !is_written && array.is_contiguous() && is_aligned(&array);
    Ok((if is_usable { array } else { array.copy()? }, is_written))
}

fn is_aligned(array: &Array) -> bool {
    array.address().is_multiple_of(ALIGNMENT as u64)
}

/// All that tells two recordings apart, besides their arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Key {
    body: usize,
    site: Site,
    /// A thread kernel's block, and how many axes its grid has.
    threads: Option<([usize; 3], usize)>,
}

/// The variants of hand-written kernels that a compiler has put on devices.
#[derive(Default)]
pub(crate) struct Loaded(RwLock<HashMap<Key, Vec<Variant>>>);

type Variant = (Signature, Arc<Executable>);

impl Loaded {
    fn find(&self, key: &Key, given: &Signature, device: &Device) -> Option<Arc<Executable>> {
        let loaded = self.0.read();
        let mut variants = loaded.get(key)?.iter();
        variants.find(|(own, executable)| own.accepts(given) && executable.device() == device).map(|it| it.1.clone())
    }

    fn insert(&self, key: Key, signature: Signature, executable: Arc<Executable>) {
        self.0.write().entry(key).or_default().push((signature, executable));
    }
}

/// A launch without its tensors.
#[derive(Clone, Debug)]
pub(super) struct Invocation {
    pub name: &'static str,
    body: fn(&mut Parameters),
    /// Where the kernel is defined.
    site: Site,
    is_tiled: bool,
    scalars: Vec<ScalarKind>,
    grid: Option<[usize; 3]>,
    block: Option<[usize; 3]>,
}

impl PartialEq for Invocation {
    fn eq(&self, other: &Self) -> bool {
        let Self { name, body, site, is_tiled, scalars, grid, block } = self;
        std::ptr::fn_addr_eq(*body, other.body)
            && (*name, *site, *is_tiled) == (other.name, other.site, other.is_tiled)
            && (scalars, grid, block) == (&other.scalars, &other.grid, &other.block)
    }
}

/// A kernel with its arguments, ready to [`run`](Launch::run) on their device.
#[derive(Debug)]
#[must_use = "a kernel does nothing until `run` is called"]
pub struct Launch<'a> {
    invocation: Invocation,
    operands: Vec<Operand<'a>>,
    stream: Option<&'a Stream>,
    compiler: Option<&'a Compiler>,
}

impl<'a> Launch<'a> {
    /// A tile kernel with no arguments yet. `body` runs only when a new variant is needed, or `jit` traces the launch.
    #[track_caller]
    pub fn tile(name: &'static str, body: fn(&mut Parameters)) -> Self {
        let site = Location::caller();
        let invocation = Invocation { name, body, site, is_tiled: true, scalars: vec![], grid: None, block: None };
        Self { invocation, operands: vec![], stream: None, compiler: None }
    }

    /// The same for a thread kernel, which needs a [`grid`](Launch::grid) and a [`block`](Launch::block).
    #[track_caller]
    pub fn thread(name: &'static str, body: fn(&mut Parameters)) -> Self {
        let mut launch = Self::tile(name, body);
        launch.invocation.is_tiled = false;
        launch
    }

    /// Passes the next tensor, to be read.
    pub fn input(mut self, input: impl Into<Input<'a>>) -> Self {
        self.operands.push(input.into().0);
        self
    }

    /// Passes the next tensor, to be written.
    pub fn output(mut self, output: impl Into<Output<'a>>) -> Self {
        self.operands.push(output.into().0);
        self
    }

    /// Passes the next scalar.
    pub fn scalar<T: Element>(mut self, scalar: T) -> Self {
        self.invocation.scalars.push(ScalarKind { dtype: T::DTYPE, bits: Some(bits_of(scalar)) });
        self
    }

    /// The blocks along x, y and z: fewer than 2^31 in all.
    pub fn grid(mut self, blocks: [usize; 3]) -> Self {
        self.invocation.grid = Some(blocks);
        self
    }

    /// The threads of a block along x, y and z: from 1 to 1024 in all.
    pub fn block(mut self, threads: [usize; 3]) -> Self {
        self.invocation.block = Some(threads);
        self
    }

    /// Runs on `stream` instead of the device's own.
    pub fn stream(self, stream: &'a Stream) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// Compiles with `compiler`, which also keeps the kernel loaded, instead of one that the process shares.
    pub fn compiler(self, compiler: &'a Compiler) -> Self {
        Self { compiler: Some(compiler), ..self }
    }

    /// Compiles the kernel if these arguments need a new variant, and runs it. On a GPU this returns once it is queued.
    ///
    /// Inside [`jit`](crate::jit()) it becomes a node of the graph, which `jit`'s backend compiles. It breaks the graph
    /// instead if it writes an `Array` or has a stream.
    #[track_caller]
    pub fn run(self) -> Result<()> {
        let (site, at) = (Location::caller(), graph::Site::caller());
        let written = match self.traced(site, at)? {
            Some(written) => written,
            None => {
                let arrays = self.arrays()?;
                self.invocation.run(site, &arrays, self.stream, self.compiler)?;
                let replaced = arrays.into_iter().zip(&self.operands).filter(|it| matches!(it.1, Operand::Replaced(_)));
                replaced.map(|((array, _), _)| array.into()).collect()
            }
        };
        let places = self
            .operands
            .into_iter()
            .filter_map(|it| if let Operand::Replaced(place) = it { Some(place) } else { None });
        places.zip(written).for_each(|(place, tensor)| *place = tensor);
        Ok(())
    }

    /// The variant that these arguments would get on `target`, for [`Compiler::emit`] and [`Compiler::binaries`].
    #[track_caller]
    pub fn program(&self, target: &str) -> Result<Program> {
        let given = self.invocation.signature(kinds(&self.arrays()?));
        Ok(Program::kernel(Arc::new(self.invocation.record(Location::caller(), given, target)?)))
    }

    /// The launch without its tensors, and those.
    #[track_caller]
    pub(crate) fn detach(&self, site: Site) -> Result<(Detached, Vec<(Array, bool)>)> {
        Ok((Detached::new(self.invocation.clone(), site), self.arrays()?))
    }

    #[track_caller]
    fn arrays(&self) -> Result<Vec<(Array, bool)>> {
        let mut arrays = Vec::with_capacity(self.operands.len());
        for operand in &self.operands {
            arrays.push(operand.array()?);
        }
        Ok(arrays)
    }

    /// What the kernel makes of the tensors that it writes, if this thread is tracing and a graph can hold the launch.
    fn traced(&self, site: Site, at: graph::Site) -> Result<Option<Vec<Tensor>>> {
        if !trace::is_active() {
            return Ok(None);
        }
        let cause = match self.operands.iter().map(Operand::tensor).collect::<Option<Vec<_>>>() {
            _ if self.stream.is_some() => "a kernel on a stream of its own",
            Some(tensors) if tensors.iter().any(|tensor| tensor.1) => {
                return Ok(Some(KernelCall::request(&self.invocation, &tensors, (site, at))?));
            }
            _ => "a kernel whose outputs are not tensors",
        };
        trace::interrupt(cause, at);
        Ok(None)
    }
}

pub(super) fn kinds(arrays: &[(Array, bool)]) -> Vec<TensorKind> {
    let kind = |&(ref array, is_written): &(Array, bool)| TensorKind {
        dtype: array.dtype(),
        dims: array.shape().iter().map(|&size| Some(size as i64)).collect(),
        is_aligned: is_aligned(array),
        is_written,
    };
    arrays.iter().map(kind).collect()
}

impl Invocation {
    /// Runs on these arrays, each with whether it is written. `site` takes the blame for mistakes.
    pub fn run(
        &self,
        site: Site,
        arrays: &[(Array, bool)],
        stream: Option<&Stream>,
        compiler: Option<&Compiler>,
    ) -> Result<()> {
        static SHARED: Lazy<Compiler> = Lazy::new(Compiler::new);
        let (key, given, compiler) = (self.key(site)?, self.signature(kinds(arrays)), compiler.unwrap_or(&SHARED));
        let device = stream.map(Stream::device).or_else(|| Some(arrays.first()?.0.device()));
        let device = device.ok_or_else(|| self.misuse(site, "has no tensor, so it needs a stream"))?;
        let executable = match compiler.loaded().find(&key, &given, &device) {
            Some(executable) => executable,
            None => {
                let recording = Arc::new(self.record_for(site, given.clone(), &device)?);
                let executable = Arc::new(compiler.compile(&Program::kernel(recording.clone()), &device)?);
                compiler.loaded().insert(key, recording.signature.clone(), executable.clone());
                executable
            }
        };
        let arrays: Vec<_> = arrays.iter().map(|(array, _)| array).collect();
        executable.launch(stream.unwrap_or(device.stream()), &arrays, &self.words()).map_err(|error| match error {
            crate::runtime::Error::Invalid(why) => mistake(site, why).into(),
            error => error.into(),
        })
    }

    /// The grid, and then the kernel's own scalars.
    fn scalars(&self) -> impl Iterator<Item = ScalarKind> {
        let size = |size: usize| ScalarKind { dtype: DType::I64, bits: Some(size as i64) };
        self.grid.into_iter().flatten().map(size).chain(self.scalars.iter().copied())
    }

    /// The scalars as a plan takes them.
    pub fn words(&self) -> Vec<i64> {
        self.scalars().filter_map(|scalar| scalar.bits).collect()
    }

    pub fn signature(&self, tensors: Vec<TensorKind>) -> Signature {
        Signature { tensors, scalars: self.scalars().collect() }
    }

    fn misuse(&self, site: Site, why: &str) -> Error {
        mistake(site, format!("{} {why}", self.name)).into()
    }

    fn key(&self, site: Site) -> Result<Key> {
        let count = |sizes: [usize; 3]| sizes.into_iter().fold(1, usize::saturating_mul);
        let threads = match (self.is_tiled, self.grid, self.block) {
            (true, None, None) => Ok(None),
            (true, ..) => Err("is a tile kernel, whose grid comes from its parallel loops".into()),
            (false, _, Some(block)) if !(1..=MAX_THREADS as usize).contains(&count(block)) => {
                Err(format!("has a block of {block:?}, but a block has from 1 to {MAX_THREADS} threads"))
            }
            (false, Some(grid), _) if count(grid.map(|size| size.max(1))) > MAX_GRID as usize => {
                Err(format!("has a grid of {grid:?}, but a grid has at most {MAX_GRID} blocks"))
            }
            (false, Some(grid), Some(block)) => {
                Ok(Some((block, 1 + grid.iter().rposition(|&size| size != 1).unwrap_or(0))))
            }
            (false, ..) => Err("is a thread kernel, so its launch needs a grid and a block".into()),
        };
        Ok(Key { body: self.body as usize, site: self.site, threads: threads.map_err(|why| self.misuse(site, &why))? })
    }

    /// Records for a device. Only the simulator can say which instruction was at fault, so only it gets a line table.
    pub fn record_for(&self, site: Site, given: Signature, device: &Device) -> Result<Recording> {
        let mut recording = self.record(site, given, device.target())?;
        if sateen_sim::is_simulated(device) {
            let step = Step { op: Op::KeepLines, operands: vec![], results: vec![], regions: vec![], site: self.site };
            recording.body.steps.push(step);
        }
        Ok(recording)
    }

    pub fn record(&self, site: Site, given: Signature, target: &str) -> Result<Recording> {
        let (target, threads) = (Target::named(target).map_err(Error::Invalid)?, self.key(site)?.threads);
        if threads.is_some() && !target.has_subgroups() {
            return Err(self.misuse(site, "is a thread kernel, which needs a GPU or the simulator, such as sim:sm_80"));
        }
        let empty = Recording {
            name: self.name,
            site: self.site,
            target,
            block: threads.map(|(block, _)| block.map(|size| size as i64)),
            signature: Signature::default(),
            names: vec![],
            grid: vec![],
            shared_bytes: 0,
            row_alignment: target.vector_bytes,
            vector_tile: None,
            matrix_tile: None,
            types: vec![],
            body: Region::default(),
        };
        Ok(Recorder::run(empty, given, site, || {
            record_at(self.site, |r| threads.map_or(Ok(()), |(_, rank)| r.take_grid(rank)));
            (self.body)(&mut Parameters(()));
            record_at(site, Recorder::check_all_taken);
        })?)
    }
}
