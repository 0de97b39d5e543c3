//! What each verb does when all is well.

use crate::{Folder, succeeded};

#[test]
fn the_report_counts_launches_and_compiles_until_the_cache_is_warm() {
    let folder = Folder::new();
    let command = "run relu.mlir --device cpu --threads 1 --input random:1000 --report report.json";
    let counts = || ["launches", "compiled"].map(|key| folder.report()[key].as_u64().unwrap());
    let cold = folder.run(command);
    assert!(cold.starts_with("result 0: tensor<1000xf32> [") && cold.contains("...] min 0.0, max "), "{cold}");
    assert_eq!(counts(), [1, 1]);
    assert!(folder.report()["compile_ms"].is_f64() && folder.report()["median_us"].is_null());
    assert!(folder.run(&format!("{command} --repeat 3")).starts_with(&cold));
    assert_eq!(counts(), [1, 0]);
    assert!(folder.report()["median_us"].is_f64());
    assert_ne!(folder.run(&format!("{command} --seed 1")), cold);

    assert!(folder.run("cache").contains(": 2 entries"));
    assert!(folder.run("cache clear").contains("removed 2 entries"));
    assert_eq!(folder.run(&format!("{command} --no-fusion")), cold);
    assert_eq!(counts(), [3, 3]);
}

#[test]
fn every_form_of_the_syntax_runs() {
    let folder = Folder::new();
    for (function, shapes, last) in [
        ("elementwise", "3x8 8", "result 1: tensor<3x8xi1>"),
        ("shapes", "2x3x8", "result 2: tensor<2x3xi64> [0, 1, 2, 0, 1, 2]"),
        ("indexing", "100x8 4", "result 1: tensor<4xi64> [0, 1, 2, 3]"),
        ("reductions", "2x1", "result 2: tensor<2xi64> [0, 0]"),
        ("layers", "2x4x5x32 32x32 32 32", "mean 0.03125"),
        ("stretches", "3x16 3x2 1", "result 1: tensor<3x16xi32>"),
        ("ordered", "3x10 3x1", "result 0: tensor<3x10xf32>"),
        ("images", "2x4x8x8 6x2x3x3", "result 0: tensor<2x6x4x4xf32>"),
    ] {
        let inputs: String = shapes.split(' ').map(|shape| format!(" --input random:{shape}")).collect();
        let said = folder.run(&format!("run syntax.mlir --device cpu --function {function} {inputs}"));
        assert!(said.lines().last().unwrap().contains(last), "{said}");
    }
}

#[test]
fn a_bundle_runs_on_each_target_and_a_simulator_gives_its_counters() {
    let folder = Folder::new();
    let expected = folder.run("run relu.mlir --device cpu --input random:4096");
    folder.run("compile relu.mlir --target host,sm_80 --target gfx942 --emit bundle -o relu.bundle");
    assert_eq!(folder.run("run relu.bundle --device cpu --input random:4096"), expected);
    for device in ["sim:sm_90a", "sim:gfx942"] {
        let said = folder.run(&format!("run relu.bundle --device {device} --input random:4096 --report report.json"));
        assert!(said.starts_with(&expected) && said.contains("; stored 16384 bytes in 512 sectors"), "{said}");
        assert_eq!(folder.report()["kernels"][0]["loaded_bytes"], 16384);
    }
    folder.fails("run relu.bundle --device sim:gfx950", 1, "relu.bundle: the bundle has no code for sim:gfx950");
    folder.fails("run relu.bundle --device cpu --function other", 1, "there is no function 'other', only relu");
    folder.fails("compile relu.bundle --target host", 1, "a bundle is compiled already");
    folder.write("cut.bundle", &std::fs::read(folder.path("relu.bundle")).unwrap()[..500]);
    folder.fails("run cut.bundle", 1, "cut.bundle: the bundle is truncated or damaged");
}

#[test]
fn compile_writes_loadable_files_and_stages_that_run() {
    let folder = Folder::new();
    for (target, extension) in [("host", ".so"), ("sm_80", ".ptx"), ("gfx942", ".hsaco")] {
        folder.run(&format!("compile relu.mlir --target {target} --emit binary -o {target}"));
        let files = folder.list(target);
        assert!(!files.is_empty() && files.iter().all(|file| file.ends_with(extension)), "{files:?}");
    }
    folder.run("compile relu.mlir --target host --emit tile -o tile.mlir");
    let mut piped = folder.command("run - --device cpu --input random:5");
    piped.stdin(std::fs::File::open(folder.path("tile.mlir")).unwrap());
    assert_eq!(succeeded(piped.output().unwrap()), folder.run("run relu.mlir --device cpu --input random:5"));
}

#[test]
fn sateen_opt_runs_the_same_stages_among_upstreams_passes() {
    let folder = Folder::new();
    let opt = |flags: &str| succeeded(folder.opt(flags).output().unwrap());
    let fused = opt(
        "--sateen-target-aarch64 --sateen-check --sateen-simplify --sateen-fuse --mlir-print-local-scope relu.mlir",
    );
    assert_eq!(fused.trim(), folder.run("compile relu.mlir --target aarch64 --emit fuse").trim());
    assert!(opt("--sateen-pipeline-sm_90a --symbol-dce --mlir-print-op-generic relu.mlir").contains("\"llvm.func\""));
    assert!(opt("--help").contains("--sateen-pipeline-gfx950"));
}

#[test]
fn sateen_opt_runs_no_stage_out_of_turn() {
    let folder = Folder::new();
    let planned = "relu.mlir --sateen-check --sateen-simplify --sateen-fuse --sateen-plan";
    succeeded(folder.opt(&format!("{planned} -o planned.mlir")).output().unwrap());
    succeeded(folder.opt("planned.mlir --sateen-tile --sateen-vectorize").output().unwrap());
    for (words, cause) in [
        ("relu.mlir --sateen-simplify", "the stage 'simplify' needs check first: add --sateen-check"),
        ("relu.mlir --sateen-check --sateen-plan", "needs simplify, fuse first: add --sateen-simplify --sateen-fuse"),
        ("planned.mlir --sateen-fuse", "the stage 'fuse' has run already: this is the output of 'plan'"),
        ("planned.mlir --sateen-tile --sateen-layout", "has no stage 'layout'"),
        ("planned.mlir --sateen-target-sm_80", "not for sm_80"),
    ] {
        let output = folder.opt(words).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && output.stdout.is_empty() && said.contains(cause), "{words}: {said}");
    }
    folder.fails("compile planned.mlir --target sm_80", 1, "not for sm_80");
}

#[test]
fn a_reader_that_has_had_enough_gets_no_complaint() {
    let folder = Folder::new();
    for mut command in [folder.opt("relu.mlir"), folder.command("compile relu.mlir --target host --emit fuse")] {
        let writer = std::io::pipe().unwrap().1;
        assert_eq!(String::from_utf8_lossy(&command.stdout(writer).output().unwrap().stderr), "");
    }
}

#[test]
fn explain_devices_and_selftest_describe_the_program_and_the_machine() {
    let folder = Folder::new();
    let explained = folder.run("explain syntax.mlir --function layers");
    assert!(explained.starts_with("kernel ") && explained.contains(": remark: "), "{explained}");
    let devices = folder.run("devices");
    assert!(
        devices.starts_with("cpu ") && devices.contains("(default)") && devices.contains("sim:gfx950"),
        "{devices}"
    );
    let said = folder.run("selftest --device sim:sm_80 --only random/ --graphs 2 --time --report report.txt");
    assert!(
        said.contains("2 passed, 0 failed") && said.contains("not a GPU's") && said.contains("polyfit: "),
        "{said}"
    );
    assert_eq!(std::fs::read_to_string(folder.path("report.txt")).unwrap(), said);
}

#[test]
fn trace_summarises_each_launch_and_writes_a_new_file() {
    let folder = Folder::new();
    let trace = "trace relu.mlir --input random:20000 --output traces";
    let said = folder.run(&format!("{trace} --device sim:gfx942 --blocks 1"));
    for part in ["launch 0, kernel ", "waves traced: ", "  load ", "  main loop ", "modelled", "traces/relu.pftrace"] {
        assert!(said.contains(part), "{said}");
    }
    assert!(!folder.run(&format!("{trace} --device cpu --graph --blocks 0..2")).contains("modelled"));
    assert!(folder.run(&format!("{trace} --device cpu --blocks 99999")).contains("no block was traced"));
    folder.fails(&format!("{trace} --device sim:sm_80 --capacity 3"), 1, "or --blocks 0");
    folder.fails(&format!("{trace} --blocks first"), 2, "--blocks");
    assert_eq!(folder.list("traces"), ["relu-2.pftrace", "relu-3.pftrace", "relu.pftrace"]);
}
