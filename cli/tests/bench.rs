//! `bench`, `compare` and `tune`, and the timings of `selftest`. GPUs are the mock drivers', whose clock advances by a
//! millisecond for each piece of work on a stream.

use serde_json::Value;

use crate::{Folder, succeeded};

const FEW: &str = "--stopping-criterion sample-count --target-samples 3 --min-samples 1 --batch-target-time 0.002";

const JOINED: &str = "func.func @joined(%x: tensor<?x?xf32>, %y: tensor<?x4xf32>) -> tensor<?x2xf32> {
  %product = graph.matmul %x, %y : (tensor<?x?xf32>, tensor<?x4xf32>) -> tensor<?x4xf32>
  %half = graph.slice %product axis 1 from 0 to 2 : (tensor<?x4xf32>) -> tensor<?x2xf32>
  %z = graph.softmax %half axis 0 : tensor<?x2xf32>
  return %z : tensor<?x2xf32>
}";

/// The value of a summary in one state of `report.json`.
#[track_caller]
fn number(folder: &Folder, state: usize, tag: &str) -> f64 {
    let summaries = &folder.report()["benchmarks"][0]["states"][state]["summaries"];
    let summary = summaries.as_array().unwrap().iter().find(|summary| summary["tag"] == tag);
    summary.unwrap_or_else(|| panic!("no {tag} in {summaries}"))["data"][0]["value"].as_str().unwrap().parse().unwrap()
}

#[test]
fn bench_sweeps_dynamic_sizes_and_plots_each_kernel() {
    let folder = Folder::new();
    folder.write("joined.mlir", JOINED);
    let listed = folder.run("bench joined.mlir -d cpu --list");
    assert!(listed.contains("`N1` : int64 [pow2]: 2^11 = 2048") && !listed.contains("N2"), "{listed}");

    let flags = format!("-d cpu --threads 1 -a N0=[3,5] -a N1=7 {FEW} --warm");
    let said = folder.run(&format!("bench joined.mlir {flags} --json report.json --csv out.csv --plot out.svg"));
    for part in
        ["1 thread)", "N1 is axis 1 of argument 0 and axis 0 of argument 1.", "Kernels at N0=5 N1=7", "Roofline"]
    {
        assert!(said.contains(part), "{part}: {said}");
    }
    let of = |tag| number(&folder, 1, tag);
    assert_eq!(
        [of("nv/element_count/total"), of("nv/gmem/writes/total"), of("nv/cold/sample_size")],
        [35.0, 40.0, 3.0]
    );
    let least = (of("sateen/kernel/0/bandwidth") / of("sateen/peak/bandwidth"))
        .max(of("sateen/kernel/0/operation_rate") / of("sateen/peak/f32/multiply-adds"));
    assert!((of("sateen/kernel/0/roofline") / least - 1.0).abs() < 1e-9);
    folder.python(
        "import csv, xml.dom.minidom
assert [row['N0'] for row in csv.DictReader(open('out.csv'))] == ['3', '5']
dots = xml.dom.minidom.parse('out.svg').getElementsByTagName('circle')
assert len(dots) >= 2 and all(90 < float(d.getAttribute('cx')) < 870 and 50 < float(d.getAttribute('cy')) < 470 for d in dots)",
    );

    folder.run("compile relu.mlir --target host --emit bundle -o relu.bundle");
    let said = folder.run("bench relu.bundle --input random:10 --profile --json stdout");
    assert_eq!(serde_json::from_str::<Value>(&said).unwrap()["benchmarks"][0]["states"][0]["name"], "Device=0");
    folder.fails("bench relu.mlir -a M=1", 1, "there is no axis 'M', only N");
    folder.fails("bench relu.mlir -d sim:sm_1", 1, "unknown device 'sim:sm_1'");
    folder.fails("bench relu.mlir -q -a N=-1", 1, "N is a size, so it cannot be -1");
    folder.fails("bench relu.mlir -q -d sim:sm_80 --plot none.svg", 1, "nothing to plot");
    folder.fails("bench relu.mlir --timeout soon", 2, "--timeout");
}

#[test]
fn tuning_shows_in_the_simulators_counts_and_its_loss_is_a_regression() {
    let folder = Folder::new();
    // The size that fails leaves the other's choice in the file.
    let output = folder.command("tune relu.mlir --device sim:sm_80 -a N=[4096,-1] --budget 3600").output().unwrap();
    assert!(output.status.code() == Some(1) && String::from_utf8_lossy(&output.stdout).contains(" on [4096]: "));
    let bench = "bench relu.mlir -d sim:sm_80 -a N=4096";
    assert!(folder.run(&format!("{bench} --json plain.json")).contains("counts, which are not times"));
    succeeded(
        folder
            .command(&format!("{bench} --json tuned.json"))
            .env("SATEEN_TUNING", "sateen-tuning.json")
            .output()
            .unwrap(),
    );
    assert!(folder.run("compare plain.json tuned.json").contains("0 the same, 1 faster"));
    let worse = folder.command("compare tuned.json plain.json").output().unwrap();
    assert!(worse.status.code() == Some(1) && String::from_utf8_lossy(&worse.stdout).contains("SLOW"));
    folder.run("compare tuned.json plain.json --threshold 900");

    folder.run("compile relu.mlir --target sm_80 --tuning sateen-tuning.json --emit bundle -o relu.bundle");
    folder.run(&format!("{} --json bundle.json", bench.replace("relu.mlir", "relu.bundle")));
    assert!(folder.run("compare tuned.json bundle.json").contains("1 the same"));

    let text = std::fs::read_to_string(folder.path("sateen-tuning.json")).unwrap();
    folder.write("edited.json", text.replace("4096", "4097"));
    let output = folder.command("run relu.mlir --input random:4097 --tuning edited.json").output().unwrap();
    assert!(
        output.status.success() && String::from_utf8_lossy(&output.stderr).contains("1 of its choices are not used")
    );
    folder.fails("run relu.mlir --input random:1 --tuning none.json", 1, "none.json: ");
    folder.fails("tune relu.mlir --tuning plain.json", 1, "plain.json: this is not a tuning file");
    folder.fails("tune relu.mlir --budget=-1", 2, "--budget");
    folder.fails("compare plain.json sateen-tuning.json", 1, "not a benchmark's JSON report");
}

#[test]
fn gpus_are_timed_by_events_and_their_throttled_samples_dropped() {
    let folder = Folder::new();
    let bench = format!("bench relu.mlir -a N=512 {FEW} --json report.json");
    let on_cuda = |flags: &str, clocks: &str| {
        let mut command = folder.on_mock_gpus(&format!("{bench} --throttle-recovery-delay 0 {flags}"));
        command.env("SATEEN_MOCK_CLOCKS", clocks).output().unwrap()
    };
    folder.install_mock("libnvidia-ml.so.1");
    let said = succeeded(on_cuda("--plot out.svg", "900,700,200,1000"));
    assert!(said.contains("[0] cuda:0") && said.contains("Throttled") && said.contains("256.000 MB/s that"), "{said}");
    let of = |tag| number(&folder, 0, tag);
    // Between two events are the launch and the second event; the hold and the flush come before.
    assert_eq!(
        [of("nv/cold/time/gpu/mean"), of("sateen/kernel/0/time"), of("sateen/cold/throttled")],
        [0.002, 0.002, 2.0]
    );
    assert_eq!(
        [of("nv/cold/bw/global/utilization"), of("nv/cold/sm_clock_rate/mean")],
        [4096.0 / 0.002 / 256e6, 2.9e9 / 3.0]
    );
    assert!(of("nv/batch/time/gpu/mean") <= 0.002);
    succeeded(on_cuda("--no-roofline --throttle-threshold 25", "900,700,200,1000"));
    assert_eq!(of("sateen/cold/throttled"), 1.0);
    let failed = on_cuda("--timeout 0.05", "100");
    assert!(
        !failed.status.success() && String::from_utf8_lossy(&failed.stderr).contains("under 75% of the default clock")
    );

    let said = succeeded(on_cuda("-d hip:0 --no-roofline --target-samples 1", "1000"));
    assert!(said.contains("[1] hip:0") && said.contains("No clock can be read") && said.contains("measured"), "{said}");
    assert_eq!(of("nv/cold/time/gpu/mean"), 0.002);

    // Every candidate takes the same time here, so none may replace the default.
    let said = succeeded(folder.on_mock_gpus("tune relu.mlir -a N=64 --budget 2").output().unwrap());
    assert!(said.contains("2.000 ms |    1.000 |") && said.contains(" 0 current"), "{said}");
    let row: Vec<_> = said.lines().find(|line| line.contains("ms |")).unwrap().split('|').map(str::trim).collect();
    assert!(row[2] != "0" && row[3] == "0", "{said}");
}

#[test]
fn selftest_times_matmul_beside_cublas_and_the_rest_beside_a_copy() {
    let folder = Folder::new();
    folder.install_mock("libcublas.so.13");
    let said = succeeded(folder.on_mock_gpus("selftest --only case/max-nan --time-size 24").output().unwrap());
    for part in
        ["relu: 2.000 ms, 8.192 MB/s, 100% of a copy's", "add_norm: ", "matmul of 24 x 24 bf16: ", "% of cuBLAS's"]
    {
        assert!(said.contains(part), "{part}: {said}");
    }
}
