//! Hashes the compiler's own build for the cache's keys, and lists the conformance cases.

use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// All that decides what is compiled, or how a cache entry is laid out.
///
/// A packaged crate has no siblings. It depends on their exact version instead, and Cargo records its commit.
const SOURCES: [&str; 10] = [
    "src",
    "dialects/build.rs",
    "dialects/cpp",
    "dialects/src",
    "dialects/td",
    "lowering/src",
    "passes/src",
    "runtime/src",
    "Cargo.lock",
    ".cargo_vcs_info.json",
];

/// The files at or under `path`, in order.
fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let nested = fs::read_dir(path)?.map(|entry| files(&entry?.path())).collect::<io::Result<Vec<_>>>()?;
    let mut files = nested.concat();
    files.sort();
    Ok(files)
}

fn main() -> Result<(), Box<dyn Error>> {
    let llvm = sateen_toolchain::llvm_config(&["--version"])?;
    let mut hasher = DefaultHasher::new();
    for source in SOURCES.map(Path::new).into_iter().filter(|source| source.exists()) {
        println!("cargo::rerun-if-changed={}", source.display());
        for file in files(source)? {
            (&file, fs::read(&file)?).hash(&mut hasher);
        }
    }
    let version = env::var("CARGO_PKG_VERSION")?;
    println!("cargo::rustc-env=SATEEN_BUILD={version} (build {:016x}, LLVM {llvm})", hasher.finish());

    let mut cases = String::new();
    for text in files(&Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("src/conformance/cases"))? {
        if let (Some(name), true) = (text.file_stem(), text.extension().is_some_and(|extension| extension == "mlir")) {
            cases += &format!("({name:?}, include_str!({text:?}), include_bytes!({:?})),", text.with_extension("npz"));
        }
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("cases.rs"), format!("&[{cases}]"))?)
}
