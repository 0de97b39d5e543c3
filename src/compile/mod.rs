//! From a program to an executable, a bundle, or the text of any level in between.
//!
//! A program goes as a whole up to the stage `plan`. From there each kernel goes alone, as text.

pub(crate) mod costs;
mod fusions;
mod store;
mod threads;
mod tuned;

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use sateen_dialects::ir::{self, Attr, Module, Op};
use sateen_lowering::{STAGE, run_until, stages};
use sateen_passes::UNFUSED;
use sateen_passes::gpu::{DISTRIBUTE, TF32};
use sateen_passes::kernel::standalone_text;
use sateen_passes::plan::serialize;
use sateen_passes::plan::tuning::{Choice, SURVEYED, TUNING};
use sateen_passes::schedule::STREAMING_BYTES;
use sateen_passes::target::{Backend, TARGET, Target};
use sateen_runtime::plan::{Binary, Parameter, Plan};

pub(crate) use self::fusions::Fusions;
use self::store::{LazyKernels, Planned, Store};
use crate::kernel::Loaded;
use crate::tune::Tuning;
use crate::{Bundle, Cache, Device, Diagnostic, Error, Executable, Program, Result};

/// The last stage that sees a whole program.
const PLAN: &str = "plan";

/// Compiles [`Program`]s. Threads may share one, and clones share the cache.
///
/// A target is `host`, `x86-64-v3`, `x86-64-v4`, `aarch64`, or a GPU such as `sm_90a` or `gfx942`.
#[derive(Clone, Default)]
pub struct Compiler {
    unfused: bool,
    tf32: bool,
    /// What suits one device better than its target's own figure.
    streaming_bytes: Option<i64>,
    store: Arc<Store>,
    /// Without one, that of the environment is used.
    tuning: Option<Arc<Tuning>>,
}

/// A level at which [`Compiler::emit`] prints a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Emit<'a> {
    /// Graph text, before any stage.
    Source,
    /// MLIR after the named one of [`Compiler::stages`]. As a program, it resumes to the same binaries.
    Stage(&'a str),
    /// Each kernel's optimised LLVM IR.
    Llvm,
    /// Each kernel's assembly.
    Assembly,
}

/// One kernel as its device loads it: PTX, an AMD code object or a shared object.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelFile {
    /// The kernel's name with `.ptx`, `.hsaco` or `.so`, fit to be a file's.
    pub name: String,
    /// The file's contents.
    pub bytes: Vec<u8>,
}

/// What the compiler made of a program, and why.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// Every kernel, each variant included. A call launches those that suit its sizes.
    pub kernels: Vec<Kernel>,
    /// Why ops stayed apart.
    pub remarks: Vec<Diagnostic>,
}

/// One kernel of an [`Explanation`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Kernel {
    /// Its name.
    pub name: String,
    /// How many tensors it reads or writes.
    pub buffers: usize,
    /// Its MLIR at the stage `plan`.
    pub text: String,
}

fn target_named(name: &str) -> Result<&'static Target> {
    Target::named(name).map_err(Error::Invalid)
}

fn plan(module: &Module) -> ir::Result<Planned> {
    // A call holds a kernel as a stage would print it.
    let was_staged =
        module.op().attr(STAGE).is_some() || module.op().descendants().iter().any(|op| op.is("graph.call"));
    run_until(module, Some(PLAN))?;
    let (plan, kernels) = serialize(module.op())?;
    Ok(Planned { plan, kernels: kernels.into_iter().map(standalone_text).collect(), was_staged })
}

impl Compiler {
    /// A compiler that fuses, and uses [`Cache::global`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses another cache, and starts [`Compiler::kernels_compiled`] again.
    #[must_use]
    pub fn with_cache(self, cache: impl Into<Arc<Cache>>) -> Self {
        Self { store: Arc::new(Store { cache: Some(cache.into()), ..Store::default() }), ..self }
    }

    /// With `false`, gives each op a kernel of its own.
    #[must_use]
    pub fn with_fusion(self, fusion: bool) -> Self {
        Self { unfused: !fusion, ..self }
    }

    /// With `true`, lets a GPU's matrix instructions cut the factors of `f32` matmuls and attention to 10 bits of fraction.
    #[must_use]
    pub fn with_tf32(self, tf32: bool) -> Self {
        Self { tf32, ..self }
    }

    fn allows_tf32(&self, program: &Program, target: &Target) -> bool {
        (self.tf32 || program.allows_tf32) && target.matrix_instructions.iter().any(|row| row.is_tf32)
    }

    /// How many kernels it, its clones and their executables have compiled because the cache lacked them.
    pub fn kernels_compiled(&self) -> usize {
        self.store.compiled.load(Ordering::Relaxed)
    }

    pub(crate) fn loaded(&self) -> &Loaded {
        &self.store.loaded
    }

    /// The names of a target's stages, in order.
    pub fn stages(target: &str) -> Result<Vec<&'static str>> {
        Ok(stages(target_named(target)?).iter().map(|stage| stage.name).collect())
    }

    /// Checks and plans `program`. Each kernel compiles when a call or [`Executable::prepare`] first needs it.
    pub fn compile(&self, program: &Program, device: &Device) -> Result<Executable> {
        self.load(program, self.planned_for(program, device)?, device)
    }

    fn planned_for(&self, program: &Program, device: &Device) -> Result<Planned> {
        let target = target_named(device.target())?;
        self.on(device, target).planned(program, target, &self.choices(target, Some(device))?)
    }

    /// The same compiler, with the options that suit `device`.
    ///
    /// A core of a Xeon with AVX-512 reaches the shared cache hardly faster than memory, so streaming stores pay
    /// there once a call outgrows its threads' own caches. Other processors with the same target keep the default.
    fn on(&self, device: &Device, target: &Target) -> Self {
        let hardware = (device.is_cpu() && target.vector_bytes == 64).then(|| device.any_backend().hardware());
        let threads = hardware.filter(|it| it.model.to_lowercase().contains("xeon")).and_then(|it| it.threads);
        let outgrown =
            |threads: usize| (2 * threads.max(2) as i64 * target.cache_bytes[1]).min(target.streaming_bytes());
        Self { streaming_bytes: threads.map(outgrown), ..self.clone() }
    }

    fn load(&self, program: &Program, planned: Planned, device: &Device) -> Result<Executable> {
        let Planned { plan, kernels, was_staged } = planned;
        if was_staged && !program.is_trusted {
            return Err(Error::Invalid("the output of a stage runs only after Program::assume_checked".into()));
        }
        let kernels = LazyKernels { store: self.store.clone(), names: plan.kernels.clone(), texts: kernels };
        // SAFETY: the plan and the kernels come from one checked program, compiled for this device's target.
        Ok(unsafe { Executable::new(plan, device, Arc::new(kernels)) }?)
    }

    /// Compiles every kernel of `program` for each target, to be run later without the compiler.
    pub fn bundle(&self, program: &Program, targets: &[&str]) -> Result<Bundle> {
        let mut bundle = Bundle::default();
        for target in targets.iter().map(|name| target_named(name)).collect::<Result<Vec<_>>>()? {
            let general = self.whole(program, target, &[])?;
            for model in self.tuning()?.models(target.name) {
                let tuned = self.whole(program, target, &self.tuning()?.choices(target.name, model))?;
                if tuned != general {
                    bundle.add_for(target.name, Some(model), tuned.0, tuned.1)?;
                }
            }
            bundle.add(target.name, general.0, general.1)?;
        }
        Ok(bundle)
    }

    /// Compiles every kernel of `program`.
    pub fn binaries(&self, program: &Program, target: &str) -> Result<Vec<KernelFile>> {
        let target = target_named(target)?;
        let (plan, binaries) = self.whole(program, target, &self.choices(target, None)?)?;
        let mut files = Vec::<KernelFile>::new();
        for (kernel, binary) in plan.kernels.iter().zip(binaries) {
            let stem: String =
                kernel.chars().take(200).map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect();
            let mut name = format!("{stem}.{}", sateen_lowering::extension(target));
            if files.iter().any(|file| file.name == name) {
                name = format!("{}-{name}", files.len());
            }
            files.push(KernelFile { name, bytes: binary.code });
        }
        Ok(files)
    }

    /// Prints `program` at one level of its way to `target`.
    pub fn emit(&self, program: &Program, target: &str, level: Emit<'_>) -> Result<String> {
        let target = target_named(target)?;
        let assembly_comment = match target.backend {
            Backend::Rocdl => ";",
            Backend::Cpu if target.triple.starts_with("x86") => "#",
            Backend::Cpu | Backend::Nvvm => "//",
        };
        let text = match level {
            Emit::Source => {
                threads::run(|| Ok(program.import().map_err(|report| program.diagnose(report))?.op().print()))
            }
            Emit::Stage(stage) => self.print_stage(program, target, stage),
            Emit::Llvm => self.print_kernels(program, target, ";", sateen_lowering::llvm_ir),
            Emit::Assembly => self.print_kernels(program, target, assembly_comment, sateen_lowering::assembly),
        };
        Ok(format!("{}\n", text?.trim_end()))
    }

    /// The kernels that `program` becomes on `target`, and the reasons why it does not become fewer.
    pub fn explain(&self, program: &Program, target: &str) -> Result<Explanation> {
        let target = target_named(target)?;
        let (Planned { plan, kernels, .. }, remarks) =
            self.with_module(program, target, &self.choices(target, None)?, |module| {
                Ok((plan(module)?, module.remarks()))
            })?;
        // The primitives of one decomposed op are refused for the same reasons.
        let mut seen = HashSet::new();
        let remarks = remarks.into_iter().filter(|remark| seen.insert(remark.to_string()));
        let kernel = |(position, (name, text)): (usize, (&String, String))| {
            let launch = plan.launches.iter().find(|launch| launch.kernel as usize == position);
            let parameters = launch.iter().flat_map(|launch| &launch.parameters);
            let buffers = parameters.filter(|parameter| matches!(parameter, Parameter::Buffer(_))).count();
            Kernel { name: name.clone(), buffers, text }
        };
        Ok(Explanation {
            kernels: plan.kernels.iter().zip(kernels).enumerate().map(kernel).collect(),
            remarks: remarks.map(|remark| program.diagnose(remark).into_remark()).collect(),
        })
    }

    fn print_stage(&self, program: &Program, target: &'static Target, stage: &str) -> Result<String> {
        let names = Self::stages(target.name)?;
        let Some(position) = names.iter().position(|name| *name == stage) else {
            return Err(Error::Invalid(format!(
                "{} has no stage '{stage}': expected {}",
                target.name,
                names.join(", ")
            )));
        };
        self.with_module(program, target, &self.choices(target, None)?, |module| match module.op().string(STAGE) {
            Some(reached) if names[position + 1..].contains(&reached.as_str()) => {
                Err(module.op().error(format!("this is the output of '{reached}', which comes after '{stage}'")))
            }
            _ => run_until(module, Some(stage)).map(|()| module.op().print()),
        })
    }

    fn print_kernels(
        &self,
        program: &Program,
        target: &'static Target,
        comment: &str,
        print: fn(Op) -> ir::Result<String>,
    ) -> Result<String> {
        let Planned { plan, kernels, .. } = self.planned(program, target, &self.choices(target, None)?)?;
        let kernels: Vec<_> = plan.kernels.iter().zip(&kernels).collect();
        let texts = threads::map(&kernels, |(name, text)| {
            Ok(format!("{comment} kernel {}\n{}", name.escape_debug(), store::lower(name, text, print)?))
        });
        Ok(texts?.join("\n"))
    }

    fn whole(&self, program: &Program, target: &'static Target, choices: &[Choice]) -> Result<(Plan, Vec<Binary>)> {
        let Planned { plan, kernels, .. } = self.planned(program, target, choices)?;
        let binaries = self.store.binaries(&plan.kernels.iter().zip(&kernels).collect::<Vec<_>>())?;
        Ok((plan, binaries))
    }

    fn planned(&self, program: &Program, target: &'static Target, choices: &[Choice]) -> Result<Planned> {
        let mut key = store::key("program");
        let options = (target.name, self.unfused, self.allows_tf32(program, target), self.streaming_bytes, choices);
        program.hash(key.update(format!("{options:?}\0").as_bytes()));
        let work = |module: &Module| {
            let planned = plan(module)?;
            // Whether a hand-written kernel fits a block shows only here, while its ops still have the user's lines.
            if program.is_kernel() && target.has_subgroups() {
                run_until(module, Some(DISTRIBUTE.name))?;
            }
            Ok(planned)
        };
        self.store.planned(&key, || self.with_module(program, target, choices, work))
    }

    /// Runs `work` on the program's module, with the target and the options as its attributes.
    fn with_module<T: Send>(
        &self,
        program: &Program,
        target: &'static Target,
        choices: &[Choice],
        work: impl FnOnce(&Module) -> ir::Result<T> + Send,
    ) -> Result<T> {
        let run = |module: Module| {
            self.configure(&module, target, choices)?;
            if self.allows_tf32(program, target) {
                module.op().set_attr(TF32, Attr::unit(module.op().location()));
            }
            work(&module)
        };
        threads::run(|| Ok(program.import().and_then(run).map_err(|report| program.diagnose(report))?))
    }

    fn configure(&self, module: &Module, target: &Target, choices: &[Choice]) -> ir::Result {
        let op = module.op();
        if op.attr(TARGET).is_some() && Target::of(op)?.name != target.name {
            let own = Target::of(op)?.name;
            return Err(op.error(format!("this module is for the target {own}, not for {}", target.name)));
        }
        op.set_attr(TARGET, Attr::string(op.location(), target.name));
        // Only a choice that the tuner has checked is known to be right.
        if let Some(name) = [TUNING, SURVEYED].into_iter().find(|name| op.attr(name).is_some()) {
            if op.attr(STAGE).is_none() {
                return Err(op.error(format!("only the compiler sets {name}: give it a tuning file instead")));
            }
        } else if !choices.is_empty() {
            op.set_attr(TUNING, Choice::attr(op.location(), choices));
        }
        if let (Some(bytes), None) = (self.streaming_bytes, op.attr(STREAMING_BYTES)) {
            op.set_attr(STREAMING_BYTES, Attr::i64(op.location(), bytes));
        }
        if self.unfused {
            op.set_attr(UNFUSED, Attr::unit(op.location()));
        }
        Ok(())
    }
}

impl fmt::Debug for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compiler").field("fusion", &!self.unfused).field("tf32", &self.tf32).finish_non_exhaustive()
    }
}
