//! Captures of generated kernels, of kernels in IR text, and of kernels in Rust.

mod captures;
mod generated;
mod kernels;
mod text;

use std::path::{Path, PathBuf};
use std::process::Command;

use sateen::Device;
use sateen::trace::Summary;
use serde_json::Value;

use crate::GPUS;

/// A CPU that no other test's capture is open on.
fn own_cpu() -> Device {
    Device::cpu_with_threads(2).unwrap()
}

fn gpus() -> impl Iterator<Item = Device> {
    GPUS.into_iter().map(|target| sateen_sim::open(target).unwrap())
}

fn devices() -> impl Iterator<Item = Device> {
    gpus().chain([own_cpu()])
}

/// Each phase's name and count.
fn counts(summary: &Summary) -> Vec<(&str, usize)> {
    summary.phases.iter().map(|phase| (phase.name.as_str(), phase.count)).collect()
}

/// The instructions that a simulated GPU executes for `work`.
fn instructions(device: &Device, work: impl FnOnce()) -> u64 {
    sateen_sim::take_counters(device);
    work();
    sateen_sim::take_counters(device).unwrap().iter().map(|kernel| kernel.counters.instructions()).sum()
}

struct Track {
    name: String,
    slices: Vec<Value>,
}

impl Track {
    /// Each slice's name and value, indented by a dot for each slice around it.
    fn outline(&self) -> Vec<String> {
        let line = |slice: &Value| {
            let value = slice.get("value").map(|value| format!(" {value}")).unwrap_or_default();
            let indent = ".".repeat(slice["depth"].as_u64().unwrap() as usize);
            format!("{indent}{}{value}", slice["name"].as_str().unwrap())
        };
        self.slices.iter().map(line).collect()
    }
}

/// The tracks of an exported file, as Perfetto's schema reads them.
fn tracks(file: &Path) -> Vec<Track> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let python = std::env::var_os("SATEEN_TEST_PYTHON").map_or(root.join(".tools/venv/bin/python"), PathBuf::from);
    let output = Command::new(&python).arg(root.join("tests/trace/slices.py")).arg(file).output();
    let output = output.unwrap_or_else(|cause| panic!("{}: {cause}; `make test` installs it", python.display()));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let track = |track: Value| Track {
        name: track["name"].as_str().unwrap().into(),
        slices: track["slices"].as_array().unwrap().clone(),
    };
    serde_json::from_slice::<Vec<Value>>(&output.stdout).unwrap().into_iter().map(track).collect()
}
