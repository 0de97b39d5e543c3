//! The commands `sateen` and `sateen-opt`, which share this module's copy of the compiler.
//!
//! Each ends the process itself, as its binary does. It has taken the signals from Python, which cannot go on.

use std::ffi::OsString;

use pyo3::prelude::*;

#[pyfunction]
pub fn run_sateen(command_line: Vec<OsString>) {
    std::process::exit(sateen_cli::sateen(command_line).into())
}

#[pyfunction]
pub fn run_sateen_opt(command_line: Vec<OsString>) {
    std::process::exit(sateen_cli::small_opt(command_line).into())
}
