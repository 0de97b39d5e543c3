//! The state behind a stream: the driver's handle, the cached memory and the status word.

use std::any::Any;
use std::mem::offset_of;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use crate::allocator::{Block, FreeLists, block_size};
use crate::backend::{Backend, Command, Direction, Handle};
use crate::pages::{self, HUGE_PAGE, PAGE};
use crate::print::{self, Console};
use crate::sync::Mutex;
use crate::{Error, Result, fault};

/// An open capture, as far as a queue knows it.
pub(crate) trait Observer: Any + Send + Sync {
    /// Notes the fault of a launch that had been queued without error.
    fn note_fault(&self, fault: &Error);
}

/// Where a device keeps its open capture.
#[derive(Default)]
pub(crate) struct ObserverSlot {
    /// All that a call looks at while there is none.
    is_open: AtomicBool,
    observer: Mutex<Option<Arc<dyn Observer>>>,
}

impl ObserverSlot {
    #[inline]
    pub fn get(&self) -> Option<Arc<dyn Observer>> {
        if self.is_open.load(Ordering::Relaxed) { self.observer.lock().clone() } else { None }
    }

    /// Tells whether the slot was free.
    pub fn open(&self, observer: Arc<dyn Observer>) -> bool {
        let mut open = self.observer.lock();
        self.is_open.store(true, Ordering::Relaxed);
        Arc::ptr_eq(open.get_or_insert_with(|| observer.clone()), &observer)
    }

    /// Frees the slot, if `observer` has it.
    pub fn close(&self, observer: &dyn Observer) {
        let mut open = self.observer.lock();
        open.take_if(|own| std::ptr::addr_eq(Arc::as_ptr(own), observer));
        self.is_open.store(open.is_some(), Ordering::Relaxed);
    }
}

/// What the streams of one device share.
pub(crate) struct Context {
    pub backend: Box<dyn Backend>,
    pub is_host: bool,
    pub capture: ObserverSlot,
    pub console: Console,
    caches_memory: bool,
    queues: Mutex<Vec<Weak<Queue>>>,
}

impl Context {
    pub fn new(backend: Box<dyn Backend>) -> Arc<Self> {
        let is_host = backend.info().is_host;
        let caches_memory = backend.caches_memory();
        Arc::new(Self {
            is_host,
            caches_memory,
            backend,
            capture: ObserverSlot::default(),
            console: Console::default(),
            queues: Mutex::default(),
        })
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

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: each of its queues has waited for its commands, and each guest for the device.
        unsafe { self.console.close(&*self.backend) };
    }
}

/// A status word in device memory. It outlives its queue for as long as another has yet to look at it.
struct StatusBuffer {
    context: Arc<Context>,
    address: u64,
    /// Whether a launch may have set it since its own queue last read it.
    is_due: AtomicBool,
}

const STATUS_BYTES: u64 = size_of::<fault::Status>() as u64;

impl Drop for StatusBuffer {
    fn drop(&mut self) {
        // SAFETY: its queue waited for its commands before letting go, and other queues wait for each read.
        unsafe { self.context.backend.free(self.address, STATUS_BYTES) };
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
    status: OnceLock<Arc<StatusBuffer>>,
    /// The status words of queues whose results this one has used since its last check.
    inherited: Mutex<Vec<Arc<StatusBuffer>>>,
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
            inherited: Mutex::default(),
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
    #[inline]
    pub fn allocate(&self, bytes: u64) -> Result<Block> {
        let Some(size) = block_size(bytes) else {
            return Err(self.backend().info().out_of_memory(bytes, "no device has that much"));
        };
        if !self.context.caches_memory {
            return self.allocate_afresh(bytes.max(1));
        }
        if self.is_extent(size) {
            return self.allocate_extent(bytes.next_multiple_of(PAGE).max(HUGE_PAGE as u64));
        }
        let cached = self.free.lock().take(size);
        cached.map_or_else(|| self.allocate_afresh(size), Ok)
    }

    #[inline]
    fn is_extent(&self, bytes: u64) -> bool {
        bytes >= HUGE_PAGE as u64 && self.context.is_host
    }

    fn allocate_extent(&self, bytes: u64) -> Result<Block> {
        if let Some(block) = self.free.lock().take_extent(bytes) {
            return Ok(block);
        }
        self.unmap_extents(|free| free.surplus_extent(bytes));
        let mapped = bytes.next_multiple_of(HUGE_PAGE as u64);
        let block = Block { address: self.allocate_from_driver(mapped)?, bytes };
        let mut free = self.free.lock();
        free.count(block);
        if mapped > bytes {
            free.add_extent(Block { address: block.address + bytes, bytes: mapped - bytes });
        }
        Ok(block)
    }

    /// Gives each extent that `next` removes back to the system.
    fn unmap_extents(&self, next: impl Fn(&mut FreeLists) -> Option<Block>) {
        let mut free = self.free.lock();
        while let Some(block) = next(&mut free) {
            // SAFETY: the host's large blocks come from `pages`, and it has finished every command.
            unsafe { pages::unmap(block.address, block.bytes) };
        }
    }

    fn allocate_from_driver(&self, size: u64) -> Result<u64> {
        self.backend().allocate(size).or_else(|_| {
            self.context.queues().iter().for_each(|queue| queue.trim());
            self.backend().allocate(size)
        })
    }

    fn allocate_afresh(&self, size: u64) -> Result<Block> {
        if self.free.lock().is_bloated() {
            self.trim();
        }
        let block = Block { address: self.allocate_from_driver(size)?, bytes: size };
        self.free.lock().count(block);
        Ok(block)
    }

    /// Takes back a block that only commands already ordered before this queue's next one use.
    #[inline]
    pub fn release(&self, block: Block) {
        if self.is_extent(block.bytes) {
            return self.free.lock().put_extent(block);
        }
        if self.context.caches_memory {
            return self.free.lock().put(block);
        }
        self.free.lock().used -= block.bytes;
        // SAFETY: such a device has finished every command.
        unsafe { self.backend().free(block.address, block.bytes) };
    }

    /// Gives the idle blocks back to the driver.
    pub fn trim(&self) {
        self.unmap_extents(FreeLists::idle_extent);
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
    pub fn follow(&self, other: &Self) -> Result<()> {
        if std::ptr::eq(self, other) {
            return Ok(());
        }
        // SAFETY: both handles are live, and an event may be destroyed while a stream waits for it.
        unsafe {
            let event = other.backend().record(other.handle, false)?;
            let waited = self.backend().wait(self.handle, event);
            other.backend().destroy_event(event);
            waited
        }
    }

    /// Notes that this queue uses results of `other`, and so is affected by the same faults.
    pub fn inherit_faults(&self, other: &Self) {
        if std::ptr::eq(self, other) {
            return;
        }
        let mut words = other.inherited.lock().clone();
        words.extend(other.status.get().cloned());
        let mut inherited = self.inherited.lock();
        for word in words {
            if word.is_due.load(Ordering::Acquire) && !inherited.iter().any(|known| Arc::ptr_eq(known, &word)) {
                inherited.push(word);
            }
        }
    }

    /// The address of the status word.
    pub fn status(&self) -> Result<u64> {
        if self.status.get().is_none() {
            let address = self.backend().allocate(STATUS_BYTES)?;
            let status = StatusBuffer { context: self.context.clone(), address, is_due: AtomicBool::new(false) };
            // SAFETY: the word is kept by this queue, or dropped after a wait.
            unsafe { self.submit(Command::Zero { address, bytes: STATUS_BYTES })? };
            if let Err(_second) = self.status.set(Arc::new(status)) {
                self.quiesce();
            }
        }
        Ok(self.status.wait().address)
    }

    /// Notes that a launch which may set the status word has been submitted.
    pub fn expect_fault(&self) {
        self.status.get().inspect(|status| status.is_due.store(true, Ordering::Release));
    }

    /// Runs `submit` with the address that kernels print to.
    pub fn with_console(&self, submit: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { self.context.console.lend(self.backend(), self.handle, submit) }
    }

    /// The text of the launches that have just been queued, unless a stream is held.
    pub fn await_printed(&self) -> Result<String> {
        self.context.console.expect();
        self.take_printed()
    }

    fn take_printed(&self) -> Result<String> {
        // SAFETY: the handle is live.
        unsafe { self.context.console.take(self.backend(), self.handle) }
    }

    /// Writes any text that is overdue. Reports a fault of this queue, once, or an inherited one that its own queue has
    /// not reported yet.
    pub fn check(&self) -> Result<()> {
        print::write(&self.take_printed()?);
        self.take_fault()
            .inspect_err(|fault| self.context.capture.get().iter().for_each(|observer| observer.note_fault(fault)))
    }

    fn take_fault(&self) -> Result<()> {
        // Holding the lock keeps a thread from passing while another is still reading the word.
        let mut unreported = self.unreported.lock();
        unreported.take().map_or(Ok(()), Err)?;
        let mut found = fault::Status::default();
        if let Some(own) = self.status.get().filter(|own| own.is_due.swap(false, Ordering::AcqRel)) {
            let taken = self.read(own).and_then(|it| if it.is_set() { self.clear(own).map(|()| it) } else { Ok(it) });
            found = taken.inspect_err(|_| self.expect_fault())?;
        }
        let mut inherited = self.inherited.lock();
        for word in &*inherited {
            if !found.is_set() && word.is_due.load(Ordering::Acquire) {
                found = self.read(word)?;
            }
        }
        inherited.clear();
        found.take()
    }

    fn read(&self, status: &StatusBuffer) -> Result<fault::Status> {
        let mut copy = fault::Status::default();
        // SAFETY: both are a status.
        unsafe { self.copy_now(Direction::Download, (&raw mut copy) as u64, status.address, size_of_val(&copy))? };
        Ok(copy)
    }

    fn clear(&self, status: &StatusBuffer) -> Result<()> {
        // SAFETY: the word is live until the wait is over.
        unsafe { self.submit(Command::Zero { address: status.address, bytes: STATUS_BYTES })? };
        self.drain()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.quiesce();
        self.trim();
        if !self.borrowed {
            // SAFETY: the stream is idle and ours.
            unsafe { self.backend().destroy_stream(self.handle) };
        }
    }
}

/// What a GPU's graph does first to the status at `address`. Its calls have the same numbers in every replay, so one
/// that failed would otherwise keep the later ones from writing.
pub(crate) fn forget_call(address: u64) -> Command<'static> {
    Command::Zero { address: address + offset_of!(fault::Status, call) as u64, bytes: size_of::<u64>() as u64 }
}
