//! The state behind a stream: the driver's handle, the cached memory and the status word.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use crate::allocator::{Block, FreeLists, block_size};
use crate::backend::{Backend, Command, Direction, Handle};
use crate::{Error, Result, fault};

/// What the streams of one device share.
pub(crate) struct Context {
    pub backend: Box<dyn Backend>,
    pub is_host: bool,
    caches_memory: bool,
    queues: Mutex<Vec<Weak<Queue>>>,
}

impl Context {
    pub fn new(backend: Box<dyn Backend>) -> Arc<Self> {
        let (is_host, caches_memory) = (backend.info().is_host, backend.caches_memory());
        Arc::new(Self { is_host, caches_memory, backend, queues: Mutex::default() })
    }

    pub fn queues(&self) -> Vec<Arc<Queue>> {
        self.queues.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Whether addresses and kernels of one are good on the other. All CPU devices are one machine.
    pub fn shares_memory(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || (self.is_host && other.is_host)
    }

    /// Waits for every stream, before something that they may use is destroyed.
    pub fn quiesce(&self) {
        if !self.is_host {
            self.queues().iter().for_each(|queue| queue.quiesce());
        }
    }
}

pub(crate) struct Queue {
    pub context: Arc<Context>,
    pub handle: Handle,
    /// The device's own queue, unless this is it.
    pub main: Option<Arc<Queue>>,
    borrowed: bool,
    pub free: Mutex<FreeLists>,
    /// The status word, made when first needed. The CPU keeps one for each call instead.
    status: OnceLock<Block>,
    /// Whether a launch may have set the status word since it was last read.
    may_fault: AtomicBool,
    /// The queues that this one has waited for since its last check, whose faults spoil its results too.
    upstream: Mutex<Vec<Weak<Queue>>>,
    /// The error of a wait that had nobody to report to.
    unreported: Mutex<Option<Error>>,
}

impl Queue {
    /// Makes a queue on a new stream, or on a `borrowed` one that outlives it.
    pub fn new(context: Arc<Context>, main: Option<Arc<Self>>, borrowed: Option<Handle>) -> Result<Arc<Self>> {
        let queue = Arc::new(Self {
            handle: borrowed.map_or_else(|| context.backend.create_stream(), Ok)?,
            context,
            main,
            borrowed: borrowed.is_some(),
            free: Mutex::default(),
            status: OnceLock::new(),
            may_fault: AtomicBool::new(false),
            upstream: Mutex::default(),
            unreported: Mutex::default(),
        });
        let mut queues = queue.context.queues.lock();
        queues.retain(|queue| queue.strong_count() > 0);
        queues.push(Arc::downgrade(&queue));
        drop(queues);
        Ok(queue)
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.context.backend
    }

    /// A block for commands that are submitted to this queue from now on.
    pub fn allocate(&self, bytes: u64) -> Result<Block> {
        let Some(size) = block_size(bytes) else {
            return Err(self.backend().info().out_of_memory(bytes, "no device has that much"));
        };
        if !self.context.caches_memory {
            return self.allocate_afresh(bytes.max(1));
        }
        let cached = self.free.lock().take(size);
        cached.map_or_else(|| self.allocate_afresh(size), Ok)
    }

    fn allocate_afresh(&self, size: u64) -> Result<Block> {
        if self.free.lock().is_bloated() {
            self.trim();
        }
        let address = self.backend().allocate(size).or_else(|_| {
            self.context.queues().iter().for_each(|queue| queue.trim());
            self.backend().allocate(size)
        })?;
        let block = Block { address, bytes: size };
        self.free.lock().count(block);
        Ok(block)
    }

    /// Takes back a block that only commands already ordered before this queue's next one use.
    pub fn release(&self, block: Block) {
        if self.context.caches_memory {
            return self.free.lock().put(block);
        }
        self.free.lock().used -= block.bytes;
        // SAFETY: such a device has finished every command.
        unsafe { self.backend().free(block.address, block.bytes) };
    }

    /// Gives the idle blocks back to the driver.
    pub fn trim(&self) {
        let blocks = self.free.lock().drain();
        if !blocks.is_empty() {
            self.quiesce();
        }
        for block in blocks {
            // SAFETY: the commands that used the block have run.
            unsafe { self.backend().free(block.address, block.bytes) };
        }
    }

    /// Submits a command.
    ///
    /// # Safety
    ///
    /// That of [`Backend::submit`].
    pub unsafe fn submit(&self, command: Command<'_>) -> Result<()> {
        match command {
            Command::Copy { bytes: 0, .. } | Command::Zero { bytes: 0, .. } => Ok(()),
            // SAFETY: the handle is live, and the caller vouches for the memory.
            _ => unsafe { self.backend().submit(self.handle, command) },
        }
    }

    /// Copies to or from host memory, and waits for it.
    ///
    /// # Safety
    ///
    /// Both ranges are valid and disjoint.
    pub unsafe fn copy_now(&self, direction: Direction, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the ranges stay valid until the wait is over.
        unsafe { self.submit(Command::Copy { direction, to, from, bytes: bytes as u64 })? };
        self.drain()
    }

    /// Waits for the queued commands, leaving faults for later.
    fn drain(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { self.backend().synchronize(self.handle) }
    }

    /// Waits where an error cannot be returned, and keeps it for the next check.
    pub fn quiesce(&self) {
        if let Err(error) = self.drain() {
            self.unreported.lock().get_or_insert(error);
        }
    }

    /// Waits for the queued commands, and reports their faults.
    pub fn synchronize(&self) -> Result<()> {
        self.drain()?;
        self.check()
    }

    /// Makes later commands wait for those now on `other`.
    pub fn follow(&self, other: &Arc<Self>) -> Result<()> {
        if std::ptr::eq(self, &**other) {
            return Ok(());
        }
        // SAFETY: both handles are live, and an event may be destroyed while a stream waits for it.
        unsafe {
            let event = other.backend().record(other.handle, false)?;
            let waited = self.wait(other, event);
            other.backend().destroy_event(event);
            waited
        }
    }

    /// Makes later commands wait for an event of `other`, a queue of the same device.
    ///
    /// # Safety
    ///
    /// The event is live.
    pub unsafe fn wait(&self, other: &Arc<Self>, event: Handle) -> Result<()> {
        let mut sources = other.upstream.lock().clone();
        sources.push(Arc::downgrade(other));
        let mut upstream = self.upstream.lock();
        upstream.retain(|queue| queue.strong_count() > 0);
        for source in sources {
            if !std::ptr::eq(source.as_ptr(), self) && !upstream.iter().any(|known| known.ptr_eq(&source)) {
                upstream.push(source);
            }
        }
        // SAFETY: both handles are live.
        unsafe { self.backend().wait(self.handle, event) }
    }

    /// The address of the status word.
    pub fn status(&self) -> Result<u64> {
        if self.status.get().is_none() {
            let block = self.allocate(4)?;
            // SAFETY: the block is ours, and goes back to this queue.
            let cleared = unsafe { self.submit(Command::Zero { address: block.address, bytes: 4 }) };
            if cleared.is_err() || self.status.set(block).is_err() {
                self.release(block);
            }
            cleared?;
        }
        Ok(self.status.wait().address)
    }

    /// Notes that a launch which may set the status word has been submitted.
    pub fn expect_fault(&self) {
        self.may_fault.store(true, Ordering::Release);
    }

    /// Reports a fault of this queue, once, or one that a queue upstream has not reported yet.
    pub fn check(&self) -> Result<()> {
        let mut unreported = self.unreported.lock();
        unreported.take().map_or(Ok(()), Err)?;
        let upstream = std::mem::take(&mut *self.upstream.lock());
        if self.may_fault.swap(false, Ordering::AcqRel) {
            let address = self.status()?;
            let status = self.read_status(address)?;
            if status != 0 {
                // SAFETY: the word lives as long as the queue.
                unsafe { self.submit(Command::Zero { address, bytes: 4 })? };
                self.drain()?;
            }
            fault::check(status)?;
        }
        drop(unreported);
        let suspects = upstream.iter().filter_map(Weak::upgrade);
        suspects
            .filter(|queue| queue.may_fault.load(Ordering::Acquire))
            .try_for_each(|queue| fault::check(self.read_status(queue.status()?)?))
    }

    fn read_status(&self, address: u64) -> Result<u32> {
        let mut status = 0u32;
        // SAFETY: both are four bytes, and the caller keeps the word's queue alive.
        unsafe { self.copy_now(Direction::Download, (&raw mut status) as u64, address, 4)? };
        Ok(status)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Some(block) = self.status.take() {
            self.release(block);
        }
        self.quiesce();
        self.trim();
        if !self.borrowed {
            // SAFETY: the stream is idle and ours.
            unsafe { self.backend().destroy_stream(self.handle) };
        }
    }
}
