//! Stopping a compile between kernels, for a host such as Python that only notes a signal while Sateen runs.

use std::sync::OnceLock;

use crate::{Error, Result};

/// Watches for interruptions of one thread, until it is dropped.
pub trait Watch: Sync {
    /// Whether one has come. Any thread may ask.
    fn is_interrupted(&self) -> bool;

    /// Handles what has come, on the watched thread. An error ends the compile, which otherwise goes on.
    fn handle(&self) -> std::result::Result<(), Box<dyn std::error::Error + Send + Sync>>;
}

/// Starts to watch the calling thread, if anything can interrupt it.
pub type Watcher = fn() -> Option<Box<dyn Watch>>;

static WATCHER: OnceLock<Watcher> = OnceLock::new();

/// Has `watcher` watch every later compile. Only the first call counts.
pub fn watch_compiles(watcher: Watcher) {
    _ = WATCHER.set(watcher);
}

/// The watch over one compile, if there is any.
pub(crate) struct Interruptions(Option<Box<dyn Watch>>);

impl Interruptions {
    pub fn watch() -> Self {
        Self(WATCHER.get().and_then(|watcher| watcher()))
    }

    pub fn are_pending(&self) -> bool {
        self.0.as_ref().is_some_and(|watch| watch.is_interrupted())
    }

    pub fn handle(&self) -> Result<()> {
        match &self.0 {
            Some(watch) if watch.is_interrupted() => watch.handle().map_err(|cause| Error::Interrupted { cause }),
            _ => Ok(()),
        }
    }
}
