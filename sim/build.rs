//! Links LLVM's AMD disassembler statically.
//!
//! The archives are named for the final link and not bundled, so a program that also holds the compiler
//! gets one copy of LLVM.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;

const PREFIX: &str = "LLVM_SYS_221_PREFIX";
const COMPONENTS: [&str; 4] = ["amdgpudisassembler", "amdgpudesc", "amdgpuinfo", "mcdisassembler"];

fn llvm_config(query: &str) -> Result<String, Box<dyn Error>> {
    let tool =
        std::env::var_os(PREFIX).map_or("llvm-config".into(), |path| PathBuf::from(path).join("bin/llvm-config"));
    match Command::new(&tool).args(["--link-static", query]).args(COMPONENTS).output() {
        Ok(output) if output.status.success() => Ok(String::from_utf8(output.stdout)?),
        Ok(output) => Err(format!("{}: {}", tool.display(), String::from_utf8_lossy(&output.stderr)).into()),
        Err(error) => Err(format!("cannot run {}: {error}; set {PREFIX} to LLVM 22's prefix", tool.display()).into()),
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed={PREFIX}");
    for flag in llvm_config("--libfiles")?.split_whitespace().chain(llvm_config("--system-libs")?.split_whitespace()) {
        let path = Path::new(flag);
        let stem = path.file_stem().and_then(|stem| stem.to_str()?.strip_prefix("lib"));
        match (flag.strip_prefix("-l"), stem, path.parent()) {
            (Some(name), ..) => println!("cargo::rustc-link-lib={name}"),
            (None, Some(name), Some(folder)) => {
                let kind = if flag.ends_with(".a") { "static:-bundle" } else { "dylib" };
                println!("cargo::rustc-link-search=native={}", folder.display());
                println!("cargo::rustc-link-lib={kind}={name}");
            }
            _ => return Err(format!("llvm-config named the unexpected library {flag}").into()),
        }
    }
    println!("cargo::rustc-link-lib=stdc++");
    Ok(())
}
