//! Mutated tuning files. Anyone can make a seal right again, so whatever is read must compile to the default's results
//! or be refused.

use std::collections::BTreeMap;

use fastrand::Rng;
use sateen::runtime::encoding::blake3;
use sateen::tune::Tuning;
use sateen::{Array, BUILD, Compiler, Device, Emit, Program, open_device};
use serde_json::{Value as Json, json};

use super::{awkward, fuzz, judge, mutate, pick};
use crate::{benchmark, compiler};

/// The size of every axis, which fills no tile.
const SIZE: usize = 40;

/// A variant that can be tuned.
struct Site {
    key: String,
    /// Each knob's name and default.
    knobs: Vec<(String, i64)>,
    rank: usize,
}

/// A program on a device, with what it gives by default.
struct Subject {
    program: Program,
    device: Device,
    sites: Vec<Site>,
    kernels: Vec<String>,
    expected: Vec<f32>,
}

/// Reads `["NAME", "KEY", [["KNOB", array<i64: DEFAULT, ..>, ..], ..], RANK]}`.
fn site(text: &str) -> Site {
    let number = |text: &str| text.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse::<i64>().unwrap();
    let pieces: Vec<_> = text.split('"').collect();
    let knobs = pieces[5..].chunks(2).map(|it| (it[0].to_owned(), number(it[1].split_once(": ").unwrap().1)));
    let rank = number(text.rsplit_once("], ").unwrap().1) as usize;
    Site { key: pieces[3].into(), knobs: knobs.collect(), rank }
}

fn kernels(compiler: &Compiler, program: &Program, device: &Device) -> sateen::Result<Vec<String>> {
    Ok(compiler.explain(program, device.target())?.kernels.into_iter().map(|kernel| kernel.text).collect())
}

fn call(compiler: &Compiler, program: &Program, device: &Device) -> sateen::Result<Vec<f32>> {
    let executable = compiler.compile(program, device)?;
    let shape = vec![SIZE; executable.signature().arguments[0].shape.len()];
    let elements: Vec<_> = (0..shape.iter().product()).map(|at: usize| (at * 7 % 11) as f32 - 5.0).collect();
    let x = Array::from_slice(&elements, &shape, device)?;
    Ok(executable.call(&vec![&x; executable.unbound().count()])?[0].to_vec()?)
}

impl Subject {
    fn new(compiler: &Compiler, name: &str, device: &str) -> Self {
        let (device, size) = (open_device(device).unwrap(), SIZE.to_string());
        let program = Program::from_text(name, benchmark(name).to_string().replace("1024", &size).replace('?', &size));
        let emit = |program: &Program, stage| compiler.emit(program, device.target(), Emit::Stage(stage)).unwrap();
        let surveyed =
            emit(&program, "fuse").replacen("module attributes {", "module attributes {sateen.surveyed, ", 1);
        let plan = emit(&crate::staged(name, surveyed), "plan");
        let sites = plan.lines().filter_map(|line| Some(site(line.split_once("{site = ")?.1))).collect();
        let kernels = kernels(compiler, &program, &device).unwrap();
        Self { expected: call(compiler, &program, &device).unwrap(), program, device, sites, kernels }
    }

    /// A file with one choice and no seal.
    fn file(&self, rng: &mut Rng, target: &str) -> String {
        let Site { key, knobs, rank } = &self.sites[rng.usize(..self.sites.len())];
        let count = pick(rng, &[1, 1, 2, 3]);
        let change = |_| {
            let (name, default) = pick(rng, knobs);
            let value = match rng.u8(..8) {
                0 => awkward(rng),
                1 | 2 => default + rng.i64(-1..=2),
                _ => (default.max(1) << rng.u32(..7)) / 8,
            };
            (name, value)
        };
        let values: BTreeMap<_, _> = (0..count).map(change).collect();
        let entry = json!({
            "model": self.device.model(), "target": target, "name": "kernel", "key": key, "sizes": vec![SIZE; *rank],
            "values": values, "build": BUILD, "seal": "",
        });
        format!("{:#}", json!({"format": 1, "entries": [entry]}))
    }
}

/// The same choices, as if this build had checked them.
fn sealed(tuning: &Tuning) -> Tuning {
    let mut file: Json = serde_json::from_slice(&tuning.to_bytes()).unwrap();
    for entry in file["entries"].as_array_mut().unwrap() {
        let [model, target, key] = ["model", "target", "key"].map(|name| entry[name].as_str().unwrap());
        let sizes: Vec<i64> = serde_json::from_value(entry["sizes"].clone()).unwrap();
        let values: BTreeMap<String, i64> = serde_json::from_value(entry["values"].clone()).unwrap();
        let text = format!("{:?}", (BUILD, model, target, key, sizes, values, entry["recording"].as_str()));
        (entry["build"], entry["seal"]) = (BUILD.into(), blake3::hash(text.as_bytes()).to_hex()[..32].into());
    }
    Tuning::from_bytes(file.to_string().as_bytes()).unwrap()
}

#[test]
fn any_file_is_read_or_refused() {
    let original = include_str!("../fixtures/format-1.tuning.json");
    fuzz("tuning-files", 2000, |rng| {
        let bytes = mutate::either(rng, original, &["null", "true", "recording"]);
        let Some(tuning) = judge(Tuning::from_bytes(&bytes))? else { return Ok(false) };
        assert_eq!((tuning.current_count(), &Tuning::from_bytes(&tuning.to_bytes()).unwrap()), (0, &tuning));
        Ok(true)
    });
}

#[test]
fn any_choice_is_left_out_or_right() {
    let compiler = compiler().with_tuning(Tuning::new());
    let on = |device| ["relu", "softmax", "matmul"].map(|name| Subject::new(&compiler, name, device));
    let subjects: Vec<_> = ["cpu", "sim:sm_90a", "sim:gfx942"].into_iter().flat_map(on).collect();
    fuzz("tuning-choices", 100, |rng| {
        let subject @ Subject { program, device, .. } = &subjects[rng.usize(..subjects.len())];
        let target = sateen_passes::target::Target::named(device.target()).unwrap().name;
        let file = subject.file(rng, target);
        let bytes = if rng.u8(..4) == 0 { mutate::either(rng, &file, &["tile.1", "axes.0", ""]) } else { file.into() };
        let fault = |what: String| format!("{what}\n{}", String::from_utf8_lossy(&bytes));
        let Some(tuning) = judge(Tuning::from_bytes(&bytes))?.map(|it| sealed(&it)) else { return Ok(false) };
        assert_eq!(tuning.stale_count(), 0);
        let compiler = compiler.clone().with_tuning(tuning);
        if judge(kernels(&compiler, program, device)).map_err(fault)?.is_none_or(|it| it == subject.kernels) {
            return Ok(false);
        }
        // Only compiling shows that a schedule does not fit the device. The tuner drops those too.
        let got = match call(&compiler, program, device) {
            Err(error) if error.to_string().contains("bytes of shared memory") => return Ok(false),
            got => got.map_err(|error| fault(error.to_string()))?,
        };
        let is_right = got.len() == subject.expected.len()
            && got.iter().zip(&subject.expected).all(|(x, y)| (x - y).abs() <= 1e-5 * y.abs());
        if is_right { Ok(true) } else { Err(fault("the result differs from the default's".into())) }
    });
}
