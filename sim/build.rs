//! Links LLVM's AMD disassembler statically.
//!
//! The archives are named for the final link and not bundled, so a program that also holds the compiler
//! gets one copy of LLVM.

use std::error::Error;
use std::path::Path;

const COMPONENTS: [&str; 4] = ["amdgpudisassembler", "amdgpudesc", "amdgpuinfo", "mcdisassembler"];

fn llvm_config(query: &str) -> Result<String, String> {
    sateen_toolchain::llvm_config(&[&["--link-static", query][..], &COMPONENTS].concat())
}

fn main() -> Result<(), Box<dyn Error>> {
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
