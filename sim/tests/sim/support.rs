//! Compiles small LLVM IR kernels with LLVM's own tools, and runs them.

use std::path::{Path, PathBuf};
use std::process::Command;

use sateen_sim::{Arch, Counters, Fault, Gpu, Options, Vendor};

pub fn arch(name: &str) -> Arch {
    Arch::named(name).unwrap()
}

pub fn targets() -> [Arch; 4] {
    ["sm_80", "sm_90a", "gfx942", "gfx950"].map(arch)
}

pub fn llvm_tools() -> PathBuf {
    Path::new(env!("MLIR_SYS_220_PREFIX")).join("bin")
}

/// Compiles a module for `arch`. It may call `@tid`, `@bid`, `@barrier` and `@shuffle`. Its kernels
/// have the calling convention `KERNEL`, and their stacks the address space `STACK`.
pub fn compile(arch: Arch, ir: &str) -> Vec<u8> {
    let (prelude, convention, triple, file_type) = match arch.vendor {
        Vendor::Nvidia => (include_str!("nvidia.ll"), "ptx_kernel", "nvptx64-nvidia-cuda", "asm"),
        Vendor::Amd => (include_str!("amd.ll"), "amdgpu_kernel", "amdgcn-amd-amdhsa", "obj"),
    };
    let ir = ir.replace("KERNEL", convention).replace("STACK", if arch.vendor == Vendor::Amd { "5" } else { "0" });
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("in.ll"), format!("{prelude}{ir}")).unwrap();
    let run = |tool: &str, arguments: String| {
        let output = Command::new(llvm_tools().join(tool)).args(arguments.split(' ')).current_dir(&folder).output();
        let output = output.unwrap_or_else(|error| panic!("cannot run {tool}: {error}"));
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    let target = format!("-mtriple={triple} -mcpu={}", arch.name);
    run("opt", format!("{target} -passes=always-inline,globaldce in.ll -o in.bc"));
    run("llc", format!("{target} -filetype={file_type} in.bc -o out"));
    if arch.vendor == Vendor::Amd {
        run("ld.lld", "-shared out -o out".into());
    }
    std::fs::read(folder.path().join("out")).unwrap()
}

/// A kernel `@k` around `body`, with `%t` the thread, `%p` its argument and `%mine` the word `%p[%t]`.
/// `@tile` is 4096 words of shared memory, and `%slot` is `@tile[%t]`.
pub fn kernel(body: &str) -> String {
    format!(
        "@tile = internal addrspace(3) global [4096 x i32] undef, align 16
        define KERNEL void @k(ptr addrspace(1) %p) {{
        entry:
            %t = call i32 @tid()
            %mine = getelementptr i32, ptr addrspace(1) %p, i32 %t
            %slot = getelementptr i32, ptr addrspace(3) @tile, i32 %t
            {body}
            ret void
        }}"
    )
}

/// Runs `@k` on a buffer that starts as `words`, and returns the buffer.
pub fn run(arch: Arch, binary: &[u8], blocks: u32, threads: u32, words: &[u32]) -> Result<(Vec<u32>, Counters), Fault> {
    let mut options = Options::default();
    options.instruction_budget = 100_000;
    let mut gpu = Gpu::with_options(arch, options);
    let module = gpu.load(binary).unwrap_or_else(|error| panic!("{}: {error}", arch.name));
    let mut bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    let buffer = gpu.allocate(bytes.len()).unwrap();
    gpu.write(buffer, &bytes).unwrap();
    let counters =
        gpu.launch(module.kernel("k").unwrap(), [blocks, 1, 1], [threads, 1, 1], 0, &buffer.to_le_bytes())?;
    gpu.read(buffer, &mut bytes).unwrap();
    Ok((bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect(), counters))
}
