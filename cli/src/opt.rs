//! `sateen-opt`: MLIR's own `opt` driver, with Sateen's dialects, passes and pipelines.

use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;
use std::process::ExitCode;

/// The passes recurse as deep as a program is long.
const STACK_BYTES: usize = 256 << 20;

fn main() -> anyhow::Result<ExitCode> {
    // Rust ignores the signal, and LLVM would then report a reader that has had enough as a fatal error.
    // SAFETY: no handler is installed.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let arguments = std::env::args_os().map(|word| CString::new(word.into_vec())).collect::<Result<Vec<_>, _>>()?;
    let driver = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
        sateen_lowering::register();
        sateen_dialects::ir::opt_main(&arguments)
    })?;
    Ok(if driver.join().unwrap_or(false) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
