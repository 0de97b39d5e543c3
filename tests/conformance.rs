//! The conformance suite on the CPU and on each simulated GPU.
//!
//! `SATEEN_TEST_GRAPHS=5000` runs that many random graphs on each device.

use sateen::DType;
use sateen_conformance::{Tally, Use, checks, regressions, uses};

use crate::compiler;

/// Runs the checks of one group. Each device takes its own seeds, so that together they cover more graphs.
fn run(device: &str, group: &str, first_seed: u64, graphs: u64) {
    let graphs = std::env::var("SATEEN_TEST_GRAPHS").map_or(graphs, |count| count.parse().unwrap());
    let compiler = compiler();
    let device = sateen::open_device(device).unwrap();
    let mut tally = Tally::default();
    let mut failures = Vec::new();
    for check in checks(&device, first_seed..first_seed + graphs).iter().filter(|check| check.name.starts_with(group)) {
        match check.run(&compiler, &device) {
            Ok(compared) => tally += compared,
            Err(failure) => failures.push(format!("{}: {failure}", check.name)),
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(tally.unchecked * 20 < tally.exact + tally.bounded, "too little was compared: {tally:?}");
    assert!(tally.rescheduled as u64 >= graphs / 10 || group != "random/", "too few random schedules: {tally:?}");
}

/// The ops that only passes make, that give sizes, or that call a hand-written kernel.
const NOT_RANDOM: [&str; 5] = ["call", "dim", "empty", "fusion", "stride"];

#[test]
fn random_graphs_cover_every_op_and_type_with_dynamic_and_empty_axes() {
    let uses: Vec<_> = (0..1000).flat_map(uses).collect();
    let defined = sateen_dialects::GENERATED_DOCS.lines().filter_map(|line| line.strip_prefix("### `graph."));
    let ops: Vec<_> = defined.filter_map(|rest| rest.split('`').next()).filter(|op| !NOT_RANDOM.contains(op)).collect();
    assert!(ops.contains(&"matmul"));
    let lacking = |test: fn(&Use) -> bool| -> Vec<_> {
        ops.iter().copied().filter(|op| !uses.iter().any(|it| it.op == *op && test(it))).collect()
    };
    assert_eq!(lacking(|_| true), [""; 0]);
    assert_eq!(lacking(|it| it.is_dynamic), ["constant", "scalar"]);
    for &dtype in DType::ALL {
        let of_type = || uses.iter().filter(move |it| it.dtype == dtype);
        assert!(of_type().any(|it| it.is_dynamic) && of_type().any(|it| it.is_empty), "{dtype}");
    }
    for op in ["add", "concat", "gather", "matmul", "reduce", "reshape", "scan", "scatter", "softmax", "update"] {
        assert!(!lacking(|it| it.is_empty).contains(&op), "{op}");
    }
}

/// Faults in the compiler are kept as cases or sweeps. These were in the reference or in the rules for schedules.
#[test]
fn graphs_that_once_failed_pass() {
    let outcomes = regressions(&compiler());
    assert!(outcomes.len() >= 8);
    let failures: Vec<_> =
        outcomes.into_iter().filter_map(|(name, outcome)| Some(format!("{name}: {}", outcome.err()?))).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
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
