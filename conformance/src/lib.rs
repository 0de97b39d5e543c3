//! One suite of checks that every device must pass. The tests run it, and so does `sateen selftest`.
//!
//! This crate is internal to Sateen and has no stable API.
//!
//! | Group | What it runs | Against |
//! |---|---|---|
//! | `case/` | programs on which other compilers went wrong | stored values |
//! | `ops/` | every op on every element type, with special values | the reference interpreter |
//! | `sizes/` | a few kernels on awkward sizes and unaligned addresses, and a matmul under other schedules | the reference interpreter |
//! | `attention/` | each form of attention, and its gradients, on awkward lengths | the reference interpreter |
//! | `random/` | seeded random graphs, some with random schedules | the reference interpreter |

mod attention;
mod cases;
mod convolution;
mod gradients;
mod random;
mod regressions;
mod sample;
mod schedules;
mod sweeps;

use std::ops::{AddAssign, Range};

use sateen::{Compiler, Device, Program};

pub use cases::stored_case;
pub use random::{Use, uses};
pub use regressions::regressions;
use sample::Trial;

/// Why a check failed.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// How many elements were compared, and how strictly.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// Those that had one right value.
    pub exact: usize,
    /// Those that had to lie in a range.
    pub bounded: usize,
    /// Those that rounding leaves open.
    pub unchecked: usize,
    /// The runs in which a kernel had another schedule than its default.
    pub rescheduled: usize,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.exact += other.exact;
        self.bounded += other.bounded;
        self.unchecked += other.unchecked;
        self.rescheduled += other.rescheduled;
    }
}

type Run = dyn Fn(&Compiler, &Device) -> Result<Tally, Failure> + Send + Sync;
type Programs = dyn Fn() -> sateen::Result<Vec<Program>> + Send + Sync;

/// One check of the suite.
pub struct Check {
    /// Its group and its own name, such as `random/17`.
    pub name: String,
    run: Box<Run>,
    programs: Box<Programs>,
}

impl Check {
    /// A check that compares each of `trials` with the reference.
    fn of_trials(name: String, trials: impl Fn() -> Vec<Trial> + Clone + Send + Sync + 'static) -> Self {
        let to_run = trials.clone();
        let run = move |compiler: &Compiler, device: &Device| {
            let mut tally = Tally::default();
            for trial in to_run() {
                tally += trial.check(compiler, device)?;
            }
            Ok(tally)
        };
        let programs = move || trials().iter().map(|trial| trial.sample.program(&trial.results)).collect();
        Self { name, run: Box::new(run), programs: Box::new(programs) }
    }

    /// The programs that it compiles.
    pub fn programs(&self) -> sateen::Result<Vec<Program>> {
        (self.programs)()
    }

    /// Runs it. A random graph that fails is shrunk, and the error holds its text.
    pub fn run(&self, compiler: &Compiler, device: &Device) -> Result<Tally, Failure> {
        (self.run)(compiler, device)
    }
}

/// The checks for `device`, with a random graph for each seed. A simulator is spared the cases named `huge-`.
pub fn checks(device: &Device, seeds: Range<u64>) -> Vec<Check> {
    let is_simulated = sateen_sim::is_simulated(device);
    let cases = cases::checks().filter(|check| !(is_simulated && check.name.starts_with("case/huge-")));
    cases
        .chain(sweeps::checks())
        .chain(convolution::checks())
        .chain(attention::checks().chain(gradients::checks()))
        .chain(seeds.map(random::check))
        .collect()
}
