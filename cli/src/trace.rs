//! `sateen trace`.

use std::fmt::Write;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::Args;
use sateen::runtime::Error;
use sateen::runtime::output::Outputs;
use sateen::trace::CaptureOptions;

use crate::run::{CallFlags, DeviceFlag};

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    call: CallFlags,
    #[command(flatten)]
    device: DeviceFlag,
    /// Trace only this block of each launch, or those from FIRST up to but not including END [default: all]
    #[arg(long, value_name = "N|FIRST..END", value_parser = blocks)]
    blocks: Option<Range<u64>>,
    /// The records that the buffer holds [default: 1048576]
    #[arg(long, value_name = "N")]
    capacity: Option<u64>,
    /// Replay the call as a captured graph
    #[arg(long)]
    graph: bool,
    /// Where FUNCTION.pftrace goes [default: the current folder]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
}

fn blocks(text: &str) -> Result<Range<u64>> {
    Ok(match text.split_once("..") {
        Some((first, end)) => first.parse()?..end.parse()?,
        None => text.parse().map(|only: u64| only..only.saturating_add(1))?,
    })
}

fn with_flags(error: Error) -> anyhow::Error {
    match error {
        Error::TraceFull { records, .. } => anyhow!("{error} (--capacity {records}, or --blocks 0)"),
        other => other.into(),
    }
}

pub fn trace(flags: &Flags) -> Result<String> {
    // A capture picks a name that is free, so only the folder needs checking.
    let mut outputs = Outputs::default();
    flags.output.iter().try_for_each(|folder| outputs.folder(folder))?;
    let source = crate::Source::Program(flags.call.source.read_program()?);
    let device = flags.call.open(flags.device.name(), &source)?;
    let executable = flags.call.load(&source, &flags.call.source.compiler()?, &device)?;
    let arguments = flags.call.arguments(&executable)?;
    let arguments: Vec<_> = arguments.iter().collect();

    let name = executable.signature().name.replace(|c: char| !c.is_alphanumeric(), "_");
    let options = flags.output.iter().fold(CaptureOptions::new(name), CaptureOptions::folder);
    let options = flags.blocks.clone().into_iter().fold(options, CaptureOptions::blocks);
    let capture = flags.capacity.into_iter().fold(options, CaptureOptions::capacity).open(&device)?;
    let graph = flags.graph.then(|| device.stream().capture(|stream| executable.call_on(stream, &arguments)));
    let graph = graph.transpose()?;
    let call = || graph.as_ref().map_or_else(|| executable.call(&arguments).map(drop), |(graph, _)| graph.replay());
    // The first call loads the kernels and touches new memory.
    call()?;
    capture.clear()?;
    call()?;

    let mut said = String::new();
    for (number, launch) in capture.launches().map_err(with_flags)?.iter().enumerate() {
        let summary = launch.summary.as_ref().map_or("no block was traced".into(), ToString::to_string);
        writeln!(said, "launch {number}, kernel {}: {summary}", launch.kernel)?;
    }
    writeln!(said, "wrote {}", capture.export()?.display())?;
    outputs.commit()?;
    Ok(said)
}
