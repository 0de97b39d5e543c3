//! `sateen compile` and `sateen explain`.

use std::fmt::Write;
use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use sateen::{Compiler, Emit};

use crate::SourceFlags;
use crate::output::Outputs;

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    source: SourceFlags,
    /// host, x86-64-v3, x86-64-v4, aarch64, or a GPU such as sm_90a or gfx942; a bundle takes several
    #[arg(long, value_name = "T", required = true, value_delimiter = ',')]
    target: Vec<String>,
    /// A stage's name, llvm, asm, binary or bundle
    #[arg(long, value_name = "LEVEL", default_value = "asm")]
    emit: String,
    /// The file to write instead of standard output; for `binary`, the folder
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,
}

pub fn compile(flags: &Flags) -> Result<Vec<u8>> {
    let (program, compiler) = (flags.source.read_program()?, flags.source.compiler()?);
    let targets: Vec<_> = flags.target.iter().map(String::as_str).collect();
    let mut outputs = Outputs::default();
    let bytes = match (flags.emit.as_str(), &targets[..]) {
        ("bundle", _) => {
            ensure!(flags.output.is_some() || !std::io::stdout().is_terminal(), "--emit bundle needs -o FILE");
            compiler.bundle(&program, &targets)?.to_bytes()
        }
        ("binary", [target]) => {
            let folder = flags.output.as_ref().context("--emit binary needs -o FOLDER")?;
            let files = compiler.binaries(&program, target)?;
            outputs.folder(folder)?;
            files.iter().try_for_each(|file| outputs.write(&folder.join(&file.name), &file.bytes))?;
            return outputs.commit().map(|()| Vec::new());
        }
        ("llvm", [target]) => compiler.emit(&program, target, Emit::Llvm)?.into(),
        ("asm", [target]) => compiler.emit(&program, target, Emit::Assembly)?.into(),
        (stage, [target]) => {
            let stages = Compiler::stages(target)?;
            let known = stages.join(", ");
            ensure!(
                stages.contains(&stage),
                "cannot emit '{stage}' for {target}: expected {known}, llvm, asm, binary or bundle"
            );
            compiler.emit(&program, target, Emit::Stage(stage))?.into()
        }
        _ => bail!("only --emit bundle takes several targets"),
    };
    let Some(path) = &flags.output else { return Ok(bytes) };
    outputs.write(path, &bytes)?;
    outputs.commit().map(|()| Vec::new())
}

#[derive(Args)]
pub struct ExplainFlags {
    #[command(flatten)]
    source: SourceFlags,
    /// The target, as for `compile`
    #[arg(long, value_name = "T", default_value = "host")]
    target: String,
}

pub fn explain(flags: &ExplainFlags) -> Result<String> {
    let explanation = flags.source.compiler()?.explain(&flags.source.read_program()?, &flags.target)?;
    let mut said = String::new();
    for kernel in &explanation.kernels {
        writeln!(said, "kernel {}: {} buffers", kernel.name, kernel.buffers)?;
    }
    for remark in &explanation.remarks {
        writeln!(said, "{remark}")?;
    }
    Ok(said)
}
