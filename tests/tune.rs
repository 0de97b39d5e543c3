//! The tuner. The simulator's counts are exact, so a search there always ends the same way.

use std::time::Duration;

use sateen::kernel::*;
use sateen::tune::{Tuner, Tuning};
use sateen::{Array, Bundle, Compiler, DType, Device, Emit, Executable, Program, bench, open_device};
use serde_json::Value as Json;

use crate::{benchmark, compiler, staged};

/// Written by the first release, and never again.
const FORMAT_1: &[u8] = include_bytes!("fixtures/format-1.tuning.json");

/// Long enough to try every candidate.
fn patient() -> Tuner {
    Tuner::new().with_budget(Duration::from_secs(3600))
}

fn ramp(shape: &[usize], device: &Device) -> Array {
    let elements: Vec<_> = (0..shape.iter().product()).map(|at: usize| (at % 89) as f32 / 8.0 - 5.0).collect();
    Array::from_slice(&elements, shape, device).unwrap()
}

/// The instructions of one call, and its first result.
fn run(executable: &Executable, x: &Array) -> (u64, Vec<f32>) {
    let found = bench::Options::new().measure(x.device().stream(), |stream| executable.call_on(stream, &[x])).unwrap();
    (found.counts.unwrap().instructions, executable.call(&[x]).unwrap()[0].to_vec().unwrap())
}

fn edited(tuning: &Tuning, change: impl FnOnce(&mut Json)) -> Tuning {
    let mut json: Json = serde_json::from_slice(&tuning.to_bytes()).unwrap();
    change(&mut json["entries"][0]);
    Tuning::from_bytes(json.to_string().as_bytes()).unwrap()
}

#[test]
fn a_choice_serves_its_own_sizes_and_model_from_a_file_a_stage_or_a_bundle() {
    let (device, program, mut tuning) = (open_device("sim:sm_80").unwrap(), benchmark("relu"), Tuning::new());
    let (x, other) = (ramp(&[4096], &device), ramp(&[4100], &device));
    let tuned = patient().tune(&program, &device, &[&x], &mut tuning).unwrap();
    assert!(tuned.speedup > 1.02 && tuned.dropped.is_empty() && tuned.default_time.is_none(), "{tuned:?}");
    assert!(tuned.choices[0].contains(" on [4096]: ") && tuning.current_count() == 1, "{tuned:?}");
    let tuning = Tuning::from_bytes(&tuning.to_bytes()).unwrap();

    // Beside far more work, the same kernel's gain is too small to be chosen again, and its choice stays.
    let both = program
        .to_string()
        .replace(") -> tensor<?xf32> {", ", %m: tensor<?x?xf32>) -> (tensor<?xf32>, tensor<?x?xf32>) {");
    let rest = "%s = graph.softmax %m axis 1 : tensor<?x?xf32>\n return %y, %s : tensor<?xf32>, tensor<?x?xf32>";
    let (both, mut shared) =
        (Program::from_text("both", both.replace("return %y : tensor<?xf32>", rest)), tuning.clone());
    let kernels = |tuning: Tuning| compiler().with_tuning(tuning).explain(&both, "sm_80").unwrap().kernels.len();
    assert_eq!(kernels(tuning.clone()), kernels(Tuning::new()) + 1);
    let hasty = Tuner::new().with_budget(Duration::ZERO);
    assert_eq!(hasty.tune(&both, &device, &[&x, &ramp(&[64, 1000], &device)], &mut shared).unwrap().candidates, 1);
    assert_eq!(shared, tuning);

    // Both share a cache, so the choices must be part of its keys.
    let plain = compiler();
    let with = |tuning: Tuning| plain.clone().with_tuning(tuning);
    let compile = |compiler: &Compiler, program: &Program| compiler.compile(program, &device).unwrap();
    let (default, fast) = (compile(&plain, &program), compile(&with(tuning.clone()), &program));
    let expected: Vec<_> = x.to_vec::<f32>().unwrap().iter().map(|x| (x * 2.0 + 1.0).max(0.0)).collect();
    let (before, after) = (run(&default, &x), run(&fast, &x));
    assert!(after.0 < before.0 && after.1 == expected && before.1 == expected);
    assert_eq!(run(&fast, &other), run(&default, &other));

    let fused = staged("staged", with(tuning.clone()).emit(&program, "sm_80", Emit::Stage("fuse")).unwrap());
    let refused = hasty.tune(&fused, &device, &[&x], &mut shared).unwrap_err().to_string();
    assert!(refused.contains("the tuner takes a graph"), "{refused}");
    assert_eq!(run(&compile(&plain, &fused), &x), after);

    let bundle = with(tuning.clone()).bundle(&program, &["sm_80"]).unwrap();
    let bundle = Bundle::from_bytes(&bundle.to_bytes()).unwrap();
    assert_eq!(bundle.tuned_models().collect::<Vec<_>>(), [device.model()]);
    let hopper = open_device("sim:sm_90a").unwrap();
    // SAFETY: the compiler wrote the bundle.
    let [here, elsewhere] = [&device, &hopper].map(|device| unsafe { bundle.load(device) }.unwrap());
    assert_eq!((run(&here, &x), run(&elsewhere, &ramp(&[4096], &hopper))), (after, before.clone()));

    let changes: [fn(&mut Json); 4] = [
        |entry| entry["values"]["tile.1"] = 3.into(),
        |entry| entry["sizes"][0] = 4100.into(),
        |entry| entry["build"] = "0.0.1".into(),
        |entry| entry["seal"] = "".into(),
    ];
    for stale in changes.map(|change| edited(&tuning, change)) {
        assert_eq!((stale.current_count(), stale.stale_count()), (0, 1));
        assert_eq!(run(&compile(&with(stale), &program), &x), before);
    }
}

#[test]
fn every_candidate_that_compiles_is_right() {
    let searches = [
        ("cpu", "softmax", vec![vec![5, 300]]),
        ("cpu", "polyfit", vec![vec![140_001], vec![140_001], vec![], vec![], vec![], vec![]]),
        ("sim:gfx942", "softmax", vec![vec![3, 70]]),
    ];
    for (device, name, shapes) in searches {
        let device = open_device(device).unwrap();
        let arguments: Vec<_> = shapes.iter().map(|shape| ramp(shape, &device)).collect();
        let (arguments, tuner) =
            (arguments.iter().collect::<Vec<_>>(), Tuner::new().with_budget(Duration::from_secs(3)));
        let before = arguments[0].to_bytes().unwrap();
        let tuned = tuner.tune(&benchmark(name), &device, &arguments, &mut Tuning::new()).unwrap();
        assert!(
            tuned.candidates > 0 && tuned.dropped.is_empty() && tuned.speedup >= 1.0,
            "{name} on {device}: {tuned:?}"
        );
        assert_eq!((tuned.speedup > 1.0, arguments[0].to_bytes().unwrap()), (!tuned.choices.is_empty(), before));
    }
}

#[test]
fn choices_that_do_not_fit_are_left_out_and_graph_text_cannot_make_any() {
    let (device, program, mut tuning) = (open_device("sim:sm_80").unwrap(), benchmark("softmax"), Tuning::new());
    let x = ramp(&[2, 40], &device);
    patient().tune(&program, &device, &[&x], &mut tuning).unwrap();
    let text = compiler().with_tuning(tuning).emit(&program, "sm_80", Emit::Stage("fuse")).unwrap();
    let (head, rest) = text.split_once("knobs = {").unwrap();
    let kernels = |text: String| compiler().explain(&staged("staged", text), "sm_80").unwrap().kernels.len();
    let with = |knobs: &str| kernels(format!("{head}knobs = {{{knobs}}}{}", rest.split_once('}').unwrap().1));
    let default = kernels(program.to_string());
    assert_eq!(with("tile.1 = 64"), default + 1);
    for knobs in
        ["tile.1 = 32", "tile.1 = 96", "tile.0 = 0", "tile.0 = -8", "tile.7 = 2", "subgroups = 64", "axes.0 = 1"]
    {
        assert_eq!(with(knobs), default, "{knobs}");
    }
    for knobs in ["tile.1 = 4611686018427387904", "resident = 2", "streaming = 1", "parts = 0", "tile.1 = \"wide\""] {
        assert_eq!(with(knobs), default, "{knobs}");
    }
    let forged = Program::from_text("forged", format!("module attributes {{sateen.tuning = []}} {{\n{program}\n}}"));
    assert!(compiler().compile(&forged, &device).unwrap_err().to_string().contains("only the compiler sets"));
}

#[test]
fn a_module_can_say_when_stores_stream() {
    let relu = benchmark("relu").to_string().replace('?', "4096");
    let streams = |bytes: i64| {
        let text = format!("module attributes {{sateen.streaming_bytes = {bytes}}} {{\n{relu}\n}}");
        let kernels = compiler().explain(&Program::from_text("relu", text), "x86-64-v4").unwrap().kernels;
        kernels.iter().any(|kernel| kernel.text.contains("streaming"))
    };
    assert_eq!([i64::MIN, 32_768, 32_776, i64::MAX].map(streams), [true, true, false, false]);
}

/// Adds the first `reach` elements of each `width` to `out`. A `stray` of 1 reads past the end.
#[kernel(tile)]
fn add(x: In<f32, 1>, out: Out<f32, 1>, #[constant] width: i64, #[constant] reach: i64, #[constant] stray: i64) {
    #[parallel]
    for i in (0..x.dim(0)).step_by(width) {
        let part = width.minimum(reach);
        let far = x[[i + stray * x.dim(0)]];
        out.slice(i..i + part).store(out.slice(i..i + part).load() + x.slice(i..i + part).load() + far * 0.0);
    }
}

#[test]
fn a_kernels_wrong_faulty_and_impossible_constants_drop_out() {
    let (device, mut tuning) = (open_device("sim:sm_80").unwrap(), Tuning::new());
    // On zeros every candidate looks right.
    let (x, out) = (Array::zeros(DType::F32, &[2048], &device).unwrap(), ramp(&[2048], &device));
    let (before, launch) =
        (out.to_bytes().unwrap(), |[width, reach, stray]: [i64; 3]| add(&x, &out, width, reach, stray));
    let constants: [(_, &[i64]); 3] = [("width", &[32, 512, -1]), ("reach", &[512, 16]), ("stray", &[0, 1])];
    let (best, tuned) = patient().tune_kernel(constants, launch, &mut tuning).unwrap();
    assert!(best == [512, 512, 0] && tuned.speedup > 2.0 && out.to_bytes().unwrap() == before, "{tuned:?}");
    assert_eq!((tuned.candidates, tuned.dropped.len()), (11, 10), "{tuned:?}");
    let reason = |start: &str| tuned.dropped.iter().find(|why| why.starts_with(start)).unwrap();
    assert!(reason("width=512 reach=16:").contains("differs") && reason("width=512 stray=1:").contains("tune.rs:"));

    let mut shipped = Tuning::from_bytes(&tuning.to_bytes()).unwrap();
    let (again, tuned) = patient().tune_kernel(constants, launch, &mut shipped).unwrap();
    assert_eq!((again, tuned.candidates), (best, 0));
    let mut stale = edited(&tuning, |entry| entry["values"]["reach"] = 16.into());
    assert_eq!((patient().tune_kernel(constants, launch, &mut stale).unwrap().0, stale), (best, tuning));
    let said = patient().tune_kernel([("width", &[])], |[width]| launch([width, 1, 0]), &mut shipped).unwrap_err();
    assert!(said.to_string().contains("one value or more"));
}

/// The same kernel at another place in the source, with a scalar that may change. It is right only if `step` is 1.
macro_rules! counting {
    () => {{
        #[kernel(tile)]
        fn count(x: In<i32, 1>, out: Out<i32, 1>, _unused: f32, #[constant] step: i64) {
            for i in (0..x.dim(0)).step_by(step) {
                let at = x[[i]] as i64;
                out[[at]] = out[[at]] + x[[i]];
            }
        }
        |x, out, scalar: f32, step: i64| count(x, out, scalar, step)
    }};
}

#[test]
fn a_kernels_integers_are_varied_and_its_choice_outlives_a_move_in_the_source() {
    let (device, mut tuning) = (open_device("sim:sm_80").unwrap(), Tuning::new());
    let [x, out] = [64, 2].map(|size| Array::zeros(DType::I32, &[size], &device).unwrap());
    let here = counting!();
    let (best, tuned) =
        patient().tune_kernel([("step", &[1, 8])], |[step]| here(&x, &out, 1.0, step), &mut tuning).unwrap();
    assert!(best == [1] && tuned.dropped[0].contains("differs"), "{tuned:?}");
    let there = counting!();
    let (_, tuned) =
        patient().tune_kernel([("step", &[1, 8])], |[step]| there(&x, &out, 2.0, step), &mut tuning).unwrap();
    assert_eq!(tuned.candidates, 0);
}

#[test]
fn format_1_still_opens_and_other_files_are_refused() {
    let tuning = Tuning::from_bytes(FORMAT_1).unwrap();
    assert_eq!((tuning.current_count(), tuning.stale_count(), &*tuning.to_bytes()), (0, 2, FORMAT_1));
    let error = |text: &str| Tuning::from_bytes(text.as_bytes()).unwrap_err().to_string();
    assert!(error(r#"{"format": 2, "entries": 0}"#).contains("has format 2, but this release reads up to 1"));
    for text in ["", "[]", r#"{"format": 1, "entries": [{"model": 1}]}"#] {
        assert!(error(text).starts_with("this is not a tuning file: "), "{text}");
    }
}

#[test]
fn a_tuned_compile_searches_once_for_each_layout() {
    let device = open_device("sim:sm_80").unwrap();
    let program = benchmark("relu");
    let folder = tempfile::tempdir().unwrap();
    let x = ramp(&[4096], &device);
    // Each has a cache of its own on the same folder, as another process would.
    let compile = |x: &Array| {
        let compiler = Compiler::new().with_cache(sateen::Cache::open(folder.path().join("cache"), 1 << 30));
        patient().with_compiler(compiler).compile(&program, &device, &[x])
    };
    let (default_cost, expected) = run(&compiler().compile(&program, &device).unwrap(), &x);
    // A search cannot run on an array of another device, so with one only a kept choice gives an executable.
    let elsewhere = open_device("sim:sm_80").unwrap();
    for argument in [&x, &ramp(&[4096], &elsewhere)] {
        let (cost, result) = run(&compile(argument).unwrap(), &x);
        assert!(cost < default_cost && result == expected);
    }
    let refusal = compile(&ramp(&[2048], &elsewhere)).unwrap_err().to_string();
    assert!(refusal.contains("runs on another sim:sm_80"), "{refusal}");
}
