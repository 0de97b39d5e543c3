//! The benchmark harness on held streams.

use std::time::Duration;

use sateen_bench::Options;
use sateen_runtime::Stream;

use crate::on_each_gpu;

#[test]
fn work_that_waits_for_a_held_stream_is_told_to_be_sync() {
    on_each_gpu(|device| {
        let options = Options::new().warm().samples(2).deadlock_timeout(Duration::from_millis(20));
        let said = options.measure(device.stream(), Stream::synchronize).unwrap_err().to_string();
        assert!(said.contains("held for 20ms") && said.contains("`sync`"), "{said}");
        assert!(options.clone().warm_ups(0).measure(device.stream(), Stream::synchronize).is_err());
        let found = options.sync().measure(device.stream(), Stream::synchronize).unwrap();
        assert!(found.device.times().len() == 2 && found.batch.is_none());
    });
}
