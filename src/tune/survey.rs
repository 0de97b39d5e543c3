//! Times every schedule that the tuner could try, to show how good the default is. It chooses nothing.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use sateen_passes::plan::tuning::Choice;

use super::judge::Judge;
use super::search::{changes, median, neighbours};
use super::{Tuner, candidate, dimensions, weighty};
use crate::{Array, Device, Program, Result};

/// The turns that a schedule and the default each take.
const ROUNDS: usize = 7;

/// The schedules of a program's largest kernel.
#[derive(Debug)]
pub struct Survey {
    /// The default schedule's knobs.
    pub default: String,
    /// The default's time, unless the device is simulated.
    pub time: Option<Duration>,
    /// In the order in which the tuner would try them: what each changes, and its cost over the default's or why it
    /// dropped out.
    pub trials: Vec<(String, Result<f64>)>,
    /// Whether the budget reached for all of them.
    pub is_complete: bool,
}

/// Measures each schedule around the default for a call on `arguments`, within the tuner's budget.
pub fn survey(tuner: &Tuner, program: &Program, device: &Device, arguments: &[&Array]) -> Result<Survey> {
    let compiler = tuner.scratch_compiler();
    let mut sites = weighty(compiler.sites(program, device, arguments)?);
    sites.truncate(1);
    let space = dimensions(&sites);
    let origin: Vec<_> = space.iter().map(|dimension| dimension.default).collect();
    let (executable, kernels) = compiler.compile_with(program, device, &[], arguments)?;
    let default = candidate(executable, arguments)?;
    let operands: Vec<_> = arguments.iter().map(|&array| (array.clone(), false)).collect();
    let judge = Judge::new(&compiler, device, &operands, &default)?;

    let knobs: Vec<_> = space.iter().map(|dimension| format!("{}={}", dimension.name, dimension.default)).collect();
    let mut found = Survey { default: knobs.join(" "), time: judge.time, trials: Vec::new(), is_complete: true };
    let mut plans = HashSet::from([kernels]);
    let started = Instant::now();
    for (_, point) in neighbours(&space, &origin, 0) {
        if !found.trials.is_empty() && started.elapsed() > tuner.budget {
            found.is_complete = false;
            break;
        }
        let (site, sizes) = &sites[0];
        let changed = space.iter().zip(&point).filter(|(dimension, value)| dimension.default != **value);
        let knobs = changed.map(|(dimension, &value)| (dimension.name.clone(), value)).collect();
        let choice = Choice { variant: site.variant.clone(), sizes: sizes.clone(), knobs };
        let mut measure = || {
            let (executable, kernels) =
                compiler.compile_with(program, device, std::slice::from_ref(&choice), arguments)?;
            // A choice that is not allowed gives the default's kernels.
            if !plans.insert(kernels) {
                return Ok(None);
            }
            let challenger = candidate(executable, arguments)?;
            judge.check(&challenger)?;
            Ok(Some(median(&judge.race([&default, &challenger], ROUNDS, false)?)))
        };
        found.trials.extend(measure().transpose().map(|cost| (changes(&space, &point), cost)));
        judge.check_device()?;
    }
    Ok(found)
}
