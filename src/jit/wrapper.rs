//! The wrapper that users call, and what it does on a miss.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::cache::{Body, Entry, Function, Whole, assemble};
use super::config::Settings;
use super::explain::Report;
use super::guards::Guards;
use super::piece::{Backend, Pieces, Session, Source};
use super::trace::{self, Finished, Trace};
use super::values::{Arguments, Leaves, Returned, StandIns, Traceable};
use crate::graph::{Site, mistake};
use crate::tensor::{Repr, eager};
use crate::{Error, Tensor};

type Value<A, F> = <<A as Arguments<F>>::Returned as Returned>::Value;
type Failure<A, F> = <<A as Arguments<F>>::Returned as Returned>::Error;

/// Wraps a function of tensors, so that its calls run compiled.
///
/// The function's Rust code runs only while it is traced, unless it has a graph break. So whatever it reads besides
/// its arguments is compiled in, but for the elements of tensors, which each call reads anew.
///
/// Every wrapper of one `fn` item, or of one closure that captures nothing, shares a cache. Any other wrapper has its
/// own, so make it once and keep it.
#[track_caller]
pub fn jit<F>(function: F) -> Jit<F> {
    let saved = Settings::current();
    let options = Options {
        code: std::any::type_name::<F>(),
        site: Site::caller(),
        cache: Function::of::<F>(),
        backend: eager::COMPILER.clone(),
        settings: saved.clone(),
        saved,
        dynamic: None,
        saves_config: true,
        fullgraph: false,
    };
    Jit { function, options }
}

/// A function that compiles when it is called, from [`jit`]. Threads may share one.
#[must_use]
pub struct Jit<F> {
    function: F,
    options: Options,
}

struct Options {
    code: &'static str,
    site: Site,
    cache: Arc<Function>,
    backend: Arc<dyn Backend>,
    /// The config in force when the wrapper was made, without `dynamic` and with it.
    saved: Arc<Settings>,
    settings: Arc<Settings>,
    dynamic: Option<bool>,
    saves_config: bool,
    fullgraph: bool,
}

impl<F> Jit<F> {
    /// With `true`, a graph break or a miss past a cache limit is an error.
    pub fn fullgraph(mut self, fullgraph: bool) -> Self {
        self.options.fullgraph = fullgraph;
        self
    }

    /// With `true`, every axis of an argument is dynamic. With `false`, only the marked ones ever are.
    pub fn dynamic(mut self, dynamic: bool) -> Self {
        self.options.dynamic = Some(dynamic);
        self.options.settings = self.options.saved.clone().with_dynamic(Some(dynamic));
        self
    }

    /// With `false`, each call uses the [`Config`](super::Config) then in force.
    pub fn save_config(mut self, save: bool) -> Self {
        self.options.saves_config = save;
        self
    }

    /// Hands the captured graphs to `backend`. Wrappers share entries only if they have clones of one `Arc`.
    pub fn backend(mut self, backend: Arc<dyn Backend>) -> Self {
        self.options.backend = backend;
        self
    }

    /// Calls the function on one argument, or on a tuple of them. Inside another jitted function it becomes part of that.
    #[track_caller]
    pub fn call<A: Arguments<F>>(&self, arguments: A) -> Result<Value<A, F>, Failure<A, F>> {
        let (options, site, mut leaves) = (&self.options, Site::caller(), Leaves::default());
        arguments.flatten_into(&mut leaves);
        let code = |stand_ins| arguments.invoke(&self.function, stand_ins).into_result();
        if trace::is_active() {
            return inline(&code, &leaves);
        }
        let current;
        let settings = if options.saves_config {
            &options.settings
        } else {
            current = options.settings();
            &current
        };
        match options.cache.find(settings.hash, &options.backend, &leaves) {
            Some(entry) => options.hit(&entry, settings, &code, &leaves, site),
            None => options.miss(settings, &code, &leaves, site),
        }
    }

    /// What a call on these arguments comes to with Sateen's own compiler: its graphs, breaks, guards and kernels.
    ///
    /// This traces the function, and runs it up to its last break. It adds no entry.
    #[track_caller]
    pub fn explain<A: Arguments<F>>(&self, arguments: A) -> Result<Report, Failure<A, F>> {
        let (options, site, mut leaves) = (&self.options, Site::caller(), Leaves::default());
        arguments.flatten_into(&mut leaves);
        let settings = options.settings();
        let mut guards = match options.cache.find(settings.hash, &options.backend, &leaves) {
            Some(entry) => entry.guards.clone(),
            None => options.guards(&settings, &leaves, site)?,
        };
        let session = options.session(&settings, Arc::default());
        let session = Session { backend: eager::COMPILER.clone(), fullgraph: false, ..session };
        let (trace, stand_ins) = Trace::new(&session, &guards, &leaves, true);
        let (trace, returned) = trace.run(|| arguments.invoke(&self.function, stand_ins).into_result());
        let (_, mut finished) = finish(trace, returned, site)?;
        guards.relations = std::mem::take(&mut finished.relations);
        Ok(Report::new(finished, guards.list(&leaves))?)
    }
}

impl<F> std::fmt::Debug for Jit<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Jit({})", self.options.name())
    }
}

/// A function's Rust code.
type Code<'a, T, E> = &'a dyn Fn(StandIns) -> Result<T, E>;

fn refuse_poison(leaves: &Leaves) -> crate::Result<()> {
    leaves.tensors().try_for_each(|tensor| tensor.dtype().map(drop))
}

/// Runs the code on the arguments themselves.
fn inline<T: Traceable, E: From<Error>>(code: Code<T, E>, leaves: &Leaves) -> Result<T, E> {
    refuse_poison(leaves)?;
    let value = code(StandIns::unchanged(leaves))?;
    refuse_poison(&flatten(&value))?;
    Ok(value)
}

fn flatten(value: &impl Traceable) -> Leaves<'_> {
    let mut leaves = Leaves::default();
    value.flatten(&mut leaves);
    leaves
}

/// Ends a trace, and blanks the tensors of what its code returned.
fn finish<T: Traceable, E: From<Error>>(
    mut trace: Box<Trace>,
    returned: Result<T, E>,
    site: Site,
) -> Result<(T, Finished), E> {
    trace.take_failure()?;
    let value = returned?;
    let finished = trace.finish(&flatten(&value), site)?;
    Ok((blanked(&value), finished))
}

/// The value without its tensors, so that keeping it keeps no memory.
fn blanked<T: Traceable>(value: &T) -> T {
    let blank = Tensor::poisoned(mistake(Site::caller(), "this stands for a result"));
    value.rebuild(&mut || blank.clone())
}

/// Runs the last graph of a function that has breaks.
fn conclude<T: Traceable>(session: &Session, template: &T, finished: &Finished, leaves: &Leaves) -> crate::Result<T> {
    let run = |piece: &super::piece::Piece| piece.run(session.compiled(piece)?.as_deref(), &session.settings.config);
    let results = finished.last.as_ref().map(run).transpose()?.unwrap_or_default();
    Ok(assemble(template, &finished.outputs, results, leaves))
}

impl Options {
    fn settings(&self) -> Arc<Settings> {
        if self.saves_config { self.settings.clone() } else { Settings::current().with_dynamic(self.dynamic) }
    }

    /// The function's name, or for a closure that of the function that it is written in.
    fn name(&self) -> &'static str {
        let is_name = |part: &&str| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || c == '_');
        let is_opaque = self.code.contains('(') && !self.code.ends_with("}}");
        let path = self.code.rsplit_once('<').filter(|_| self.code.ends_with('>')).map_or(self.code, |split| split.0);
        path.rsplit("::").find(is_name).filter(|_| !is_opaque).unwrap_or("function")
    }

    fn session(&self, settings: &Arc<Settings>, pieces: Arc<Pieces>) -> Session {
        let (name, settings, backend) = (self.name().into(), settings.clone(), self.backend.clone());
        Session { name, site: self.site, settings, backend, fullgraph: self.fullgraph, pieces }
    }

    /// The guards with which a miss on these arguments starts.
    fn guards(&self, settings: &Settings, leaves: &Leaves, site: Site) -> crate::Result<Guards> {
        let entries = self.cache.entries.read();
        let earlier = entries.iter().filter(|entry| entry.is_for(settings.hash, &self.backend));
        Ok(Guards::new(leaves, &settings.config, &earlier.map(|entry| &entry.guards).collect::<Vec<_>>(), site)?)
    }

    #[inline]
    fn hit<T: Traceable, E: From<Error>>(
        &self,
        entry: &Entry,
        settings: &Arc<Settings>,
        code: Code<T, E>,
        leaves: &Leaves,
        site: Site,
    ) -> Result<T, E> {
        match &entry.body {
            Body::Whole(whole) => {
                let template = whole.template.downcast_ref().expect("a function has one type of result");
                Ok(assemble(template, &whole.outputs, whole.run(leaves, &settings.config)?, leaves))
            }
            Body::Broken(pieces) => {
                let session = self.session(settings, pieces.clone());
                let (trace, stand_ins) = Trace::new(&session, &entry.guards, leaves, false);
                let (trace, returned) = trace.run(|| code(stand_ins));
                let (template, finished) = finish(trace, returned, site)?;
                Ok(conclude(&session, &template, &finished, leaves)?)
            }
        }
    }

    /// Whether a miss is to compile. Entries whose captured tensors are gone go too.
    fn admit(&self, session: &Session, leaves: &Leaves) -> crate::Result<bool> {
        let (hash, entries) = (session.settings.hash, self.cache.entries.read().clone());
        let reason = |entry: &Arc<Entry>| match entry.guards.check(leaves) {
            _ if entry.config_hash != hash => "the config has changed".into(),
            _ if !entry.is_for(hash, &self.backend) => "the backend has changed".into(),
            Err(failure) => entry.guards.describe(leaves, failure),
            Ok(()) => "a tensor that it captured has been dropped".into(),
        };
        let nearest = entries.iter().max_by_key(|entry| (entry.is_for(hash, &self.backend), entry.config_hash == hash));
        let reason = nearest.map(reason);
        let current = entries.iter().filter(|entry| entry.is_current());
        let counts = [current.clone().filter(|entry| entry.config_hash == hash).count(), current.count()];
        let is_admitted = session.may_compile(counts, reason, &self.cache.has_warned)?;
        self.cache.entries.write().retain(|entry| entry.is_current());
        Ok(is_admitted)
    }

    #[cold]
    fn miss<T: Traceable, E: From<Error>>(
        &self,
        settings: &Arc<Settings>,
        code: Code<T, E>,
        leaves: &Leaves,
        site: Site,
    ) -> Result<T, E> {
        if leaves.tensors().any(|tensor| matches!(tensor.0, Repr::Node(_))) {
            return inline(code, leaves);
        }
        let compiling = self.cache.compiling.lock();
        if let Some(entry) = self.cache.find(settings.hash, &self.backend, leaves) {
            drop(compiling);
            return self.hit(&entry, settings, code, leaves, site);
        }
        let resets = self.cache.resets.load(Ordering::SeqCst);
        let (mut guards, session) = (self.guards(settings, leaves, site)?, self.session(settings, Arc::default()));
        if !self.admit(&session, leaves)? {
            drop(compiling);
            let _scope = settings.clone().enter();
            return inline(code, leaves);
        }
        let publish = |guards, owners, body| {
            let entry = Entry { config_hash: settings.hash, backend: self.backend.clone(), guards, owners, body };
            let mut entries = self.cache.entries.write();
            if self.cache.resets.load(Ordering::SeqCst) == resets {
                entries.push(Arc::new(entry));
            }
            drop(compiling);
        };
        let (trace, stand_ins) = Trace::new(&session, &guards, leaves, false);
        let (trace, returned) = trace.run(|| code(stand_ins));
        if trace.has_broken() {
            publish(guards, vec![], Body::Broken(session.pieces.clone()));
            let (template, finished) = finish(trace, returned, site)?;
            return Ok(conclude(&session, &template, &finished, leaves)?);
        }

        let (template, finished) = finish(trace, returned, site)?;
        let graph = match &finished.last {
            Some(piece) => session.compiled(piece)?.map(|compiled| (compiled, piece.sources.clone())),
            None => None,
        };
        let sources = graph.iter().flat_map(|graph| &graph.1).chain(&finished.outputs);
        let owners = sources.filter_map(|source| match source {
            Source::Weight(_, Some(owner)) if !owner.is_temporary() => Some(owner.tensor.clone()),
            _ => None,
        });
        let (owners, outputs) = (owners.collect(), finished.outputs.clone());
        let whole = Whole { graph, seeds: finished.seeds, outputs, template: Box::new(blanked(&template)) };
        guards.relations.clone_from(&finished.relations);
        publish(guards, owners, Body::Whole(whole));
        Ok(conclude(&session, &template, &finished, leaves)?)
    }
}
