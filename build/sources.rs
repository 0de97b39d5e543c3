//! The files that can change what is compiled, or how a cache entry is laid out.
//!
//! They are found by following the manifests, so a new crate is in the cache's keys without being listed anywhere.

use std::collections::BTreeSet;
use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

use toml::{Table, Value};

const MANIFEST: &str = "Cargo.toml";
/// The library's own folder is the whole workspace, so its sources are named.
const OWN: [&str; 3] = [MANIFEST, "build", "src"];
/// A packaged crate has no siblings. It depends on their exact version instead, and Cargo records its commit.
const PINS: [&str; 2] = ["Cargo.lock", ".cargo_vcs_info.json"];
/// The folders of a crate that Cargo never builds into its library.
const UNLINKED: [&str; 3] = ["benches", "examples", "tests"];

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn manifest(folder: &Path) -> Result<Table> {
    let path = folder.join(MANIFEST);
    Ok(fs::read_to_string(&path).map_err(|cause| format!("{}: {cause}", path.display()))?.parse()?)
}

/// The folders of the local crates that the library in `root` is built from, directly or not.
fn crates(root: &Path) -> Result<BTreeSet<PathBuf>> {
    let workspace = manifest(root)?;
    let shared = workspace.get("workspace").and_then(|table| table.get("dependencies"));
    let mut found = BTreeSet::new();
    let mut pending = vec![root.to_owned()];
    while let Some(folder) = pending.pop() {
        let own = manifest(&folder)?;
        let by_target = own.get("target").and_then(Value::as_table).into_iter().flat_map(Table::values);
        let sections = by_target.filter_map(Value::as_table).chain([&own]);
        let lists = sections.flat_map(|section| ["dependencies", "build-dependencies"].map(|kind| section.get(kind)));
        for (name, dependency) in lists.flatten().filter_map(Value::as_table).flatten() {
            let (base, declared) = if dependency.get("workspace").is_some() {
                (root, shared.and_then(|shared| shared.get(name)))
            } else {
                (&*folder, Some(dependency))
            };
            if let Some(path) = declared.and_then(|declared| declared.get("path")?.as_str()) {
                let path = base.join(path).canonicalize()?;
                if found.insert(path.clone()) {
                    pending.push(path);
                }
            }
        }
    }
    Ok(found)
}

/// The files and folders, in order. `root` is the library's folder, as a canonical path.
pub fn sources(root: &Path) -> Result<BTreeSet<PathBuf>> {
    let mut sources = BTreeSet::from(OWN.map(|name| root.join(name)));
    sources.extend(PINS.map(|name| root.join(name)).into_iter().filter(|path| path.exists()));
    for folder in crates(root)? {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            let is_other_crate = path.join(MANIFEST).exists();
            if !is_other_crate && !UNLINKED.iter().any(|name| path.ends_with(name)) {
                sources.insert(path);
            }
        }
    }
    Ok(sources)
}
