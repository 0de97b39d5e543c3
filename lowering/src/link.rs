//! Linking an object in memory.
//!
//! The output goes down a pipe. For a regular file, lld would install LLVM's signal handlers in the process, and
//! lengthen a list of files to remove that it never frees and walks on every link.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::thread;

use sateen_dialects::ir::link_elf;

fn path(file: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn file_in_memory(bytes: &[u8]) -> io::Result<File> {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"sateen-object".as_ptr(), libc::MFD_CLOEXEC) };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all(bytes).map(|()| file)
}

/// Links one object with lld's `flags`.
pub fn link(object: &[u8], flags: &[&str]) -> Result<Vec<u8>, String> {
    let failed = |error: io::Error| format!("cannot link: {error}");
    let (input, (mut reader, writer)) = (file_in_memory(object).map_err(failed)?, io::pipe().map_err(failed)?);
    let (from, to) = (path(&input), path(&writer));
    let words = [&["ld.lld", "--threads=1", &from, "-o", &to], flags].concat();
    let words: Vec<_> = words.into_iter().map(|word| CString::new(word).expect("no flag holds a NUL")).collect();
    let mut code = Vec::new();
    thread::scope(|scope| {
        let reading = thread::Builder::new().spawn_scoped(scope, || reader.read_to_end(&mut code)).map_err(failed)?;
        let linked = link_elf(&words);
        drop(writer);
        reading.join().expect("reading does not panic").map_err(failed).and(linked)
    })?;
    Ok(code)
}
