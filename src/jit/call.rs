//! One call of a wrapper: finding an entry, running the code against it, and adding one if none served.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::cache::{Body, Entry};
use super::config::Settings;
use super::explain::Report;
use super::guards::Guards;
use super::piece::{Compiled, Piece};
use super::session::{Pieces, Session};
use super::trace::{Finished, Lists, Recorder, Replay, Script, Trace, TraceId};
use super::values::{Leaves, StandIns, Traceable};
use super::whole::{Inputs, Pure, Whole, assemble};
use super::wrapper::Options;
use crate::graph::{Site, mistake};
use crate::tensor::{Repr, eager};
use crate::{Array, Error, Tensor};

/// A function's Rust code.
type Code<'a, T, E> = &'a dyn Fn(&mut StandIns) -> Result<T, E>;

pub(super) struct Call<'a, 'l> {
    pub options: &'a Options,
    pub settings: &'a Arc<Settings>,
    pub leaves: &'a Leaves<'l>,
    pub site: Site,
}

fn refuse_poison(leaves: &Leaves) -> crate::Result<()> {
    leaves.tensors().try_for_each(|tensor| tensor.dtype().map(drop))
}

/// Runs the code on the arguments themselves.
pub(super) fn inline<T: Traceable, E: From<Error>>(code: Code<T, E>, leaves: &Leaves) -> Result<T, E> {
    refuse_poison(leaves)?;
    let value = code(&mut StandIns::unchanged(leaves))?;
    refuse_poison(&flatten(&value))?;
    Ok(value)
}

#[inline]
fn flatten(value: &impl Traceable) -> Leaves<'_> {
    let mut leaves = Leaves::default();
    value.flatten(&mut leaves);
    leaves
}

/// The value without its tensors, so that keeping it keeps no memory.
fn blanked<T: Traceable>(value: T) -> T {
    let blank = Tensor::poisoned(mistake(Site::caller(), "this stands for a result"));
    value.rebuild(&mut || blank.clone())
}

/// Running the code.
impl Call<'_, '_> {
    #[inline]
    pub fn run<T: Traceable, E: From<Error>>(&self, code: Code<T, E>) -> Result<T, E> {
        match self.find() {
            Some(entry) => self.hit(entry, code),
            None => self.miss(code),
        }
    }

    #[inline]
    fn hit<T: Traceable, E: From<Error>>(&self, entry: Arc<Entry>, code: Code<T, E>) -> Result<T, E> {
        match &entry.body {
            Body::Pure(pure) => Ok(pure.assemble(pure.run(self.leaves, &self.settings.config)?, self.leaves)),
            Body::Replayed(..) => Lists::lend(|lists| self.replay(entry, lists, code)),
            Body::Traced(_) => {
                let (trace, returned) = self.record(self.trace(TraceId::new(), &entry.guards), code);
                self.conclude(trace, returned, None::<()>)
            }
        }
    }

    #[inline]
    fn replay<T: Traceable, E: From<Error>>(
        &self,
        entry: Arc<Entry>,
        lists: &mut Lists,
        code: Code<T, E>,
    ) -> Result<T, E> {
        let mut stand_ins = StandIns::default();
        let mut recorder = Recorder::Replaying(Replay::new(self, entry, lists, &mut stand_ins));
        let returned = recorder.run(self.settings, || code(&mut stand_ins));
        let Some(replay) = recorder.replay() else {
            return self.conclude(recorder.into_trace(self.site), returned, None::<()>);
        };
        let value = returned?;
        if !replay.ends_with(&flatten(&value)) {
            return self.conclude(recorder.into_trace(self.site), Ok(value), None::<()>);
        }
        if replay.entry.lender.is_some() {
            replay.entry = self.borrow(&replay.entry);
        }
        let whole = replay.entry.whole();
        let inputs @ Inputs { captured, numbers } = &replay.lists.inputs;
        let results = whole.run(self.leaves, captured, numbers, &self.settings.config)?;
        Ok(assemble(&value, &whole.outputs, results, self.leaves, |position| inputs.tensor(position)))
    }

    #[cold]
    fn miss<T: Traceable, E: From<Error>>(&self, code: Code<T, E>) -> Result<T, E> {
        if self.leaves.tensors().any(|tensor| matches!(tensor.0, Repr::Node(_))) {
            return inline(code, self.leaves);
        }
        if let Some(entry) = self.find_lent()? {
            return self.hit(entry, code);
        }
        let compiling = self.options.cache.compiling.lock();
        if let Some(entry) = self.find() {
            drop(compiling);
            return self.hit(entry, code);
        }
        let session = self.session(&self.guards()?);
        if !session.may_compile(self.counts(), self.reason(None), &self.options.cache.has_warned)? {
            drop(compiling);
            let _scope = self.settings.clone().enter();
            return inline(code, self.leaves);
        }
        let (trace, returned) = self.record(Trace::new(TraceId::new(), session, self.leaves), code);
        self.conclude(trace, returned, Some(compiling))
    }

    fn record<T, E>(
        &self,
        (trace, mut stand_ins): (Box<Trace>, StandIns),
        code: Code<T, E>,
    ) -> (Box<Trace>, Result<T, E>) {
        let mut recorder = Recorder::Tracing(trace);
        let returned = recorder.run(self.settings, || code(&mut stand_ins));
        (recorder.into_trace(self.site), returned)
    }

    /// Ends a trace and runs its last graph. A miss that has been let compile passes its lock as `compiling`.
    #[cold]
    fn conclude<T: Traceable, E: From<Error>>(
        &self,
        mut trace: Box<Trace>,
        returned: Result<T, E>,
        mut compiling: Option<impl Sized>,
    ) -> Result<T, E> {
        if trace.has_broken() {
            // The graphs that have compiled are worth keeping even if the call fails.
            self.keep_pieces(&trace.session);
            compiling = None;
        }
        trace.take_failure()?;
        let value = returned?;
        let mut finished = trace.finish(&flatten(&value), self.site)?;
        let template = blanked(value);
        if self.options.is_pure && compiling.is_some() {
            return Ok(self.conclude_pure(finished, template, compiling)?);
        }
        let compiled = match finished.script.take() {
            Some(script) => self.keep_script(&finished, script, compiling.is_some())?,
            None => {
                self.keep_pieces(&finished.session);
                finished.last.as_ref().map(|piece| finished.session.compiled(piece)).transpose()?.flatten()
            }
        };
        drop(compiling);
        let results = self.run_last(finished.last.as_ref(), compiled.as_deref())?;
        Ok(assemble(&template, &finished.outputs, results, self.leaves, |position| finished.inputs.tensor(position)))
    }

    fn conclude_pure<T: Traceable>(&self, finished: Finished, template: T, compiling: impl Sized) -> crate::Result<T> {
        let Finished { session, last, outputs, inputs, seeds, guards, .. } = finished;
        let compiled = last.as_ref().map(|piece| session.compile(piece, None)).transpose()?.map(Arc::new);
        let whole = Whole::new(last.as_ref().zip(compiled.clone()), outputs);
        let entry =
            self.publish(&session, guards, Body::Pure(Pure { whole, inputs, seeds, template: Box::new(template) }));
        drop(compiling);
        let Body::Pure(pure) = &entry.body else { unreachable!("it has just been made so") };
        Ok(pure.assemble(self.run_last(last.as_ref(), compiled.as_deref())?, self.leaves))
    }

    fn run_last(&self, piece: Option<&Piece>, compiled: Option<&Compiled>) -> crate::Result<Vec<Array>> {
        piece.map_or(Ok(vec![]), |piece| piece.run(compiled, &self.settings.config))
    }

    pub fn explain<T: Traceable, E: From<Error>>(&self, code: Code<T, E>) -> Result<Report, E> {
        let guards = self.find().map_or_else(|| self.guards(), |entry| Ok(entry.guards.clone()))?;
        let backend = eager::COMPILER.clone();
        let session =
            Session { backend, fullgraph: false, pieces: Arc::default(), pool: None, ..self.session(&guards) };
        let (mut trace, stand_ins) = Trace::new(TraceId::new(), session, self.leaves);
        trace.kept = Some(vec![]);
        let (mut trace, returned) = self.record((trace, stand_ins), code);
        trace.take_failure()?;
        let finished = trace.finish(&flatten(&returned?), self.site)?;
        let guards = finished.guards.list(self.leaves);
        Ok(Report::new(finished, guards)?)
    }
}

/// Looking in the caches.
impl Call<'_, '_> {
    #[inline]
    fn is_own(&self, entry: &Entry) -> bool {
        entry.is_for(self.settings.hash, &self.options.backend)
    }

    #[inline]
    fn meets(&self, entry: &Entry) -> bool {
        self.is_own(entry) && entry.guards.check(self.leaves).is_ok()
    }

    #[inline]
    fn find(&self) -> Option<Arc<Entry>> {
        self.options.cache.find(|entry| self.meets(entry))
    }

    /// An entry of another wrapper for a miss to start from.
    fn find_lent(&self) -> crate::Result<Option<Arc<Entry>>> {
        let Some(shared) = &self.options.shared else { return Ok(None) };
        // That wrapper may have had another function, which must not decide which of this one's axes are dynamic.
        let wanted = self.options.is_opaque().then(|| self.guards()).transpose()?;
        let is_wanted = |entry: &Entry| wanted.as_ref().is_none_or(|wanted| wanted.leaves == entry.guards.leaves);
        Ok(shared.find(|entry| self.meets(entry) && is_wanted(entry)))
    }

    /// An entry of this wrapper, or else of another, whose guards hold and that passes `test`.
    pub fn find_anywhere(&self, mut test: impl FnMut(&Entry) -> bool) -> Option<Arc<Entry>> {
        let mut caches = [&self.options.cache].into_iter().chain(&self.options.shared);
        caches.find_map(|cache| cache.find(|entry| self.meets(entry) && test(entry)))
    }

    /// The pieces that this wrapper keeps for arguments with these guards.
    fn pieces(&self, guards: &Guards) -> Option<Arc<Pieces>> {
        self.options.cache.entries.read().iter().find_map(|entry| match &entry.body {
            Body::Traced(pieces) if self.is_own(entry) && entry.guards.leaves == guards.leaves => Some(pieces.clone()),
            _ => None,
        })
    }

    fn session(&self, guards: &Guards) -> Session {
        let options = self.options;
        Session {
            name: options.name(),
            site: options.site,
            settings: self.settings.clone(),
            backend: options.backend.clone(),
            fullgraph: options.fullgraph,
            is_pure: options.is_pure,
            guards: guards.without_relations(),
            pieces: self.pieces(guards).unwrap_or_default(),
            pool: (!options.is_pure).then(|| options.shared.as_ref().unwrap_or(&options.cache).pool.clone()),
            resets: options.cache.resets.load(Ordering::SeqCst),
        }
    }

    /// A trace of this call, which meets `guards`.
    pub fn trace(&self, id: TraceId, guards: &Guards) -> (Box<Trace>, StandIns) {
        Trace::new(id, self.session(guards), self.leaves)
    }

    /// The guards with which a miss on these arguments starts.
    fn guards(&self) -> crate::Result<Guards> {
        let mut earlier = self.options.cache.entries.read().clone();
        // A wrapper that is made anew for each call carries on from those before it.
        if let Some(shared) = self.options.shared.as_ref().filter(|_| !self.options.is_opaque()) {
            let is_left = |entry: &&Arc<Entry>| entry.lender.as_ref().is_some_and(|lender| lender.strong_count() == 0);
            earlier.extend(shared.entries.read().iter().filter(is_left).cloned());
        }
        let earlier: Vec<_> = earlier.iter().filter(|entry| self.is_own(entry)).map(|entry| &entry.guards).collect();
        Ok(Guards::new(self.leaves, &self.settings.config, &earlier, self.site)?)
    }

    /// How many entries the wrapper has for this config, and in all.
    fn counts(&self) -> [usize; 2] {
        let entries = self.options.cache.entries.read();
        [entries.iter().filter(|entry| entry.config_hash == self.settings.hash).count(), entries.len()]
    }

    /// Why none of the wrapper's entries serves, unless it has none.
    fn reason(&self, departure: Option<Site>) -> Option<String> {
        let hash = self.settings.hash;
        let entries = self.options.cache.entries.read();
        let nearness = |entry: &&Arc<Entry>| (self.meets(entry), self.is_own(entry), entry.config_hash == hash);
        let nearest = entries.iter().max_by_key(nearness)?;
        Some(match (nearest.guards.check(self.leaves), departure) {
            _ if nearest.config_hash != hash => "the config has changed".into(),
            _ if !self.is_own(nearest) => "the backend has changed".into(),
            (Err(failure), _) => nearest.guards.describe(self.leaves, failure),
            (Ok(()), Some(site)) => format!("its ops or their operands differ from {} on", site.position()),
            (Ok(()), None) => "its ops or their operands differ".into(),
        })
    }
}

/// Adding to the caches.
impl Call<'_, '_> {
    fn publish(&self, session: &Session, guards: Guards, body: Body) -> Arc<Entry> {
        let Options { cache, shared, backend, .. } = self.options;
        let entry = Entry { config_hash: self.settings.hash, backend: backend.clone(), guards, lender: None, body };
        // Copied before it has run, so that what outlives the wrapper holds no work on its weights.
        let lent = shared.as_ref().map(|shared| (shared, entry.copy(Some(Arc::downgrade(cache)))));
        let entry = Arc::new(entry);
        if let (true, Some((shared, lent))) = (cache.insert(entry.clone(), Some(session.resets)), lent) {
            shared.insert(Arc::new(lent), None);
        }
        entry
    }

    fn has_room(&self) -> bool {
        self.settings.config.limit_reached(self.counts()).is_none()
    }

    /// This wrapper's copy of another's entry.
    #[cold]
    fn borrow(&self, lent: &Entry) -> Arc<Entry> {
        let entry = Arc::new(lent.copy(None));
        if self.has_room() {
            self.options.cache.insert(entry.clone(), None);
        }
        entry
    }

    /// Keeps the pieces of a run that cannot be replayed.
    fn keep_pieces(&self, session: &Session) {
        if self.pieces(&session.guards).is_none() {
            self.publish(session, session.guards.clone(), Body::Traced(session.pieces.clone()));
        }
    }

    /// Keeps a run that can be replayed, and gives the compiled form of its graph unless a limit is reached.
    fn keep_script(
        &self,
        finished: &Finished,
        script: Script,
        is_admitted: bool,
    ) -> crate::Result<Option<Arc<Compiled>>> {
        let Finished { session, last, guards, .. } = finished;
        let cache = &self.options.cache;
        let _compiling = (!is_admitted).then(|| cache.compiling.lock());
        let is_revision = cache.find(|entry| self.is_own(entry) && entry.is_of(guards, Some(&script))).is_some();
        let may_compile = || match (is_admitted, is_revision) {
            (true, _) => Ok(true),
            (_, true) => {
                session.may_compile([0, 0], Some("a number that it uses has changed".into()), &cache.has_warned)
            }
            _ => session.may_compile(self.counts(), self.reason(finished.departure), &cache.has_warned),
        };
        let compiled = match last.as_ref().map(|piece| (piece, session.pooled(piece))) {
            None => None,
            Some((piece, Some(pooled))) if pooled.accepts(piece) => Some(Arc::new(pooled)),
            Some((piece, earlier)) if may_compile()? => Some(Arc::new(session.compile(piece, earlier.as_ref())?)),
            Some(_) => return Ok(None),
        };
        if is_revision || self.has_room() {
            let whole = Whole::new(last.as_ref().zip(compiled.clone()), finished.outputs.clone());
            self.publish(session, guards.clone(), Body::Replayed(Arc::new(script), whole));
        }
        Ok(compiled)
    }
}
