//! What the compiler is given: graph text or a recording, and which of its functions is meant.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use sateen_core::digest::{digest, digest_of_bytes};
use sateen_core::graph::Recording;
use sateen_core::kernel;
use sateen_core::source::Position;
use sateen_dialects::func::{self, FuncOp};
use sateen_dialects::ir::{self, Module, Op};
use sateen_lowering::STAGE;
use sateen_runtime::encoding::blake3::Hasher;

use crate::{Diagnostic, Error, Result, import};

/// A function to compile: graph text, or what a [`Graph`](crate::Graph) built. Clones are cheap.
///
/// Text is not parsed until it is compiled, and not even then if the cache knows it.
#[derive(Clone)]
pub struct Program {
    source: Source,
    function: Option<String>,
    pub(crate) is_trusted: bool,
    /// Set by `jit`, so that its config reaches the compiler through any backend.
    pub(crate) allows_tf32: bool,
}

#[derive(Clone)]
enum Source {
    Text { name: String, text: Arc<str> },
    Built(Arc<Recording>),
    Kernel(Arc<kernel::Recording>),
}

impl Program {
    /// Graph text, or the printed output of a stage. Errors call it `name`.
    pub fn from_text(name: impl Into<String>, text: impl AsRef<str>) -> Self {
        let text = text.as_ref().trim_start_matches('\u{feff}').into();
        Self { source: Source::Text { name: name.into(), text }, function: None, is_trusted: false, allows_tf32: false }
    }

    /// The text in a file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        // One byte too many is enough to tell, and a pipe may never end.
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(ir::MAX_TEXT_BYTES as u64 + 1).read_to_end(&mut bytes));
        read.map_err(Error::file(path)).and_then(|_| program_from_bytes(path, &bytes))
    }

    pub(crate) fn built(recording: Recording) -> Self {
        Self { source: Source::Built(Arc::new(recording)), function: None, is_trusted: true, allows_tf32: false }
    }

    /// The ops of one that was built in Rust.
    pub(crate) fn recording(&self) -> Option<&Recording> {
        if let Source::Built(recording) = &self.source { Some(recording) } else { None }
    }

    /// A hand-written kernel. It enters after the checks, since its recorder has made its own.
    pub(crate) fn kernel(recording: Arc<kernel::Recording>) -> Self {
        Self { source: Source::Kernel(recording), function: None, is_trusted: true, allows_tf32: false }
    }

    pub(crate) fn is_kernel(&self) -> bool {
        matches!(self.source, Source::Kernel(_))
    }

    /// Picks one of several functions.
    #[must_use]
    pub fn with_function(self, name: impl Into<String>) -> Self {
        Self { function: Some(name.into()), ..self }
    }

    /// Lets a [`Compiler`](crate::Compiler) resume from the printed output of a stage, which it otherwise refuses: the
    /// passes take such text to have been through the checks already, and it may address memory directly.
    ///
    /// # Safety
    ///
    /// The text is as the compiler printed it, or was changed so that it still stays within its tensors.
    #[must_use]
    pub unsafe fn assume_checked(self) -> Self {
        Self { is_trusted: true, ..self }
    }

    /// Feeds `hasher` all that tells it from another program.
    pub(crate) fn hash(&self, hasher: &mut Hasher) {
        let source = match &self.source {
            Source::Text { name, text } => digest(&(name, digest_of_bytes(text.as_bytes()))),
            Source::Built(recording) => recording.digest(),
            Source::Kernel(recording) => recording.digest(),
        };
        hasher.update(&digest(&(source, &self.function, self.is_trusted)));
    }

    /// Its text, unless it was built in Rust.
    pub(crate) fn text(&self) -> Option<&str> {
        if let Source::Text { text, .. } = &self.source { Some(text) } else { None }
    }

    /// An error that the compiler found in it, with the line quoted. One with no place points at the first line.
    pub(crate) fn diagnose(&self, report: ir::Diagnostic) -> Diagnostic {
        self.diagnoser()(report)
    }

    /// The same for many reports, with the text split into lines once.
    pub(crate) fn diagnoser(&self) -> impl Fn(ir::Diagnostic) -> Diagnostic {
        let file = match &self.source {
            Source::Text { name, text } => Some((name, text.lines().collect::<Vec<_>>())),
            Source::Built(_) | Source::Kernel(_) => None,
        };
        move |mut report| {
            let Some((name, lines)) = &file else { return Diagnostic::error(report) };
            report.position.get_or_insert_with(|| Position { file: name.to_string(), line: 1, column: 1 });
            Diagnostic::error(report).quoting(name, lines)
        }
    }

    /// A module that holds the chosen function and no other.
    pub(crate) fn import(&self) -> ir::Result<Module> {
        let module = match &self.source {
            Source::Text { name, text } => Module::parse(name, text)?,
            Source::Built(recording) => import::graph::import(recording)?,
            Source::Kernel(recording) => import::kernel::import(recording)?,
        };
        if module.op().attr(STAGE).is_none() || self.function.is_some() {
            self.choose_function(module.op())?;
        }
        Ok(module)
    }

    fn choose_function(&self, module: Op) -> ir::Result {
        let (functions, others): (Vec<_>, Vec<_>) = module.body().ops().into_iter().partition(|op| op.isa::<FuncOp>());
        if let (Some(other), None) = (others.first(), module.attr(STAGE)) {
            return Err(other.error(format!("expected a func.func, found {}", other.name())));
        }
        let names: Vec<_> = functions.iter().filter_map(|function| function.cast()).map(FuncOp::sym_name).collect();
        let chosen = match (&self.function, names.len()) {
            (_, 0) => Err("there is no function here".into()),
            (None, 1) => Ok(0),
            (None, count) => Err(format!("there are {count} functions, so choose one: {}", names.join(", "))),
            (Some(wanted), _) => (names.iter().position(|name| name == wanted))
                .ok_or_else(|| format!("there is no function '{wanted}', only {}", names.join(", "))),
        };
        let chosen = functions[chosen.map_err(|why| module.error(why))?];
        if chosen.blocks().len() != 1 {
            return Err(chosen.error(format!("a function needs one block, but has {}", chosen.blocks().len())));
        }
        if let Some(call) = chosen.descendants().into_iter().find(|op| op.isa::<func::CallOp>()) {
            return Err(call.error("a graph cannot call another function"));
        }
        functions.into_iter().filter(|&function| function != chosen).for_each(Op::erase);
        Ok(())
    }
}

/// A built program as bytes for a cache entry.
pub fn save_program(program: &Program) -> Option<Vec<u8>> {
    program.recording().map(Recording::to_bytes)
}

/// The program that [`save_program`] wrote in this build, unless it has a hand-written kernel or a long constant.
pub fn restore_program(bytes: &[u8]) -> Option<Program> {
    Recording::from_bytes(bytes).map(Program::built)
}

/// The text that was read from `path`.
pub fn program_from_bytes(path: &Path, bytes: &[u8]) -> Result<Program> {
    if bytes.len() > ir::MAX_TEXT_BYTES {
        return Err(Error::format(path, format_args!("graph text has at most {} bytes", ir::MAX_TEXT_BYTES)));
    } else if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        return Err(Error::format(path, "this is UTF-16, but graph text must be saved as UTF-8"));
    }
    let text = str::from_utf8(bytes).map_err(|cause| {
        Error::format(path, format_args!("expected graph text, but byte {} is not UTF-8", cause.valid_up_to()))
    })?;
    Ok(Program::from_text(path.to_string_lossy(), text))
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.source {
            Source::Text { name, .. } => write!(f, "Program({name})"),
            Source::Built(recording) => write!(f, "Program({})", recording.name),
            Source::Kernel(recording) => write!(f, "Program({})", recording.name),
        }
    }
}
