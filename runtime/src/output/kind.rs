//! Telling an earlier output from a file that someone else made, by how it starts.

use std::path::Path;

use crate::Bundle;

/// How much of a file's start tells its kind.
pub const HEAD_BYTES: u64 = 1 << 16;

/// What an output is. It may replace a file of its own kind, or an empty one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A program as Sateen prints it at any level, or a bundle.
    Code,
    /// A report or a plot of `run`, `bench` or `selftest`.
    Report,
    /// What MLIR's driver writes about its passes.
    PassLog,
    /// A file whose name Sateen chose, and whose extension therefore says what it is.
    Extension(&'static str),
    /// A file that the caller has read, and found fit to be replaced.
    Examined,
}

impl Kind {
    /// Whether the file at `path`, which starts with `head`, is of this kind.
    pub(super) fn matches(self, path: &Path, head: &[u8]) -> bool {
        let text = String::from_utf8_lossy(head);
        let starts_with_any = |starts: &[&str]| starts.iter().any(|start| text.starts_with(start));
        match self {
            _ if text.trim().is_empty() => true,
            Self::Code => Bundle::is_bundle(head) || head.starts_with(b"ML\xefR") || is_ir(&text) || is_listing(&text),
            Self::Report => is_report(&text),
            Self::PassLog => starts_with_any(&["[thread ", "[{\"name\": ", "[]", "--- !", "RMRK"]),
            Self::Extension(extension) => path.extension().is_some_and(|own| own == extension),
            Self::Examined => true,
        }
    }

    pub(super) fn describe(self) -> String {
        match self {
            Self::Code => "code that Sateen wrote".into(),
            Self::Report => "a report that Sateen wrote".into(),
            Self::PassLog => "a log of passes".into(),
            Self::Extension(extension) => format!("a .{extension} file"),
            Self::Examined => "an earlier output".into(),
        }
    }
}

/// MLIR as its printer writes it: aliases, and then a module or a function with numbered arguments.
fn is_ir(text: &str) -> bool {
    let is_alias = |line: &str| {
        line.starts_with(['#', '!']) && line.split_once(" = ").is_some_and(|(name, _)| !name.contains(' '))
    };
    let is_preamble = |line: &&str| line.is_empty() || *line == "// -----" || is_alias(line);
    let mut lines = text.lines().skip_while(is_preamble);
    let Some(first) = lines.next() else { return text.contains(" = loc(") };
    let starts = ["module {", "module @", "module attributes {", "\"builtin.module\"(", "\"func.func\"("];
    let is_printed = starts.iter().any(|start| first.starts_with(start))
        || (first.starts_with("func.func ") && first.contains("(%arg0: "));
    is_printed && !lines.any(is_handwritten)
}

/// Whether a line has what the printer drops: a comment, or a name for a function's first argument.
fn is_handwritten(line: &str) -> bool {
    let line = line.trim_start();
    let parameters = line.strip_prefix("func.func ").and_then(|rest| rest.split_once("(%"));
    parameters.is_some_and(|(_, names)| !names.starts_with("arg0: "))
        || (line.starts_with("//") && !line.starts_with("// -----"))
}

/// LLVM IR or assembly, under the comment that names its kernel.
fn is_listing(text: &str) -> bool {
    ["; kernel ", "# kernel ", "// kernel "].iter().any(|start| text.starts_with(start))
        && ["; ModuleID", "\t.file", "\t.text", "\t.amdgcn_target", "\n.version"].iter().any(|mark| text.contains(mark))
}

fn is_report(text: &str) -> bool {
    let packed: String = text.split_whitespace().take(8).collect();
    let json_starts = [r#"{"compile_ms":"#, r#"{"benchmarks":[{"axes":"#, r#"{"benchmarks":[],"#];
    let is_json = json_starts.iter().any(|start| packed.starts_with(start));
    let is_table = text.starts_with("# Benchmark Results\n") || text.starts_with("Benchmark,Device,Device Name,");
    let is_plot = text.starts_with("<svg ") && text.contains(">Roofline of ");
    let is_selftest = text.starts_with("sateen ") && text.lines().next().is_some_and(|line| line.contains(" (build "));
    is_json || is_table || is_plot || is_selftest
}
