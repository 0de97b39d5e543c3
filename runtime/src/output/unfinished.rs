//! The process's temporary files and new folders, for a signal's handler to remove.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

/// Oldest first. Not one of the runtime's locks, which a handler could not take.
static PATHS: Mutex<Vec<CString>> = Mutex::new(Vec::new());

/// A file or an empty folder that is removed when this is dropped, unless it is kept.
pub struct Unfinished {
    pub path: PathBuf,
    is_kept: bool,
}

impl Unfinished {
    pub fn new(path: &Path) -> Self {
        PATHS.lock().unwrap_or_else(PoisonError::into_inner).extend(CString::new(path.as_os_str().as_bytes()));
        Self { path: path.into(), is_kept: false }
    }

    pub fn keep(mut self) {
        self.is_kept = true;
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        if !self.is_kept {
            _ = std::fs::remove_file(&self.path).or_else(|_| std::fs::remove_dir(&self.path));
        }
        let is_other = |path: &CString| path.as_bytes() != self.path.as_os_str().as_bytes();
        PATHS.lock().unwrap_or_else(PoisonError::into_inner).retain(is_other);
    }
}

/// Removes all that no [`Outputs`](super::Outputs) has committed. It neither allocates nor waits.
pub fn remove_unfinished() {
    let Ok(paths) = PATHS.try_lock() else { return };
    for path in paths.iter().rev() {
        // SAFETY: the path is a C string.
        unsafe {
            if libc::unlink(path.as_ptr()) != 0 {
                libc::rmdir(path.as_ptr());
            }
        }
    }
}
