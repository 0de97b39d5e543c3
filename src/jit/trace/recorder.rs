//! The thread's recorder, which answers the requests of the jitted function that is running on it.

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::Arc;

use super::replay::Replay;
use super::script::{Action, Answer, Request};
use super::{Trace, TraceId};
use crate::graph::{Checked, Site, mistake};
use crate::jit::config::Settings;
use crate::tensor::Repr;
use crate::{Array, Diagnostic, Dim, Tensor};

/// It starts as a replay if there is a script to follow, and turns into a trace where the code departs from that.
pub(in crate::jit) enum Recorder<'a, 'l> {
    Replaying(Replay<'a, 'l>),
    Tracing(Box<Trace>),
}

type Pointer = NonNull<Recorder<'static, 'static>>;

thread_local! {
    /// Set only while [`Recorder::run`] has lent out a recorder that nobody else is using.
    static CURRENT: Cell<Option<Pointer>> = const { Cell::new(None) };
}

/// Holds a recorder, or none, that is the thread's again afterwards.
struct Restore(Option<Pointer>);

impl Drop for Restore {
    #[inline]
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}

impl<'a, 'l> Recorder<'a, 'l> {
    #[inline]
    pub fn replay(&mut self) -> Option<&mut Replay<'a, 'l>> {
        if let Self::Replaying(replay) = self { Some(replay) } else { None }
    }

    /// Runs `code` with this as the thread's recorder, under `settings`.
    #[inline]
    pub fn run<T>(&mut self, settings: &Arc<Settings>, code: impl FnOnce() -> T) -> T {
        let _scope = (!settings.is_current()).then(|| settings.clone().enter());
        let _outer = Restore(CURRENT.replace(Some(NonNull::from(self).cast())));
        Array::watch_writes(before_write);
        code()
    }

    /// The trace, which takes over at `site` if this was a replay.
    fn trace(&mut self, site: Site) -> &mut Trace {
        if let Self::Replaying(replay) = self {
            *self = Self::Tracing(replay.depart(site));
        }
        let Self::Tracing(trace) = self else { unreachable!("it has just been made one") };
        trace
    }

    pub fn into_trace(self, site: Site) -> Box<Trace> {
        match self {
            Self::Replaying(mut replay) => replay.depart(site),
            Self::Tracing(trace) => trace,
        }
    }
}

/// Runs `work` on this thread's recorder. Meanwhile the thread has none, so a backend may use tensors.
#[inline]
fn with<T>(work: impl FnOnce(&mut Recorder<'_, '_>) -> T) -> Option<T> {
    let held = Restore(CURRENT.take());
    // SAFETY: `run` is below on this thread's stack and borrows the recorder, and taking the pointer makes this the
    // only use. `work` accepts any lifetimes, so it can neither keep nor store a reference.
    Some(work(unsafe { held.0?.as_mut() }))
}

/// Whether this thread is running a jitted function's code.
#[inline]
pub(crate) fn is_active() -> bool {
    CURRENT.get().is_some()
}

/// Whether this thread is running the trace `id`.
pub(crate) fn is_current(id: TraceId) -> bool {
    let is_own = |recorder: &mut Recorder<'_, '_>| match recorder {
        Recorder::Replaying(replay) => replay.id == id,
        Recorder::Tracing(trace) => trace.id == id,
    };
    with(is_own).unwrap_or(false)
}

/// The mistake of using a trace's value anywhere else.
pub(crate) fn escaped(site: Site) -> Arc<Diagnostic> {
    mistake(site, "this uses a value of a trace that has ended or is another thread's: return it, or read it there")
}

/// Runs `work` on this thread's trace. It must note a step in the script, break the graph or fail.
#[cold]
pub(crate) fn within<T>(site: Site, work: impl FnOnce(&mut Trace) -> Checked<T>) -> Checked<T> {
    let attempt = |recorder: &mut Recorder<'_, '_>| {
        let trace = recorder.trace(site);
        work(trace).inspect_err(|_| trace.note_mistake())
    };
    with(attempt).unwrap_or_else(|| Err(escaped(site)))
}

fn ask(request: &Request) -> Checked<Answer> {
    let replayed = with(|recorder| recorder.replay()?.answer(request));
    replayed.flatten().map_or_else(|| ask_trace(request), Ok)
}

#[cold]
fn ask_trace(request: &Request) -> Checked<Answer> {
    within(request.site, |trace| trace.answer(request))
}

/// The answer to a request for one tensor.
pub(crate) fn ask_tensor(request: &Request) -> Tensor {
    // This is the cost of every op, so the handle alone comes back, in a register.
    let mut id = None;
    let replayed = with(|recorder| {
        let replay = recorder.replay()?;
        id = Some(replay.id);
        replay.tensor(request)
    });
    if let (Some(Some(handle)), Some(id)) = (replayed, id) {
        return Tensor(Repr::Traced(id, handle));
    }
    match ask_trace(request) {
        Ok(Answer::Tensor(tensor)) => tensor,
        Ok(_) => unreachable!("the action gives one tensor"),
        Err(mistake) => Tensor::poisoned(mistake),
    }
}

/// The answer to a request for a kernel's tensors.
pub(crate) fn ask_tensors(request: &Request) -> Checked<Vec<Tensor>> {
    let Answer::Tensors(tensors) = ask(request)? else { unreachable!("the action gives a list of tensors") };
    Ok(tensors)
}

/// The size that `action` makes of `sizes`.
pub(crate) fn ask_size(action: Action, sizes: &[Dim], site: Site) -> Checked<Dim> {
    let request = Request { sizes, ..Request::new(&action, site) };
    let Answer::Size(size) = ask(&request)? else { unreachable!("the action gives a size") };
    Ok(size)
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
/// Each graph of a function with a break still compiles only once.
#[track_caller]
pub fn graph_break() {
    interrupt("graph_break", Site::caller());
}

/// Runs the open graph if it reads an array that is about to change.
fn before_write(changes: &dyn Fn(&Array) -> bool) {
    let first_read = with(|recorder| match recorder {
        Recorder::Replaying(replay) if !replay.may_read(changes) => None,
        Recorder::Replaying(replay) => {
            let site = replay.call.site;
            recorder.trace(site).first_read(changes)
        }
        Recorder::Tracing(trace) => trace.first_read(changes),
    });
    if let Some(site) = first_read.flatten() {
        interrupt("a later write to this operand", site);
    }
}
