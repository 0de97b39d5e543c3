//! A store of compiled code by key, in memory and on disk.
//!
//! The disk is never a reason to fail: an entry that is missing, damaged or cannot be written costs a recompile.

mod disk;

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Condvar;

use self::disk::Disk;
use crate::Result;
use crate::sync::{Lazy, Mutex, Section};

type Key = [u8; 32];

const MEMORY_LIMIT: usize = 32 << 20;

/// Compiled code that outlives a compile, and with a folder, the process.
///
/// What the folder holds is loaded and run. Checksums catch damage, not forgery, so do not fill it from a source that
/// you would not take a shared library from.
pub struct Cache {
    recent: Mutex<Recent>,
    /// The keys that some thread is making.
    pending: parking_lot::Mutex<HashSet<Key>>,
    finished: Condvar,
    /// The folder, or why there is none.
    disk: Result<Disk, String>,
}

/// What a cache's folder holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStats {
    /// The number of entries.
    pub entries: u64,
    /// The disk space that they take.
    pub bytes: u64,
    /// The most that they may take.
    pub limit: u64,
}

impl Cache {
    /// The disk space that a folder takes at most, unless another limit is given.
    pub const DEFAULT_LIMIT: u64 = 1 << 30;

    /// The process's cache, in `$SATEEN_CACHE_DIR`, else `$XDG_CACHE_HOME/sateen`, else `~/.cache/sateen`.
    pub fn global() -> &'static Self {
        static CACHE: Lazy<Cache> = Lazy::new(|| {
            let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
            let base = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
            match variable("SATEEN_CACHE_DIR").or_else(|| Some(base()?.join("sateen"))) {
                Some(folder) => Cache::open(folder, Cache::DEFAULT_LIMIT),
                None => Cache::new(Err("neither SATEEN_CACHE_DIR nor HOME is set".into())),
            }
        });
        &CACHE
    }

    /// A cache in `folder`, which is made if need be, of at most `limit` bytes. If the folder cannot be made, or
    /// others can write to it, the cache works in memory alone and [`Cache::location`] says why.
    pub fn open(folder: impl AsRef<Path>, limit: u64) -> Self {
        let folder = folder.as_ref();
        Self::new(Disk::open(folder, limit).map_err(|cause| format!("cannot use {}: {cause}", folder.display())))
    }

    /// A cache with no folder.
    pub fn in_memory() -> Self {
        Self::new(Err("this cache is in memory only".into()))
    }

    fn new(disk: Result<Disk, String>) -> Self {
        Self { recent: Mutex::default(), pending: <_>::default(), finished: Condvar::new(), disk }
    }

    /// The folder, or why none is used.
    pub fn location(&self) -> Result<&Path, &str> {
        self.disk.as_ref().map(Disk::folder).map_err(String::as_str)
    }

    /// What the folder holds.
    pub fn stats(&self) -> Result<CacheStats> {
        self.disk.as_ref().map_or(Ok(CacheStats::default()), Disk::stats)
    }

    /// Removes every entry, and no other file.
    pub fn clear(&self) -> Result<()> {
        *self.recent.lock() = Recent::default();
        self.disk.as_ref().map_or(Ok(()), Disk::clear)
    }

    /// The entry for `key`.
    #[doc(hidden)]
    pub fn get(&self, key: Key) -> Option<Arc<[u8]>> {
        let remembered = self.recent.lock().get(&key);
        remembered.or_else(|| Some(self.remember(key, self.disk.as_ref().ok()?.read(&key)?)))
    }

    /// The entry for `key`, which `make` supplies if there is none. Threads and processes that want the same key
    /// wait for the first, processes only for a few seconds, so `make` must not itself come to wait for `key`.
    #[doc(hidden)]
    pub fn get_or_insert_with<E>(&self, key: Key, make: impl FnOnce() -> Result<Vec<u8>, E>) -> Result<Arc<[u8]>, E> {
        if let Some(entry) = self.get(key) {
            return Ok(entry);
        }
        // A forked child would wait for ever for the claim of a thread that it does not have.
        let _section = Section::enter();
        let _claim = self.claim(key);
        let lock = self.disk.as_ref().ok().and_then(|disk| disk.lock(&key).ok());
        if let Some(entry) = self.get(key) {
            return Ok(entry);
        }
        let entry = make()?;
        if let Some(lock) = lock {
            _ = lock.write(&key, &entry);
        }
        Ok(self.remember(key, entry.into()))
    }

    fn remember(&self, key: Key, entry: Arc<[u8]>) -> Arc<[u8]> {
        self.recent.lock().insert(key, entry.clone());
        entry
    }

    /// Waits until no other thread is making `key`.
    fn claim(&self, key: Key) -> Claim<'_> {
        let mut pending = self.pending.lock();
        while !pending.insert(key) {
            self.finished.wait(&mut pending);
        }
        Claim(self, key)
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cache").field(&self.location()).finish()
    }
}

struct Claim<'a>(&'a Cache, Key);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.pending.lock().remove(&self.1);
        self.0.finished.notify_all();
    }
}

/// The memory tier: entries with the time of their last use.
#[derive(Default)]
struct Recent {
    entries: HashMap<Key, (Arc<[u8]>, u64)>,
    bytes: usize,
    clock: u64,
}

impl Recent {
    fn get(&mut self, key: &Key) -> Option<Arc<[u8]>> {
        let (entry, used) = self.entries.get_mut(key)?;
        self.clock += 1;
        *used = self.clock;
        Some(entry.clone())
    }

    fn insert(&mut self, key: Key, entry: Arc<[u8]>) {
        self.clock += 1;
        self.bytes += entry.len();
        self.bytes -= self.entries.insert(key, (entry, self.clock)).map_or(0, |(old, _)| old.len());
        if self.bytes > MEMORY_LIMIT {
            let mut by_age: Vec<_> = self.entries.iter().map(|(key, (_, used))| (*used, *key)).collect();
            by_age.sort_unstable();
            for (_, key) in by_age {
                if self.bytes > MEMORY_LIMIT / 4 * 3 {
                    self.bytes -= self.entries.remove(&key).map_or(0, |(old, _)| old.len());
                }
            }
        }
    }
}
