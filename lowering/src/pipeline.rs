//! Each target's stages in order, and their registration as MLIR passes.
//!
//! A stage stamps the module with its name, so that printed IR resumes where it stopped.

use std::sync::Once;

use sateen_dialects::ir::{Attr, Module, Op, PassDefinition, Result, register_pipeline};
pub use sateen_passes::kernel::STAGE;
use sateen_passes::target::{TARGET, TARGETS, Target};
use sateen_passes::{GRAPH_TO_TILES, Stage};

/// The stages of `target`, in order.
pub fn stages(target: &Target) -> Vec<Stage> {
    [GRAPH_TO_TILES, crate::lowering(target).stages].concat()
}

/// The stages of all targets, each once.
pub fn all_stages() -> Vec<Stage> {
    let mut all = Vec::<Stage>::new();
    for stage in TARGETS.iter().flat_map(stages) {
        if all.iter().all(|known| known.name != stage.name) {
            all.push(stage);
        }
    }
    all
}

fn flags(stages: &[Stage]) -> String {
    stages.iter().map(|stage| format!("sateen-{}", stage.name)).collect::<Vec<_>>().join(",")
}

fn stamp(module: Op, name: &str, value: &str) -> Result {
    module.set_attr(name, Attr::string(module.location(), value));
    Ok(())
}

/// Registers each stage as `sateen-STAGE`, and for each target `sateen-target-NAME` and `sateen-pipeline-NAME`.
pub fn register() {
    static DONE: Once = Once::new();
    DONE.call_once(|| {
        for stage in all_stages() {
            let run = Box::new(move |module| (stage.run)(module).and_then(|()| stamp(module, STAGE, stage.name)));
            PassDefinition { flag: flags(&[stage]), summary: stage.summary.into(), run }.register();
        }
        let host = Target::named("host").map(|target| ("host", target));
        for (name, target) in TARGETS.iter().map(|target| (target.name, target)).chain(host) {
            let flag = format!("sateen-target-{name}");
            let passes = format!("{flag},{}", flags(&stages(target)));
            let run = Box::new(|module| stamp(module, TARGET, target.name));
            PassDefinition { flag, summary: format!("Sets the module's target to {name}"), run }.register();
            register_pipeline(format!("sateen-pipeline-{name}"), format!("Runs every stage for {name}"), &passes);
        }
    });
}

/// Runs the stages that `module` has not been through, up to and including `last`, or else all of them.
pub fn run_until(module: &Module, last: Option<&str>) -> Result {
    register();
    let target = Target::of(module.op())?;
    let stages = stages(target);
    let after = |name: &str| match stages.iter().position(|stage| stage.name == name) {
        Some(position) => Ok(position + 1),
        None => {
            let known: Vec<_> = stages.iter().map(|stage| stage.name).collect();
            Err(module.op().error(format!("{} has no stage '{name}': expected {}", target.name, known.join(", "))))
        }
    };
    let start = module.op().string(STAGE).as_deref().map_or(Ok(0), after)?;
    let end = last.map_or(Ok(stages.len()), after)?;
    if start < end { module.run(&flags(&stages[start..end])) } else { Ok(()) }
}
