//! Capturing launches once, and replaying them at the cost of one.
//!
//! A capture only lists commands; the driver sees them together, afterwards. So the user's code never runs while a
//! driver's stream is capturing, and cannot break the rules of that state.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use crate::array::announce_write;
use crate::backend::{Command, Direction, Handle, TensorMap};
use crate::executable::Program;
use crate::memory::{Access, Locks, Memory};
use crate::queue::Queue;
use crate::sync::Mutex;
use crate::trace::Batch;
use crate::{Error, Result, Stream, fault};

/// The commands of a capture, with all that they refer to.
#[derive(Default)]
pub(crate) struct Recording {
    steps: Vec<Step>,
    /// By the address of the `Memory`.
    memories: BTreeMap<usize, (Arc<Memory>, Access)>,
    /// For each launch in order, what owns its kernel.
    origins: Vec<Origin>,
    /// The status on the CPU.
    pub status: Box<fault::Status>,
    pub may_fault: bool,
    /// The largest arena so far of each thread, whose calls cannot interleave.
    arenas: HashMap<ThreadId, Arc<Memory>>,
}

/// What it takes to trace a recorded launch.
#[derive(Clone)]
pub(crate) struct Origin {
    pub program: Arc<Program>,
    pub kernel: u32,
    pub plane: [u64; 2],
}

#[derive(Clone)]
enum Step {
    Launch { kernel: Handle, grid: u64, work: u64, maps: Vec<TensorMap>, parameters: Vec<u64> },
    Copy { direction: Direction, to: u64, from: u64, bytes: u64 },
    Zero { address: u64, bytes: u64 },
}

impl Step {
    fn command(&self) -> Command<'_> {
        match *self {
            Self::Launch { kernel, grid, work, ref maps, ref parameters } => {
                Command::Launch { kernel, grid, work, maps, parameters }
            }
            Self::Copy { direction, to, from, bytes } => Command::Copy { direction, to, from, bytes },
            Self::Zero { address, bytes } => Command::Zero { address, bytes },
        }
    }
}

impl Recording {
    pub fn note(&mut self, memory: &Arc<Memory>, access: Access) {
        let (_, known) = self.memories.entry(Arc::as_ptr(memory) as usize).or_insert_with(|| (memory.clone(), access));
        if access == Access::Write {
            *known = access;
        }
    }

    pub fn push(&mut self, command: Command<'_>) {
        self.steps.push(match command {
            Command::Copy { bytes: 0, .. } | Command::Zero { bytes: 0, .. } => return,
            Command::Launch { kernel, grid, work, maps, parameters } => {
                Step::Launch { kernel, grid, work, maps: maps.to_vec(), parameters: parameters.to_vec() }
            }
            Command::Copy { direction, to, from, bytes } => Step::Copy { direction, to, from, bytes },
            Command::Zero { address, bytes } => Step::Zero { address, bytes },
        });
    }

    pub fn push_launch(&mut self, launch: Command<'_>, origin: Origin) {
        self.push(launch);
        self.origins.push(origin);
    }

    fn commands(&self) -> impl Iterator<Item = Command<'_>> {
        self.steps.iter().map(Step::command)
    }

    /// The steps with each kernel's traced variant in its place, and each launch in the capture's log.
    fn traced(&self, batch: &Batch<'_>) -> Result<Vec<Step>> {
        for call in self.origins.chunk_by(|x, y| Arc::ptr_eq(&x.program, &y.program)) {
            call[0].program.load_traced(call.iter().map(|origin| origin.kernel).collect())?;
        }
        let (mut steps, mut origins) = (self.steps.clone(), self.origins.iter());
        for step in &mut steps {
            if let Step::Launch { kernel, grid, parameters, .. } = step {
                let origin = origins.next().expect("each launch has one");
                *kernel = batch.add(origin.program.traced(origin.kernel), *grid, origin.plane, parameters)?;
            }
        }
        Ok(steps)
    }

    fn lock(&self) -> Locks<'_> {
        Locks::take(self.memories.values().map(|(memory, access)| (&**memory, *access)))
    }
}

/// Work that [`Stream::capture`] recorded. It keeps the arrays and kernels that it uses alive.
pub struct LaunchGraph {
    queue: Arc<Queue>,
    recording: Mutex<Recording>,
    native: Option<Handle>,
}

impl Stream {
    /// Records the calls and copies that `body` makes on the stream that it is given, without running them.
    ///
    /// Each replay reads the same arrays and overwrites the same results, which are zeros until the first. To replay on
    /// new data, write it to the captured arguments.
    pub fn capture<T, E: From<Error>>(&self, body: impl FnOnce(&Self) -> Result<T, E>) -> Result<(LaunchGraph, T), E> {
        self.refuse_in_capture("begin another capture")?;
        let shared = Arc::new(Mutex::new(Some(Recording::default())));
        let outcome = body(&Self { queue: self.queue.clone(), recording: Some(shared.clone()) });
        let recording = shared.lock().take().expect("only this function ends the capture");
        let value = outcome?;
        let commands: Vec<_> = recording.commands().collect();
        // SAFETY: the recording, which the graph keeps, owns the kernels and the memory.
        let native = unsafe { self.queue.backend().create_graph(&commands)? };
        Ok((LaunchGraph { queue: self.queue.clone(), recording: Mutex::new(recording), native }, value))
    }

    /// The address of an arena for one recorded call.
    pub(crate) fn arena_in_capture(&self, bytes: u64) -> Result<u64> {
        let thread = thread::current().id();
        let known = self.with_recording(|recording| recording.arenas.remove(&thread))?;
        let arena = known.filter(|arena| arena.bytes >= bytes).map_or_else(|| self.allocate(bytes), Ok)?;
        self.with_recording(|recording| recording.arenas.entry(thread).or_insert(arena).address)
    }

    pub(crate) fn with_recording<T>(&self, action: impl FnOnce(&mut Recording) -> T) -> Result<T> {
        let outcome = self.recording.as_ref().and_then(|recording| recording.lock().as_mut().map(action));
        outcome.ok_or_else(|| Error::Invalid("the stream of a capture cannot be used after the capture".into()))
    }
}

impl LaunchGraph {
    /// Queues the recorded work on the stream that it was captured from.
    pub fn replay(&self) -> Result<()> {
        announce_write(&|array| {
            let recording = self.recording.lock();
            matches!(recording.memories.get(&(Arc::as_ptr(&array.memory) as usize)), Some((_, Access::Write)))
        });
        let recording = self.recording.lock();
        let _locks = recording.lock();
        for (memory, access) in recording.memories.values() {
            memory.order(&self.queue, *access)?;
        }
        // SAFETY: the recording owns the kernels and the memory, which is locked and ordered.
        let submitted = unsafe {
            match self.queue.context.capture.get() {
                None => self.submit(self.native, recording.commands()),
                // The launches' numbers are among their parameters, so each traced replay is a graph of its own.
                Some(tracer) => tracer.batch(true, |batch| {
                    let steps = recording.traced(batch)?;
                    let commands: Vec<_> = steps.iter().map(Step::command).collect();
                    let native = self.queue.backend().create_graph(&commands)?;
                    native.into_iter().for_each(|graph| batch.keep(graph, recording.origins.clone()));
                    self.submit(native, commands.into_iter())
                }),
            }
        };
        if recording.may_fault && !self.queue.context.is_host {
            self.queue.expect_fault();
        }
        submitted.and(recording.status.take())
    }

    /// Queues the driver's graph of `commands`, or without one the commands themselves.
    ///
    /// # Safety
    ///
    /// That of [`crate::backend::Backend::submit`], for each command.
    unsafe fn submit<'a>(&self, native: Option<Handle>, mut commands: impl Iterator<Item = Command<'a>>) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            match native {
                Some(graph) => self.queue.backend().replay(self.queue.handle, graph),
                None => commands.try_for_each(|command| self.queue.submit(command)),
            }
        }
    }

    /// The number of kernel launches in one replay.
    pub fn launches(&self) -> usize {
        self.recording.lock().origins.len()
    }
}

impl fmt::Debug for LaunchGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LaunchGraph({} launches)", self.launches())
    }
}

impl Drop for LaunchGraph {
    fn drop(&mut self) {
        if let Some(graph) = self.native {
            self.queue.quiesce();
            // SAFETY: no replay is queued any more.
            unsafe { self.queue.backend().destroy_graph(graph) };
        }
    }
}
