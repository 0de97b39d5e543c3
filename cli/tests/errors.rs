//! An error ends with a message and a status, and leaves nothing behind.

use std::process::Stdio;

use crate::Folder;

#[test]
fn each_error_names_its_cause() {
    let folder = Folder::new();
    folder.write("bad.mlir", "func.func @f(\n  oops");
    folder.write("binary.mlir", [0xff, 0x00]);
    folder.write("wide.mlir", [0xff, 0xfe]);
    for (words, cause) in [
        ("run missing.mlir", "error: missing.mlir: No such file"),
        ("run bad.mlir", "bad.mlir:1:14: error: expected non-function type\nfunc.func @f(\n             ^"),
        ("run wide.mlir", "wide.mlir: this is UTF-16"),
        ("run binary.mlir", "binary.mlir: expected graph text, but byte 0 is not UTF-8"),
        ("run syntax.mlir", "there are 10 functions, so choose one: elementwise, shapes"),
        ("run syntax.mlir --function nope", "there is no function 'nope', only elementwise"),
        ("run relu.mlir --device tpu", "unknown device 'tpu': expected cpu, cuda:N, hip:N or sim:TARGET"),
        ("run relu.mlir --device sim:sm_1", "unknown device 'sim:sm_1'"),
        ("run relu.mlir --device cuda:999", "no NVIDIA"),
        ("run relu.mlir --device hip:999", "no AMD"),
        ("run relu.mlir", "no input for argument 0 (tensor<?xf32>) of relu"),
        ("run relu.mlir --input random", "its shape is not static"),
        ("run relu.mlir --input random:3y", "expected a shape such as random:32x768"),
        ("run relu.mlir --input random:1 --input random:1", "no argument is left for it, as relu takes 1"),
        ("run relu.mlir --input random:999999999999999999", "out of memory"),
        ("compile relu.mlir --target z80", "unknown target 'z80': expected host, x86-64-v3"),
        ("compile relu.mlir --target host --emit nope", "cannot emit 'nope' for host: expected check, simplify"),
        ("compile relu.mlir --target host --emit binary", "--emit binary needs -o FOLDER"),
        ("compile relu.mlir --target host,aarch64", "only --emit bundle takes several targets"),
        ("compile relu.mlir --target host -o missing/out.s", "cannot write missing/out.s"),
        ("selftest --only nope", "no check's name starts with 'nope'"),
    ] {
        folder.fails(words, 1, cause);
    }
    for (words, cause) in [
        ("run relu.mlir --nope", "--nope"),
        ("run relu.mlir --threads 0", "--threads"),
        ("compile relu.mlir", "--target"),
    ] {
        folder.fails(words, 2, cause);
    }
}

#[test]
fn a_failure_leaves_no_output_and_damages_none() {
    let folder = Folder::new();
    folder.run("compile relu.mlir --target host --emit bundle -o kept.bundle");
    let kept = folder.read("kept.bundle");
    let before = folder.list(".");
    folder.fails(
        "run relu.mlir --input random:3 --output out/nested --report missing/report.json",
        1,
        "missing/report",
    );
    folder.fails("compile relu.mlir --target host,z80 --emit bundle -o kept.bundle", 1, "z80");
    folder.fails("compile syntax.mlir --target host --emit bundle -o kept.bundle", 1, "functions");
    folder.fails("compile syntax.mlir --target host --emit binary -o out", 1, "functions");
    assert_eq!(folder.list("."), before);
    assert_eq!(folder.read("kept.bundle"), kept);
}

#[test]
fn a_closed_pipe_is_no_error_but_a_full_disk_is() {
    let folder = Folder::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let full = std::fs::File::create("/dev/full").unwrap();
    for (stdout, status, said) in [(Stdio::from(writer), 0, ""), (full.into(), 1, "error: standard output")] {
        let output = folder.command("compile relu.mlir --target host").stdout(stdout).output().unwrap();
        assert_eq!(output.status.code(), Some(status));
        assert!(output.stderr.starts_with(said.as_bytes()) && output.stderr.is_empty() == said.is_empty());
    }
}
