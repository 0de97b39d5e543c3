//! The threads that MLIR and LLVM run on.
//!
//! Both recurse as deep as a program is long, so they never run on a caller's stack, whose size is unknown.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, Scope, ScopedJoinHandle};

use sateen_runtime::sync::Section;

use crate::{Error, Result};

/// Only the pages that get used cost memory.
const STACK_BYTES: usize = 256 << 20;

fn spawn<'a, T: Send + 'a>(
    scope: &'a Scope<'a, '_>,
    work: impl FnOnce() -> T + Send + 'a,
) -> std::io::Result<ScopedJoinHandle<'a, T>> {
    let work = || {
        let _section = Section::join();
        work()
    };
    thread::Builder::new().name("sateen-compile".into()).stack_size(STACK_BYTES).spawn_scoped(scope, work)
}

fn join<T>(thread: ScopedJoinHandle<'_, T>) -> Result<T> {
    thread.join().map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref().copied());
        Error::internal(text.unwrap_or("a pass panicked"))
    })
}

/// Runs `work` on a thread of its own.
pub fn run<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    // MLIR, LLVM and the linker have locks of their own, which a forked child needs.
    let _section = Section::enter();
    thread::scope(|scope| {
        join(spawn(scope, work).map_err(|cause| Error::internal(format!("cannot start a thread: {cause}")))?)?
    })
}

/// Runs `work` on each item, on as many threads as there are cores. The error is that of the first item to have one.
pub fn map<I: Sync, T: Send + Sync>(items: &[I], work: impl Fn(&I) -> Result<T> + Sync) -> Result<Vec<T>> {
    if items.is_empty() {
        return Ok(Vec::new());
    }
    let results: Vec<_> = items.iter().map(|_| OnceLock::new()).collect();
    let next = AtomicUsize::new(0);
    let drain = || {
        while let position = next.fetch_add(1, Ordering::Relaxed)
            && let Some(item) = items.get(position)
        {
            _ = results[position].set(work(item));
        }
    };
    let count = thread::available_parallelism().map_or(1, usize::from).min(items.len());
    run(|| {
        thread::scope(|scope| {
            let helpers: Vec<_> = (1..count).filter_map(|_| spawn(scope, drain).ok()).collect();
            drain();
            helpers.into_iter().map(join).fold(Ok(()), Result::and)
        })
    })?;
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}
