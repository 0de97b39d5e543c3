//! What a call costs when there is next to nothing to compute: each line is a whole call on 8 elements on the CPU,
//! with its checks, its result and its launch.
//!
//! ```sh
//! cargo run --release --example call_overhead
//! ```

use std::time::Duration;

use anyhow::Result;
use sateen::bench::Options;
use sateen::{Compiler, DType, Device, Graph, Scalar, Tensor, jit};

fn transform(x: &Tensor) -> Tensor {
    (x * 2.0 + 1.0).relu()
}

/// Prints the mean time of a call, in a batch of them.
fn report<T>(name: &str, call: impl Fn() -> sateen::Result<T>) -> Result<()> {
    let options = Options::new().warm().samples(10).batch_time(Duration::from_millis(100));
    let batch = options.measure(Device::cpu().stream(), |_| call())?.batch.unwrap_or_default();
    println!("{:6} ns  {name}", batch.mean().as_nanos());
    Ok(())
}

fn main() -> Result<()> {
    let device = Device::cpu();
    let (x, graph) = (Tensor::randn([8], &device), Graph::new("transform"));
    let program = graph.finish([transform(&graph.input("x", DType::F32, [8]))])?;
    let (executable, array) = (Compiler::new().compile(&program, &device)?, x.array()?);
    report("Executable::call", || Ok(executable.call(&[&array])?))?;

    let jitted = jit(transform);
    report("a jit hit", || jitted.call(&x))?;
    let others: Vec<_> = (0..1000).map(|_| jit(transform as fn(&Tensor) -> Tensor)).collect();
    others.iter().try_for_each(|other| other.call(&x).map(drop))?;
    report("the same, beside 1000 other entries", || jitted.call(&x))?;
    report("the same, wrapping anew for each call", || jit(transform).call(&x))?;
    let axpy = jit(|a: Scalar, x: &Tensor, y: &Tensor| a * x + y).dynamic(true);
    report("a jit hit with a Scalar and two dynamic tensors", || axpy.call((Scalar::from(0.5), &x, &x)))?;
    let broken = jit(|x: &Tensor| {
        let y = x * 2.0;
        jit::graph_break();
        y + 1.0
    });
    report("a jit hit with a graph break", || broken.call(&x))?;

    report("eager x + y", || (&x + &x).dtype())?;
    report("eager x * 2.0", || (&x * 2.0).dtype())?;
    report("eager reshape", || x.reshape([2, 4]).dtype())
}
