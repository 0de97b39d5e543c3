//! Says what to install if MLIR is missing. This crate needs no other, so that comes before the bindings can fail.

use std::path::Path;

#[allow(dead_code)]
#[path = "src/lib.rs"]
mod toolchain;

const FILES: [&str; 4] = ["bin/mlir-tblgen", "include/mlir-c/IR.h", "lib/libMLIRCAPIIR.a", "lib/liblldELF.a"];

const ADVICE: &str = "Sateen needs LLVM, MLIR, LLD and libclang 22 with their static libraries. On Debian:
  apt-get install libmlir-22-dev mlir-22-tools llvm-22-dev libclang-22-dev libclang-common-22-dev lld-22 liblld-22-dev \
libpolly-22-dev libxml2-dev libz3-dev libzstd-dev zlib1g-dev g++
Then put their llvm-config first on the PATH:
  export PATH=/usr/lib/llvm-22/bin:$PATH";

fn check(variable: &str) -> Result<(), String> {
    let version = toolchain::llvm_config_by(variable, &["--version"])?;
    if !version.starts_with("22.") {
        return Err(format!("llvm-config is of version {version}"));
    }
    let prefix = toolchain::llvm_config_by(variable, &["--prefix"])?;
    let missing = FILES.iter().find(|file| !Path::new(&prefix).join(file).exists());
    missing.map_or(Ok(()), |file| Err(format!("{prefix} has no {file}")))
}

fn main() {
    if let Err(cause) = [toolchain::PREFIX, "TABLEGEN_220_PREFIX"].into_iter().try_for_each(check) {
        let message = format!("MLIR 22 was not found: {cause}.\n{ADVICE}");
        message.lines().for_each(|line| println!("cargo::error={line}"));
    }
}
