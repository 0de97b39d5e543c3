//! `sateen-opt`: MLIR's own `opt` driver, with Sateen's dialects, passes and pipelines.
//!
//! The driver would overwrite any file, and deletes its output when it fails. So it writes to memory, and the file
//! that `-o` names is written here.

use std::ffi::{CString, OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sateen::runtime::output::{Kind, Outputs};

use crate::process::FAILURE;

/// The driver's other flags that name a file to write.
const SIDE_OUTPUTS: [(&str, Kind); 5] = [
    ("mlir-generate-reproducer", Kind::Code),
    ("mlir-pass-pipeline-crash-reproducer", Kind::Code),
    ("log-actions-to", Kind::PassLog),
    ("profile-actions-to", Kind::PassLog),
    ("remarks-output-file", Kind::PassLog),
];

/// The words, with those in the file for each `@FILE`.
fn expand(words: Vec<OsString>) -> Vec<OsString> {
    let read = |word: &OsStr| {
        let text = fs::read(OsStr::from_bytes(word.as_bytes().strip_prefix(b"@")?)).ok()?;
        Some(shlex::bytes::split(&text)?.into_iter().map(OsString::from_vec).collect())
    };
    words.into_iter().flat_map(|word| read(&word).unwrap_or_else(|| vec![word])).collect()
}

/// Takes every use of a flag out of `words`, and gives the last value. LLVM reads one dash or two, and `=` or a space.
fn take(words: &mut Vec<OsString>, flag: &str) -> Option<PathBuf> {
    let mut value = None;
    let mut others = Vec::new();
    let mut rest = words.drain(..).peekable();
    while let Some(word) = rest.next() {
        let name = word.as_bytes().strip_prefix(b"--").or(word.as_bytes().strip_prefix(b"-"));
        match name.and_then(|name| name.strip_prefix(flag.as_bytes())) {
            Some([]) if rest.peek().is_some() => value = rest.next(),
            Some([b'=', given @ ..]) => value = Some(OsStr::from_bytes(given).into()),
            _ => others.push(word),
        }
    }
    drop(rest);
    *words = others;
    value.map(PathBuf::from)
}

fn file_in_memory() -> io::Result<File> {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"sateen-output".as_ptr(), libc::MFD_CLOEXEC) };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new.
    Ok(unsafe { File::from_raw_fd(descriptor) })
}

pub fn run(command_line: Vec<OsString>, driver: fn(&[CString]) -> bool) -> Result<u8> {
    // Ignoring the signal would make LLVM report a reader that has had enough as a fatal error.
    // SAFETY: no handler is installed.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let mut command_line = command_line.into_iter();
    let name = command_line.next().unwrap_or_default();
    let mut words = expand(command_line.collect());
    let output = take(&mut words, "o").filter(|path| path != "-");
    let side_outputs = SIDE_OUTPUTS.map(|(flag, kind)| Some((flag, kind, take(&mut words, flag)?)));

    // Only the driver knows which word is the input, so every file that the others name counts as one.
    let mut outputs = Outputs::default();
    words.iter().for_each(|word| outputs.protect(Path::new(word)));
    outputs.protect(Path::new("/dev/stdin"));
    // The driver's own threads have small stacks, and it aborts if it cannot start one.
    let mut added = vec![name, "--mlir-disable-threading".into()];
    for (flag, kind, path) in side_outputs.into_iter().flatten() {
        if path != Path::new("-") {
            outputs.claim(&path, kind)?;
        }
        added.extend([format!("--{flag}").into(), path.into()]);
    }
    let mut written = None;
    if let Some(path) = output {
        outputs.claim(&path, Kind::Code)?;
        let file = file_in_memory().with_context(|| format!("cannot write {}", path.display()))?;
        added.push(format!("-o=/proc/self/fd/{}", file.as_raw_fd()).into());
        written = Some((path, file));
    }

    let words = added.into_iter().chain(words).map(|word| CString::new(word.into_vec()));
    let words = words.collect::<Result<Vec<_>, _>>()?;
    let succeeded = sateen::internal::on_compile_thread(|| {
        sateen_lowering::register();
        Ok(driver(&words))
    })?;
    if !succeeded {
        return Ok(FAILURE);
    }
    if let Some((path, mut file)) = written {
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        outputs.write(&path, &bytes)?;
        outputs.commit()?;
    }
    Ok(0)
}
