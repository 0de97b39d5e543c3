//! The conformance suite on the CPU and on each simulated GPU.
//!
//! `SATEEN_TEST_GRAPHS=5000` runs that many random graphs on each device.

use sateen::internal::conformance::{Tally, checks};

use crate::compiler;

/// Runs the checks of one group. Each device takes its own seeds, so that together they cover more graphs.
fn run(device: &str, group: &str, first_seed: u64, graphs: u64) {
    let graphs = std::env::var("SATEEN_TEST_GRAPHS").map_or(graphs, |count| count.parse().unwrap());
    let (compiler, device) = (compiler(), sateen::open_device(device).unwrap());
    let (mut tally, mut failures) = (Tally::default(), Vec::new());
    for check in checks(&device, first_seed..first_seed + graphs).iter().filter(|check| check.name.starts_with(group)) {
        match check.run(&compiler, &device) {
            Ok(compared) => tally += compared,
            Err(failure) => failures.push(format!("{}: {failure}", check.name)),
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(tally.unchecked * 20 < tally.exact + tally.bounded, "too little was compared: {tally:?}");
}

macro_rules! devices {
    ($($module:ident: $device:literal, $graphs:literal from $seed:literal;)*) => {$(
        mod $module {
            #[test]
            fn cases() {
                super::run($device, "case/", 0, 0);
            }

            #[test]
            fn ops() {
                super::run($device, "ops/", 0, 0);
            }

            #[test]
            fn sizes() {
                super::run($device, "sizes/", 0, 0);
            }

            #[test]
            fn attention() {
                super::run($device, "attention/", 0, 0);
            }

            #[test]
            fn random_graphs() {
                super::run($device, "random/", $seed, $graphs);
            }
        }
    )*};
}

devices! {
    cpu: "cpu", 300 from 0;
    sm_80: "sim:sm_80", 50 from 1_000_000;
    sm_90a: "sim:sm_90a", 50 from 2_000_000;
    gfx942: "sim:gfx942", 50 from 3_000_000;
    gfx950: "sim:gfx950", 50 from 4_000_000;
}
