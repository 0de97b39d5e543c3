//! Times the tutorial's tile softmax against the one that the compiler generates, turn by turn.
//!
//! `cargo run --release --example tile_softmax [ROWS COLUMNS [DEVICE]]`

#[allow(dead_code, reason = "the tests run its other kernels")]
mod tutorial;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sateen::{Array, Compiler, DType, Program, open_device};

const ROUNDS: usize = 101;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let size =
        |at: usize, default| arguments.get(at).map_or(Ok(default), |size| size.parse()).context("expected a size");
    let shape = [size(0, 1024)?, size(1, 1024)?];
    let device = open_device(arguments.get(2).map_or("cpu", String::as_str))?;
    let scores: Vec<_> = (0..shape[0] * shape[1]).map(|at| (at % 97) as f32 / 8.0).collect();
    let (x, out) = (Array::from_slice(&scores, &shape, &device)?, Array::zeros(DType::F32, &shape, &device)?);
    let text = "func.func @softmax(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
        %y = graph.softmax %x axis 1 : tensor<?x?xf32>
        return %y : tensor<?x?xf32>
    }";
    let generated = Compiler::new().compile(&Program::from_text("softmax", text), &device)?;

    let mut times = [vec![], vec![]];
    for _ in 0..ROUNDS {
        let start = Instant::now();
        tutorial::softmax(&x, &out).run()?;
        device.synchronize()?;
        let middle = Instant::now();
        generated.call(&[&x])?;
        device.synchronize()?;
        times[1].push(middle.elapsed());
        times[0].push(middle - start);
    }
    let (ours, theirs) = (out.to_vec::<f32>()?, generated.call(&[&x])?[0].to_vec::<f32>()?);
    ensure!(ours.iter().zip(&theirs).all(|(x, y)| (x - y).abs() <= 1e-5 * y), "the two results differ");
    let [tile, generated]: [Duration; 2] = times.map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1);
    println!("tile {tile:.1?}   generated {generated:.1?}   ratio {:.2}", tile.div_duration_f64(generated));
    Ok(())
}
