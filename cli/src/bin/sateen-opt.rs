//! The command `sateen-opt`, with all of MLIR's dialects and passes.

use std::process::ExitCode;

fn main() -> ExitCode {
    sateen_cli::opt(std::env::args_os().collect()).into()
}
