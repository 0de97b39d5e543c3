//! Host memory: small blocks from the heap, large ones straight from the system, on huge pages.

use std::alloc::{self, Layout};
use std::io;

use crate::plan::ALIGNMENT;

pub(crate) const HUGE_PAGE: usize = 2 << 20;
/// A multiple of every system's ordinary page.
pub(crate) const PAGE: u64 = 64 << 10;

fn small(bytes: u64) -> Option<Layout> {
    Layout::from_size_align(bytes as usize, ALIGNMENT as usize).ok().filter(|layout| layout.size() < HUGE_PAGE)
}

/// The address of `bytes`, which is not 0, aligned to [`ALIGNMENT`].
pub(crate) fn allocate(bytes: u64) -> io::Result<u64> {
    if let Some(layout) = small(bytes.max(1)) {
        // SAFETY: the size is not 0.
        let address = unsafe { alloc::alloc_zeroed(layout) };
        return if address.is_null() { Err(io::ErrorKind::OutOfMemory.into()) } else { Ok(address as u64) };
    }
    let length = (bytes as usize).checked_next_multiple_of(HUGE_PAGE).ok_or(io::ErrorKind::OutOfMemory)?;
    let padded = length.checked_add(HUGE_PAGE).ok_or(io::ErrorKind::OutOfMemory)?;
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: this makes a new mapping, and then trims and advises only that.
    unsafe {
        let mapped = libc::mmap(std::ptr::null_mut(), padded, protection, flags, -1, 0);
        if mapped == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let skipped = (mapped as usize).next_multiple_of(HUGE_PAGE) - mapped as usize;
        let start = mapped.byte_add(skipped);
        if skipped > 0 {
            libc::munmap(mapped, skipped);
        }
        libc::munmap(start.byte_add(length), HUGE_PAGE - skipped);
        libc::madvise(start, length, libc::MADV_HUGEPAGE);
        Ok(start as u64)
    }
}

/// Frees a block.
///
/// # Safety
///
/// It came from [`allocate`] with this size, and is not used again.
pub(crate) unsafe fn free(address: u64, bytes: u64) {
    // SAFETY: the size picks the same source as it did in `allocate`.
    unsafe {
        match small(bytes.max(1)) {
            Some(layout) => alloc::dealloc(address as *mut u8, layout),
            None => unmap(address, bytes.next_multiple_of(HUGE_PAGE as u64)),
        }
    }
}

/// Frees any range of [`PAGE`]s in large blocks.
///
/// # Safety
///
/// The blocks came from [`allocate`], and the range is not used or freed again.
pub(crate) unsafe fn unmap(address: u64, bytes: u64) {
    // SAFETY: passed on to the caller.
    unsafe { libc::munmap(address as *mut _, bytes as usize) };
}

/// A block that grows on demand and frees itself.
#[derive(Default)]
pub(crate) struct Scratch {
    address: u64,
    bytes: u64,
}

impl Scratch {
    /// The address of at least `bytes`.
    pub fn reserve(&mut self, bytes: u64) -> io::Result<*mut u8> {
        if bytes > self.bytes {
            // Tiles that are sized to fill a cache fit it only if their pages are contiguous.
            let bytes = if bytes > HUGE_PAGE as u64 / 16 { bytes.max(HUGE_PAGE as u64) } else { bytes };
            *self = Self { address: allocate(bytes)?, bytes };
        }
        Ok(self.address as *mut u8)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.bytes > 0 {
            // SAFETY: `reserve` allocated it.
            unsafe { free(self.address, self.bytes) }
        }
    }
}
