//! No command writes over its input, another of its outputs, or a file of another kind.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use crate::{Folder, identity, succeeded};

/// A command for each flag that writes a file, which `@` stands for.
const WRITERS: [&str; 13] = [
    "run relu.mlir --device cpu --input x.npy --report @",
    "compile relu.mlir --target host --emit fuse -o @",
    "compile relu.mlir --target host --emit lower-cpu -o @",
    "compile relu.mlir --target host --emit llvm -o @",
    "compile relu.mlir --target host --emit bundle -o @",
    "compile relu.mlir --target host -o @",
    "compile relu.mlir --target aarch64 -o @",
    "compile relu.mlir --target sm_80 -o @",
    "compile relu.mlir --target gfx942 -o @",
    "bench relu.mlir -q -d sim:sm_80 --input x.npy --json @",
    "bench relu.mlir -q -d sim:sm_80 --input x.npy --csv @",
    "bench relu.mlir -q -d sim:sm_80 --input x.npy --md @",
    "selftest --device cpu --only case/reduce-u8 --report @",
];
const PLOT: &str = "bench relu.mlir -q -d cpu --input x.npy --timeout 0.1 --no-batch --plot @";
const TUNE: &str = "tune relu.mlir --device sim:sm_80 --input x.npy --budget 0 --tuning @";

fn folder() -> Folder {
    let folder = Folder::new();
    folder.python("np.save('x.npy', np.float32([-1, 2]))");
    folder
}

/// Runs a command that must refuse to write `name`, and leave it as it was.
#[track_caller]
fn refuses(folder: &Folder, words: &str, name: &str, cause: &str) {
    let before = folder.read(name);
    folder.fails(&words.replace('@', name), 1, cause);
    assert!(folder.read(name) == before, "{words} changed {name}");
}

#[test]
fn an_input_is_refused_under_any_of_its_names() {
    let folder = folder();
    symlink("relu.mlir", folder.path("link")).unwrap();
    fs::hard_link(folder.path("relu.mlir"), folder.path("twin")).unwrap();
    fs::create_dir(folder.path("sub")).unwrap();
    for words in WRITERS.into_iter().chain([PLOT, TUNE]).filter(|words| words.contains("relu.mlir")) {
        for name in ["relu.mlir", "sub/../relu.mlir", "link", "twin"] {
            refuses(&folder, words, name, "it is the input relu.mlir");
        }
        if words.contains("x.npy") {
            refuses(&folder, words, "x.npy", "it is the input x.npy");
        }
    }
    // These are of the kind that is written, so only their being inputs keeps them.
    folder.run("compile relu.mlir --target host --emit fuse -o fused.mlir");
    refuses(&folder, "compile fused.mlir --target host --emit tile -o @", "fused.mlir", "it is the input");
    fs::rename(folder.path("x.npy"), folder.path("0.npy")).unwrap();
    refuses(&folder, "run relu.mlir --device cpu --input @ -o .", "0.npy", "it is the input");
    let fused = folder.read("fused.mlir");
    let mut piped = folder.command("compile - --target host --emit tile -o fused.mlir");
    assert!(!piped.stdin(File::open(folder.path("fused.mlir")).unwrap()).output().unwrap().status.success());
    assert_eq!(folder.read("fused.mlir"), fused);
}

#[test]
fn a_file_of_another_kind_is_refused_before_the_work() {
    let folder = folder();
    folder.write("notes.txt", "# kernel ideas\n");
    folder.write("package.json", r#"{"name": "mine"}"#);
    for name in ["notes.txt", "package.json", "syntax.mlir"] {
        for words in WRITERS.into_iter().chain([PLOT]) {
            refuses(&folder, words, name, "it exists and is not");
        }
        refuses(&folder, TUNE, name, "this is not a tuning file");
    }
    for body in ["func.func @f(%x: tensor<f32>) {", "// Why it is so.\n  func.func @f(%arg0: tensor<f32>) {"] {
        folder.write("mine.mlir", format!("module {{\n  {body}\n    return\n  }}\n}}\n"));
        refuses(&folder, WRITERS[1], "mine.mlir", "it exists and is not");
    }
    folder.run(&WRITERS[0].replace('@', "report.json"));
    assert_eq!(folder.report()["compiled"], 1);
    folder.run("compile relu.mlir --target host --emit bundle -o relu.bundle");
    refuses(&folder, WRITERS[0], "relu.bundle", "is not a report");
    fs::create_dir(folder.path("out")).unwrap();
    symlink("../notes.txt", folder.path("out/0.npy")).unwrap();
    refuses(&folder, "run relu.mlir --device cpu --input x.npy -o out", "notes.txt", "is not a .npy file");
}

#[test]
fn an_empty_file_and_an_earlier_output_are_replaced_through_a_link_and_keep_their_mode() {
    let folder = folder();
    symlink("real", folder.path("link")).unwrap();
    for words in WRITERS.into_iter().chain([PLOT, TUNE]) {
        folder.write("real", "");
        fs::set_permissions(folder.path("real"), Permissions::from_mode(0o660)).unwrap();
        for _ in 0..2 {
            let old = fs::metadata(folder.path("real")).unwrap().ino();
            folder.run(&words.replace('@', "link"));
            let new = fs::metadata(folder.path("real")).unwrap();
            assert!(new.ino() != old && new.len() > 0 && new.mode() & 0o777 == 0o660, "{words}");
        }
        assert!(folder.path("link").is_symlink());
    }
    for (fixture, words) in [("cli/tests/fixtures/format-1.bundle", 4), ("bench/tests/fixtures/format-1.json", 9)] {
        folder.write("real", fs::read(format!("{}/{fixture}", crate::ROOT)).unwrap());
        folder.run(&WRITERS[words].replace('@', "real"));
    }
}

#[test]
fn two_outputs_cannot_be_one_file() {
    let folder = folder();
    symlink("report", folder.path("link")).unwrap();
    for words in [
        "run relu.mlir --input x.npy -o out --report out/0.npy",
        "bench relu.mlir --json report --csv ./report",
        "bench relu.mlir --plot report --md link",
    ] {
        folder.fails(words, 1, "it is also the output");
    }
    assert!(!folder.path("out").exists() && !folder.path("report").exists());
}

#[test]
fn a_stream_is_written_where_it_stands() {
    let folder = folder();
    folder.run("bench relu.mlir -q -d sim:sm_80 --input x.npy --json /dev/null --csv /dev/null");
    let words = WRITERS[0].replace('@', "/dev/stdout");
    let printed = folder.run(&words);
    assert!(printed.contains("compile_ms") && printed.contains("[0.0, 5.0]"), "{printed}");
    folder.write("log", "earlier\n");
    let log = File::options().append(true).open(folder.path("log")).unwrap();
    succeeded(folder.command(&words).stdout(log).output().unwrap());
    let log = String::from_utf8(folder.read("log")).unwrap();
    assert!(log.starts_with("earlier\n{") && log.ends_with("[0.0, 5.0]\n"), "{log}");
}

#[test]
fn what_an_earlier_run_left_in_the_folder_is_pointed_out_and_stays() {
    let folder = folder();
    let warning = |words: &str| String::from_utf8(folder.command(words).output().unwrap().stderr).unwrap();
    folder.write("two.mlir", identity(&[("f32".into(), String::new()), ("f32".into(), String::new())]));
    assert_eq!(warning("run two.mlir --device cpu --input random --input random -o out"), "");
    folder.write("out/mine.npy", "mine");
    let said = warning("run relu.mlir --device cpu --input x.npy -o out");
    assert_eq!(said, "warning: out also holds files that this run did not write: 1.npy\n");
    assert_eq!(folder.list("out"), ["0.npy", "1.npy", "mine.npy"]);
    for _ in 0..2 {
        assert_eq!(warning("compile relu.mlir --target sm_80 --emit binary -o kernels"), "");
    }
    assert!(warning("compile relu.mlir --target gfx942 --emit binary -o kernels").contains(".ptx"));
}

#[test]
fn sateen_opt_follows_the_same_rules() {
    let folder = folder();
    let opt = |words: &str| folder.opt(words).output().unwrap();
    for flags in ["--mlir-print-debuginfo", "--emit-bytecode", "--mlir-print-op-generic", "--sateen-check", ""] {
        succeeded(opt(&format!("relu.mlir {flags} -o out.mlir")));
    }
    assert_eq!(folder.read("out.mlir"), opt("relu.mlir").stdout);
    folder.write("flags", "-o 'x.npy'");
    for (words, name, cause) in [
        ("out.mlir --sateen-check -o out.mlir", "out.mlir", "it is the input"),
        ("--o=./out.mlir out.mlir", "out.mlir", "it is the input"),
        ("relu.mlir -o syntax.mlir", "syntax.mlir", "it exists and is not"),
        ("relu.mlir @flags", "x.npy", "it exists and is not"),
        ("relu.mlir --mlir-generate-reproducer x.npy", "x.npy", "it exists and is not"),
        ("relu.mlir --sateen-plan -o out.mlir", "out.mlir", "needs check"),
    ] {
        let before = folder.read(name);
        let output = opt(words);
        assert!(output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains(cause), "{words}");
        assert!(folder.read(name) == before, "{words}");
    }
    for flag in ["mlir-generate-reproducer", "log-actions-to", "profile-actions-to"] {
        for _ in 0..2 {
            succeeded(opt(&format!("relu.mlir --sateen-check --{flag}={flag}")));
        }
    }
}
