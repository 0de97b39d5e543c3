//! `sateen selftest`: the conformance suite on one device, and on a real GPU its speed.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use sateen::conformance::{self, Tally};
use sateen::{Array, Cache, Compiler, DType, Device, Dim, Graph, Tensor};

use crate::output::Outputs;
use crate::run::median_us;

#[derive(Args)]
pub struct Flags {
    /// The device, as for `run` [default: the first GPU, else cpu]
    #[arg(long, value_name = "D")]
    device: Option<String>,
    /// How many random graphs to run
    #[arg(long, value_name = "N", default_value = "100")]
    graphs: u64,
    /// The seed of the first random graph
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,
    /// Run only the checks whose names start so, such as case/ or ops/reduce
    #[arg(long, value_name = "PREFIX", default_value = "")]
    only: String,
    /// Also time the benchmark programs against a copy [default on a real GPU]
    #[arg(long)]
    time: bool,
    /// Also write all that is printed to a file
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

type Build = fn(&Tensor, &Tensor) -> Vec<Tensor>;

/// The benchmark programs that memory bounds, on two matrices, each with the passes that it must make over one.
const TIMED: [(&str, usize, Build); 4] = [
    ("relu", 2, |x, _| vec![(x * 2.0 + 1.0).relu()]),
    ("softmax", 2, |x, _| vec![x.softmax(1)]),
    ("add_norm", 3, |x, y| {
        vec![(x + y).layer_norm(&y.slice(0, 0..1).reshape([y.dim(1)]), &x.slice(0, 0..1).reshape([x.dim(1)]), 1e-5)]
    }),
    ("polyfit", 2, |x, y| {
        let (x2, error) = (x * x, (0.5 + x * x * 0.3) + x * (0.2 + 0.1 * (x * x)) - y);
        [&error * &error, &error * 2.0, &error * x, &error * &x2, &error * x2 * x].map(|term| term.sum(..)).into()
    }),
];

/// A line for a copy within the device, and one for each program, with their bytes a second.
fn timings(compiler: &Compiler, device: &Device) -> Result<String> {
    const CALLS: usize = 11;
    let shape = [if device.name().starts_with("sim:") { 4 } else { 32_768 }, 1024];
    let (x, y) = (Array::zeros(DType::F32, &shape, device)?, Array::zeros(DType::F32, &shape, device)?);
    // Untouched zeros could all be one page.
    [&x, &y].into_iter().try_for_each(|array| array.write(&vec![0.5_f32; array.len()]))?;
    let rate = |passes: usize, us: f64| (passes * x.len() * 4) as f64 / us / 1e3;
    let copy = rate(2, median_us(device, CALLS, || x.copy())?);
    let mut lines = format!("copy: {copy:.1} GB/s on {shape:?} f32\n");
    for (name, passes, build) in TIMED {
        let graph = Graph::new(name);
        let [first, second] = ["x", "y"].map(|name| graph.input(name, DType::F32, (Dim::ANY, shape[1])));
        let executable = compiler.compile(&graph.finish(build(&first, &second))?, device)?;
        executable.prepare(&[&x, &y])?;
        let us = median_us(device, CALLS, || executable.call(&[&x, &y]))?;
        let rate = rate(passes, us);
        writeln!(lines, "{name}: {us:.1} us, {rate:.1} GB/s, {:.0}% of the copy", 100.0 * rate / copy)?;
    }
    Ok(lines)
}

/// Prints as it goes, since a run can take minutes and a device can hang.
pub fn selftest(flags: &Flags) -> Result<()> {
    let device = flags.device.as_deref().map_or_else(|| Ok(Device::best()), sateen::open_device)?;
    let mut checks = conformance::checks(&device, flags.seed..flags.seed.saturating_add(flags.graphs));
    checks.retain(|check| check.name.starts_with(&flags.only));
    ensure!(!checks.is_empty(), "no check's name starts with '{}': try case/, ops/, sizes/ or random/", flags.only);
    let mut outputs = Outputs::default();
    let report_file = flags.report.as_ref().map(|path| outputs.file(path)).transpose()?;
    let mut report = String::new();
    let mut say = |text: String| {
        report += &text;
        crate::print(text.as_bytes())
    };
    say(format!("sateen {}\n{device}: {} ({})\n", sateen::BUILD, device.description(), device.target()))?;

    let compiler = Compiler::new().with_cache(Cache::in_memory());
    let (mut tally, mut failed) = (Tally::default(), 0);
    for check in &checks {
        match check.run(&compiler, &device) {
            Ok(compared) => tally += compared,
            Err(failure) => {
                failed += 1;
                say(format!("FAIL {}: {failure}\n", check.name))?;
            }
        }
    }
    let (passed, Tally { exact, bounded, unchecked }) = (checks.len() - failed, tally);
    say(format!(
        "{passed} passed, {failed} failed; elements: {exact} exact, {bounded} within bounds, {unchecked} left open\n"
    ))?;
    let is_simulated = device.name().starts_with("sim:");
    let mut timed = Ok(());
    if flags.time || !(device.is_cpu() || is_simulated) {
        say(if is_simulated { "these are the simulator's times, not a GPU's\n".into() } else { String::new() })?;
        timed = timings(&compiler, &device).and_then(say);
    }
    report_file.iter().try_for_each(|path| std::fs::write(path, &report))?;
    outputs.commit()?;
    ensure!(failed == 0, "{failed} of {} checks failed on {device}", checks.len());
    timed
}
