//! The command `sateen`.

use std::process::ExitCode;

fn main() -> ExitCode {
    sateen_cli::sateen(std::env::args_os().collect()).into()
}
