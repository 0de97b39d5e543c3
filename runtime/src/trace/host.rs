//! Writes the records of CPU kernels.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering};
use std::time::Instant;

use super::abi::{EventCode, Kind, RECORD_BYTES, Record, UNIT_SHIFT};

/// A [`super::abi::Recorder`].
///
/// # Safety
///
/// `buffer` and `limit` describe a live trace buffer, which nothing reads until the launch is over.
pub unsafe extern "C" fn record(buffer: u64, limit: u64, launch: u64, point: u64, code: u32, value: i64) {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    static THREADS: AtomicU16 = AtomicU16::new(0);
    thread_local!(static THREAD: u16 = THREADS.fetch_add(1, Ordering::Relaxed));
    let now = || EPOCH.elapsed().as_nanos() as u64;
    // A range leaves out the cost of its own records.
    let early = EventCode::unpack(code).is_some_and(|code| code.kind != Kind::Start).then(now);
    // SAFETY: the buffer starts with the cursor, and each slot below the limit is given to one caller.
    unsafe {
        let slot = AtomicU64::from_ptr(buffer as *mut u64).fetch_add(RECORD_BYTES, Ordering::Relaxed);
        if slot < limit {
            let place = u32::from(THREAD.with(|thread| *thread)) | (libc::sched_getcpu() as u32) << UNIT_SHIFT;
            let record = (buffer + RECORD_BYTES + slot) as *mut Record;
            record.write(Record { launch: launch as u32, block: point as u32, place, code, time: 0, value });
            (*record).time = early.unwrap_or_else(now);
        }
    }
}
