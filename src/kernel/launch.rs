//! A call of a kernel: its arguments, and the search for a variant that is compiled for them.

use std::collections::HashMap;
use std::panic::Location;
use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use sateen_passes::gpu::MAX_THREADS;
use sateen_passes::target::Target;

use super::parameters::{MAX_GRID, Parameters, bits_of};
use super::recorder::{Recorder, mistake, record_at};
use super::recording::{ALIGNMENT, Recording, Region, ScalarKind, Signature, Site, TensorKind};
use crate::runtime::Stream;
use crate::{Array, Compiler, DType, Device, Element, Error, Executable, Program, Result};

/// What can be passed for an [`In`](super::In): a contiguous `&Array`.
#[derive(Debug)]
pub struct Input<'a>(&'a Array);

/// What can be passed for an [`Out`](super::Out): a contiguous `&Array` that overlaps no other argument.
#[derive(Debug)]
pub struct Output<'a>(&'a Array);

impl<'a> From<&'a Array> for Input<'a> {
    fn from(array: &'a Array) -> Self {
        Self(array)
    }
}

impl<'a> From<&'a Array> for Output<'a> {
    fn from(array: &'a Array) -> Self {
        Self(array)
    }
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
        let loaded = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let mut variants = loaded.get(key)?.iter();
        variants.find(|(own, executable)| own.accepts(given) && executable.device() == device).map(|it| it.1.clone())
    }

    fn insert(&self, key: Key, signature: Signature, executable: Arc<Executable>) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).entry(key).or_default().push((signature, executable));
    }
}

/// A kernel with its arguments, ready to [`run`](Launch::run) on their device.
#[derive(Debug)]
#[must_use = "a kernel does nothing until `run` is called"]
pub struct Launch<'a> {
    name: &'static str,
    body: fn(&mut Parameters),
    /// Where the kernel is defined.
    site: Site,
    is_tiled: bool,
    /// Each tensor, and whether it is written.
    tensors: Vec<(&'a Array, bool)>,
    scalars: Vec<ScalarKind>,
    grid: Option<[usize; 3]>,
    block: Option<[usize; 3]>,
    stream: Option<&'a Stream>,
    compiler: Option<&'a Compiler>,
}

impl<'a> Launch<'a> {
    /// A tile kernel with no arguments yet. `body` runs only when a new variant is needed.
    #[track_caller]
    pub fn tile(name: &'static str, body: fn(&mut Parameters)) -> Self {
        let (tensors, scalars, grid, block, stream, compiler) = Default::default();
        Self { name, body, site: Location::caller(), is_tiled: true, tensors, scalars, grid, block, stream, compiler }
    }

    /// The same for a thread kernel, which needs a [`grid`](Launch::grid) and a [`block`](Launch::block).
    #[track_caller]
    pub fn thread(name: &'static str, body: fn(&mut Parameters)) -> Self {
        Self { is_tiled: false, ..Self::tile(name, body) }
    }

    /// Passes the next tensor, to be read.
    pub fn input(mut self, input: impl Into<Input<'a>>) -> Self {
        self.tensors.push((input.into().0, false));
        self
    }

    /// Passes the next tensor, to be written.
    pub fn output(mut self, output: impl Into<Output<'a>>) -> Self {
        self.tensors.push((output.into().0, true));
        self
    }

    /// Passes the next scalar.
    pub fn scalar<T: Element>(mut self, scalar: T) -> Self {
        self.scalars.push(ScalarKind { dtype: T::DTYPE, bits: Some(bits_of(scalar)) });
        self
    }

    /// The blocks along x, y and z: fewer than 2^31 in all.
    pub fn grid(self, blocks: [usize; 3]) -> Self {
        Self { grid: Some(blocks), ..self }
    }

    /// The threads of a block along x, y and z: from 1 to 1024 in all.
    pub fn block(self, threads: [usize; 3]) -> Self {
        Self { block: Some(threads), ..self }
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
    #[track_caller]
    pub fn run(self) -> Result<()> {
        static SHARED: LazyLock<Compiler> = LazyLock::new(Compiler::new);
        let (site, compiler) = (Location::caller(), self.compiler.unwrap_or(&SHARED));
        let (key, given) = (self.key(site)?, self.signature());
        let device = self.stream.map(Stream::device).or_else(|| Some(self.tensors.first()?.0.device()));
        let device = device.ok_or_else(|| self.misuse(site, "has no tensor, so it needs a stream"))?;
        let executable = match compiler.loaded().find(&key, &given, &device) {
            Some(executable) => executable,
            None => {
                let recording = Arc::new(self.record(site, given.clone(), device.target())?);
                let executable = Arc::new(compiler.compile(&Program::kernel(recording.clone()), &device)?);
                compiler.loaded().insert(key, recording.signature.clone(), executable.clone());
                executable
            }
        };
        let arrays: Vec<_> = self.tensors.iter().map(|tensor| tensor.0).collect();
        let scalars: Vec<_> = given.scalars.iter().filter_map(|scalar| scalar.bits).collect();
        executable.launch(self.stream.unwrap_or(device.stream()), &arrays, &scalars).map_err(|error| match error {
            crate::runtime::Error::Invalid(why) => mistake(site, why).into(),
            error => error.into(),
        })
    }

    /// The variant that these arguments would get on `target`, for [`Compiler::emit`] and [`Compiler::binaries`].
    #[track_caller]
    pub fn program(&self, target: &str) -> Result<Program> {
        Ok(Program::kernel(Arc::new(self.record(Location::caller(), self.signature(), target)?)))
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

    fn signature(&self) -> Signature {
        let tensor = |&(array, is_written): &(&Array, bool)| TensorKind {
            dtype: array.dtype(),
            dims: array.shape().iter().map(|&size| Some(size as i64)).collect(),
            is_aligned: array.address().is_multiple_of(ALIGNMENT as u64),
            is_written,
        };
        let grid =
            self.grid.into_iter().flatten().map(|size| ScalarKind { dtype: DType::I64, bits: Some(size as i64) });
        Signature {
            tensors: self.tensors.iter().map(tensor).collect(),
            scalars: grid.chain(self.scalars.clone()).collect(),
        }
    }

    fn record(&self, site: Site, given: Signature, target: &str) -> Result<Recording> {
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
