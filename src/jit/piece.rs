//! A graph that a trace has finished: compiling it through a backend, finding it again, and running it.
//!
//! No weight is ever bound to an executable. Each is passed with the call, and the runtime redoes what was derived from
//! it whenever it is other memory or has been written to.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use sateen_runtime::sync::{Mutex, RwLock};

use super::config::Settings;
use super::{Config, verify};
use crate::graph::{Node, Recording, Site};
use crate::tensor::{Stored, eager};
use crate::{Array, Compiler, Device, Error, Executable, Program, Result};

/// What turns the graphs that `jit` captures into executables. A closure of the same signature is one too.
///
/// A graph's arguments are the tensors and [`Scalar`](crate::Scalar)s that it uses of the function's, then the results
/// of earlier graphs, captured tensors and random seeds.
///
/// ```
/// use std::sync::Arc;
/// use sateen::{Compiler, Device, Program, Tensor, jit};
///
/// let printing = Arc::new(|program: &Program, device: &Device| {
///     println!("{program}");
///     Compiler::new().with_fusion(false).compile(program, device)
/// });
/// let y = jit(|x: &Tensor| x.exp()).backend(printing).call(&Tensor::rand([4], &Device::cpu()))?;
/// # Ok::<(), sateen::Error>(())
/// ```
pub trait Backend: Send + Sync {
    /// An executable on `device` with the arguments and the results of `program`.
    fn compile(&self, program: &Program, device: &Device) -> Result<Executable>;
}

impl Backend for Compiler {
    fn compile(&self, program: &Program, device: &Device) -> Result<Executable> {
        self.compile(program, device)
    }
}

impl<F: Fn(&Program, &Device) -> Result<Executable> + Send + Sync> Backend for F {
    fn compile(&self, program: &Program, device: &Device) -> Result<Executable> {
        self(program, device)
    }
}

/// Where a graph's argument or a function's result comes from.
#[derive(Clone)]
pub(super) enum Source {
    /// The leaf of the call's arguments with this position.
    Leaf(usize),
    /// The graph's result with this position.
    Result(usize),
    /// A result of an earlier graph of the same call.
    Earlier(Array),
    /// A captured tensor, and the user's hold on it if there is one.
    Weight(Array, Option<Owner>),
    /// The call's random seed with this position.
    Seed(usize),
}

/// The user's hold on a captured tensor.
#[derive(Clone)]
pub(crate) struct Owner {
    pub tensor: Weak<Stored>,
    pub is_from_trace: bool,
}

impl Owner {
    /// Whether the traced code made the tensor and let it go, so that it is a constant rather than a weight.
    pub fn is_temporary(&self) -> bool {
        self.is_from_trace && self.tensor.strong_count() == 0
    }
}

/// A graph with the arguments that it has in the call being traced.
#[derive(Clone)]
pub(super) struct Piece {
    pub program: Program,
    pub device: Device,
    pub sources: Vec<Source>,
    pub arrays: Vec<Array>,
    /// How many graphs of the call came before it.
    pub ordinal: usize,
}

impl Piece {
    pub fn recording(&self) -> &Recording {
        self.program.recording().expect("a trace builds its programs")
    }

    pub fn arguments(&self) -> Vec<&Array> {
        self.arrays.iter().collect()
    }

    /// Runs it through `compiled`, or else op by op.
    pub fn run(&self, compiled: Option<&Compiled>, config: &Config) -> Result<Vec<Array>> {
        match compiled {
            Some(compiled) => compiled.run(&self.arguments(), &self.device, config),
            None => self.run_eagerly(),
        }
    }

    fn run_eagerly(&self) -> Result<Vec<Array>> {
        let recording = self.recording();
        let (mut arrays, mut sizes) = (vec![None; recording.nodes.len()], vec![0; recording.nodes.len()]);
        let mut written = HashMap::new();
        let array = |arrays: &[Option<Array>], node: usize| arrays[node].clone().expect("a node uses earlier ones");
        for (position, node) in recording.nodes.iter().enumerate() {
            match node {
                Node::Argument(argument) => arrays[position] = Some(self.arrays[*argument].clone()),
                Node::Op { kind, tensors, sizes: operands } => {
                    let tensors: Vec<_> = tensors.iter().map(|&node| array(&arrays, node)).collect();
                    let operands: Vec<_> = operands.iter().map(|&node| sizes[node]).collect();
                    let (tensors, site): (Vec<_>, _) = (tensors.iter().collect(), recording.sites[position]);
                    arrays[position] = Some(eager::compute(kind, &tensors, &operands, &self.device, site)?);
                }
                Node::Call { kernel, tensors } => {
                    let results = kernel.run(tensors.iter().map(|&node| array(&arrays, node)).collect())?;
                    arrays[position] = Some(results[0].clone());
                    written.insert(position, results);
                }
                Node::Written { call, position: at } => arrays[position] = Some(written[call][*at].clone()),
                Node::Number(number) => sizes[position] = *number,
                Node::Dim { tensor, axis } => sizes[position] = array(&arrays, *tensor).shape()[*axis] as i64,
                Node::Arithmetic(op, x, y) => {
                    sizes[position] = op.checked(sizes[*x], sizes[*y]).map_err(Error::Invalid)?;
                }
            }
        }
        Ok(recording.results.iter().map(|&node| array(&arrays, node)).collect())
    }
}

/// What a backend made of a piece.
pub(super) struct Compiled {
    program: Program,
    pub device: Device,
    pub executable: Executable,
    /// The arguments that it may overwrite.
    pub donated: Vec<usize>,
    ordinal: usize,
}

impl Compiled {
    /// Runs it on the threads of `device`, which may be another CPU device than it was compiled for.
    #[inline]
    pub fn run(&self, arguments: &[&Array], device: &Device, config: &Config) -> Result<Vec<Array>> {
        let results = self.executable.call_on(device.stream(), arguments)?;
        if config.verify_correctness {
            verify::verify(&self.program, arguments, &results, config)?;
        }
        Ok(results)
    }
}

/// The graphs of one entry. Those of a function with breaks are traced again by each call, and found here by content.
#[derive(Default)]
pub(super) struct Pieces {
    known: RwLock<Vec<Arc<Compiled>>>,
    compiling: Mutex<()>,
    has_warned: AtomicBool,
}

/// All that one run of a function's Rust code is compiled with.
#[derive(Clone)]
pub(super) struct Session {
    pub name: String,
    /// Where the wrapper was made.
    pub site: Site,
    pub settings: Arc<Settings>,
    pub backend: Arc<dyn Backend>,
    pub fullgraph: bool,
    pub pieces: Arc<Pieces>,
}

impl Session {
    /// The compiled form of `piece`, or nothing if a limit is reached.
    pub fn compiled(&self, piece: &Piece) -> Result<Option<Arc<Compiled>>> {
        let (Pieces { known, compiling, has_warned }, config) = (&*self.pieces, &self.settings.config);
        let is_same =
            |it: &&Arc<Compiled>| it.device == piece.device && it.program.recording() == Some(piece.recording());
        let find = || known.read().iter().find(is_same).cloned();
        if let Some(compiled) = find() {
            return Ok(Some(compiled));
        }
        let _compiling = compiling.lock();
        if let Some(compiled) = find() {
            return Ok(Some(compiled));
        }
        let versions = known.read().iter().filter(|compiled| compiled.ordinal == piece.ordinal).count();
        let reason = (versions > 0).then(|| format!("graph {} has other ops, numbers or sizes", piece.ordinal));
        if !self.may_compile([versions, known.read().len()], reason, has_warned)? {
            return Ok(None);
        }
        if config.verbose {
            config.log(format_args!("compiling graph {} of {}:\n{}", piece.ordinal, self.name, piece.program));
        }
        let mut program = piece.program.clone();
        program.allows_tf32 = config.allow_tf32;
        let executable = self.backend.compile(&program, &piece.device)?;
        self.check_results(piece.recording(), &executable)?;
        // Kernels compile on first use, which must not be left to a thread that takes this for a hit.
        executable.prepare(&piece.arguments())?;
        let Piece { device, ordinal, .. } = piece.clone();
        let arguments = executable.plan().arguments.iter().enumerate();
        let donated = arguments.filter(|(_, argument)| argument.donated).map(|(position, _)| position).collect();
        let compiled = Arc::new(Compiled { program, device, executable, donated, ordinal });
        known.write().push(compiled.clone());
        Ok(Some(compiled))
    }

    /// Whether a miss is to compile, given how many entries there are for this config and in all, and what failed if
    /// it is not the first.
    pub fn may_compile(&self, counts: [usize; 2], reason: Option<String>, has_warned: &AtomicBool) -> Result<bool> {
        let (name, config) = (&self.name, &self.settings.config);
        if let Some(reason) = &reason {
            if config.error_on_recompile {
                return Err(Error::Recompile { message: format!("{name} would compile again: {reason}") });
            }
            if config.report_guard_failures {
                config.log(format_args!("a guard of {name} failed: {reason}"));
            }
        }
        let limits = [
            ("cache_size_limit", config.cache_size_limit),
            ("accumulated_cache_size_limit", config.accumulated_cache_size_limit),
        ];
        let Some(((key, limit), _)) = limits.into_iter().zip(counts).find(|((_, limit), count)| count >= limit) else {
            return Ok(true);
        };
        let reached = format!("{name} has reached {key} ({limit})");
        let reason = reason.map(|reason| format!(": {reason}")).unwrap_or_default();
        if self.fullgraph {
            return Err(Error::Recompile {
                message: format!("{reached}, and fullgraph forbids running it op by op{reason}"),
            });
        }
        if !has_warned.swap(true, Ordering::Relaxed) {
            config.log(format_args!("warning: {reached}, so its misses run op by op{reason}"));
        }
        Ok(false)
    }

    fn check_results(&self, recording: &Recording, executable: &Executable) -> Result<()> {
        let (found, name) = (&executable.signature().results, &self.name);
        let expected: Vec<_> = recording.results.iter().map(|&result| recording.tensor(result).ty()).collect();
        let forms = expected.iter().map(|ty| (ty.dtype, ty.dims.len()));
        if forms.eq(found.iter().map(|result| (result.dtype, result.shape.len()))) {
            return Ok(());
        }
        let found = found.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let expected = expected.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        Err(Error::Invalid(format!("the backend's executable returns ({found}), but {name} returns ({expected})")))
    }
}
