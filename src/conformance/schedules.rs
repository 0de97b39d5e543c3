//! Random schedules: any that the tuner could arrive at must give right results.

use fastrand::Rng;
use sateen_passes::plan::tuning::{Choice, Knob, Site};

use crate::{Array, Compiler, Device, Executable, Program, Result};

/// The value of `knob` after one to three of the tuner's moves.
fn wander(knob: &Knob, sizes: &[i64], rng: &mut Rng) -> i64 {
    let steps = if knob.is_flag { 1 } else { rng.usize(1..=3) };
    (0..steps).fold(knob.value, |value, _| rng.choice(knob.moves(sizes, value)).unwrap_or(value))
}

/// A choice that moves each knob of a kernel with these odds.
fn draw(site: &Site, sizes: &[i64], odds: usize, rng: &mut Rng) -> Choice {
    let mut choice = Choice { variant: site.variant.clone(), sizes: sizes.into(), knobs: Default::default() };
    for knob in &site.knobs {
        let value = if rng.usize(..odds) == 0 { wander(knob, sizes, rng) } else { knob.value };
        choice.knobs.extend((value != knob.value).then(|| (knob.name.clone(), value)));
    }
    choice
}

/// An executable in which the kernels of a call on `arguments` have random schedules, and what was drawn for them.
/// That is nothing if every draw was illegal.
pub fn compile(
    compiler: &Compiler,
    program: &Program,
    device: &Device,
    arguments: &[&Array],
    rng: &mut Rng,
) -> Result<(Executable, Vec<Choice>)> {
    let (sites, default) = compiler.sites(program, device, arguments)?;
    // `plan` leaves out an illegal choice, and a call takes the first that stays, so a mild one follows a bold one.
    let draws = sites.iter().flat_map(|(site, sizes)| [1, 2].map(|odds| draw(site, sizes, odds, rng)));
    let choices: Vec<_> = draws.filter(|choice| !choice.knobs.is_empty()).collect();
    let (executable, _) = compiler.compile_with(program, device, &choices, arguments)?;
    // Whether a schedule's tiles fit in shared memory shows only once they are laid out.
    let overflows = |error: &crate::runtime::Error| error.to_string().contains("bytes of shared memory");
    let is_illegal = executable.plan().launches.len() == default.plan().launches.len()
        || executable.prepare(arguments).is_err_and(|error| overflows(&error));
    if is_illegal { Ok((default, Vec::new())) } else { Ok((executable, choices)) }
}
