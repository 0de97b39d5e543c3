//! A snapshot of one stage's output for each `ir/STAGE/BEHAVIOUR.mlir`. Review changes with `cargo insta review`.
//!
//! A file is for `x86-64-v3` unless its module names another target. It goes through every stage up to its own, but for
//! those that its `sateen.stage` says are behind it.

use std::fs;
use std::path::{Path, PathBuf};

use sateen_dialects::ir::{Attr, Module};
use sateen_lowering::{all_stages, run_until};
use sateen_passes::target::TARGET;

fn inputs(stage: &str) -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/ir").join(stage);
    let files = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    files.filter(|file| file.extension().is_some_and(|extension| extension == "mlir")).collect()
}

/// The remarks, and then the module.
fn output(stage: &str, file: &Path) -> String {
    let module = Module::parse("input.mlir", &fs::read_to_string(file).unwrap()).unwrap();
    if module.op().attr(TARGET).is_none() {
        module.op().set_attr(TARGET, Attr::string(module.op().location(), "x86-64-v3"));
    }
    run_until(&module, Some(stage)).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
    module.remarks().iter().map(|remark| format!("// remark: {remark}\n")).chain([module.op().print()]).collect()
}

#[test]
fn stages_give_their_snapshots() {
    for stage in all_stages() {
        for file in inputs(stage.name) {
            let name = file.file_stem().unwrap().to_str().unwrap();
            let mut settings = insta::Settings::clone_current();
            settings.set_snapshot_path(file.parent().unwrap());
            settings.set_prepend_module_to_snapshot(false);
            settings.set_omit_expression(true);
            settings.bind(|| insta::assert_snapshot!(name, output(stage.name, &file)));
        }
    }
}

#[test]
fn every_stage_has_a_snapshot() {
    let bare: Vec<_> = all_stages().iter().map(|stage| stage.name).filter(|stage| inputs(stage).is_empty()).collect();
    assert!(bare.is_empty(), "{bare:?}");
}
