//! The compiled math functions against mpmath, through `scripts/measure_math.py`, which holds the bounds.

use std::path::{Path, PathBuf};
use std::process::Command;

fn check(device: &str) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let python = std::env::var_os("SATEEN_TEST_PYTHON").map_or(root.join(".tools/venv/bin/python"), PathBuf::from);
    let cache = tempfile::tempdir().unwrap();
    let output = Command::new(&python)
        .arg(root.join("scripts/measure_math.py"))
        .args([env!("CARGO_BIN_EXE_sateen"), "--device", device, "--samples", "2000"])
        .env("SATEEN_CACHE_DIR", cache.path().join("cache"))
        .output()
        .unwrap_or_else(|error| panic!("cannot run {}: {error}; `make test` installs it", python.display()));
    let [table, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && table.contains("ULP"), "on {device}:\n{table}{errors}");
}

#[test]
fn math_is_accurate_on_the_cpu() {
    check("cpu");
}

#[test]
fn math_is_accurate_in_ptx() {
    check("sim:sm_80");
}

#[test]
fn math_is_accurate_in_amd_code() {
    check("sim:gfx942");
}
