//! Launches one kernel of any compiler's binary in the simulator, and prints its counters as JSON.
//!
//! ```sh
//! launch TARGET BINARY KERNEL BLOCKS THREADS SHARED_BYTES ARGUMENT...
//! ```
//!
//! An argument is an integer, or a file of raw bytes that becomes a buffer and is written back afterwards.

use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use sateen_sim::{Arch, Class, Gpu};

fn main() -> Result<()> {
    let words: Vec<String> = env::args().skip(1).collect();
    let [target, binary, name, blocks, threads, shared_bytes, arguments @ ..] = &words[..] else {
        bail!("usage: launch TARGET BINARY KERNEL BLOCKS THREADS SHARED_BYTES ARGUMENT...");
    };
    let read = |path| fs::read(path).with_context(|| format!("cannot read {path}"));
    let count = |word: &str| word.parse::<u32>().with_context(|| format!("expected a count, but got '{word}'"));
    let mut gpu = Gpu::new(Arch::named(target).with_context(|| format!("unknown target '{target}'"))?);
    let module = gpu.load(&read(binary)?)?;
    let kernel = module.kernel(name).with_context(|| format!("{binary} has no kernel '{name}'"))?;
    ensure!(arguments.len() == kernel.parameters().len(), "{name} takes {} arguments", kernel.parameters().len());

    let (mut packed, mut buffers) = (Vec::new(), Vec::new());
    for (argument, parameter) in arguments.iter().zip(kernel.parameters()) {
        let value = match argument.parse::<i64>() {
            Ok(number) => number as u64,
            Err(_) => {
                let bytes = read(argument)?;
                let address = gpu.allocate(bytes.len())?;
                gpu.write(address, &bytes)?;
                buffers.push((argument, address, bytes));
                address
            }
        };
        packed.resize(parameter.offset, 0);
        packed.extend(value.to_le_bytes().into_iter().take(parameter.size));
    }
    let counters =
        gpu.launch(kernel, [count(blocks)?, 1, 1], [count(threads)?, 1, 1], count(shared_bytes)?, &packed)?;
    for (path, address, mut bytes) in buffers {
        gpu.read(address, &mut bytes)?;
        fs::write(path, bytes).with_context(|| format!("cannot write {path}"))?;
    }
    let classes = Class::ALL.map(|(class, name)| format!(r#""{name}": {}"#, counters.instructions_of(class)));
    println!(
        r#"{{"instructions": {}, "loaded_bytes": {}, "stored_bytes": {}, "bank_conflicts": {}, "classes": {{{}}}}}"#,
        counters.instructions(),
        counters.loads.bytes,
        counters.stores.bytes,
        counters.bank_conflicts,
        classes.join(", ")
    );
    Ok(())
}
