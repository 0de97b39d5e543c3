//! Runs a bundle with the runtime alone: no MLIR, no LLVM.
//!
//! ```text
//! sateen compile model.mlir --target host --emit bundle -o model.bundle
//! cargo run --release -p sateen-runtime --example run_bundle -- model.bundle
//! ```
//!
//! Each `f32` argument counts up from -2 in steps of 1, any other is zeros, and each dynamic axis has size 8.

use anyhow::Context;
use sateen_runtime::{Array, Bundle, DType, Device, TensorSpec};

fn main() -> anyhow::Result<()> {
    let bundle = Bundle::read(std::env::args_os().nth(1).context("usage: run_bundle BUNDLE")?)?;
    let mut gpus = Device::list().into_iter().flatten().filter(|device| !device.is_cpu());
    let device = gpus.find(|gpu| bundle.runs_on(gpu)).unwrap_or_else(Device::cpu);
    // SAFETY: whoever names a bundle trusts it, as they would a program.
    let function = unsafe { bundle.load(&device)? };

    let arguments = function.unbound().map(|spec| argument(spec, &device)).collect::<Result<Vec<_>, _>>()?;
    for result in function.call(&arguments.iter().collect::<Vec<_>>())? {
        let head = result.view(&[result.len().min(8)], &[1], 0)?;
        match result.dtype() {
            DType::F32 => println!("{result:?} starts with {:?}", head.to_vec::<f32>()?),
            _ => println!("{result:?} starts with the bytes {:?}", head.to_bytes()?),
        }
    }
    Ok(())
}

fn argument(spec: &TensorSpec, device: &Device) -> sateen_runtime::Result<Array> {
    let shape: Vec<usize> = spec.shape.iter().map(|size| size.unwrap_or(8)).collect();
    let array = Array::zeros(spec.dtype, &shape, device)?;
    if spec.dtype == DType::F32 {
        array.write(&(0..array.len()).map(|index| index as f32 - 2.0).collect::<Vec<_>>())?;
    }
    Ok(array)
}
