//! Runs the tools of the LLVM installation that Sateen is built against. For build scripts only.

use std::path::{Path, PathBuf};
use std::process::Command;

/// The variable by which MLIR's bindings find the installation. Without it they use the `llvm-config` on the `PATH`.
pub const PREFIX: &str = "MLIR_SYS_220_PREFIX";

/// What `program` prints.
pub fn run(program: &Path, arguments: &[&str]) -> Result<String, String> {
    match Command::new(program).args(arguments).output() {
        Ok(output) if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).into()),
        Ok(output) => Err(format!("{} failed: {}", program.display(), String::from_utf8_lossy(&output.stderr))),
        Err(cause) => Err(format!("cannot run {}: {cause}", program.display())),
    }
}

/// The answer of the `llvm-config` that `variable` leads to. The build script runs again if that changes.
pub fn llvm_config_by(variable: &str, arguments: &[&str]) -> Result<String, String> {
    println!("cargo::rerun-if-env-changed={variable}");
    let tools = std::env::var_os(variable).map(|prefix| PathBuf::from(prefix).join("bin")).unwrap_or_default();
    run(&tools.join("llvm-config"), arguments).map(|answer| answer.trim().into())
}

/// The answer of the installation's `llvm-config`.
pub fn llvm_config(arguments: &[&str]) -> Result<String, String> {
    llvm_config_by(PREFIX, arguments)
}
