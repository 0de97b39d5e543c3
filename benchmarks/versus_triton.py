#!/usr/bin/env python3
"""Run relu, softmax, add_norm and polyfit in the simulator, compiled by Sateen and by Triton, and compare the counts.

Triton's kernels (triton_kernels.py) are specialised as its JIT would for these arguments, and run with the tiles and
blocks that Sateen picks, so that the counts compare code and not schedules. Both results are checked against NumPy.
The exit status is 1 if Sateen misses a limit. The figures are counts, not times.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import triton
import triton_kernels as kernels
from numpy.typing import NDArray
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

Array = NDArray[Any]

HERE = Path(__file__).resolve().parent
NVIDIA_TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
TARGETS = ["sm_80", "sm_90a", "gfx942", "gfx950"]
MAX_INSTRUCTIONS, MAX_BYTES = 1.1, 1.05


@dataclass
class Counts:
    """The totals of one compiler's launches. `length` and `registers` are those of its first kernel's machine code."""

    instructions: int = 0
    moved: int = 0
    conflicts: int = 0
    length: int = 0
    registers: int = 0

    def add(self, counters: dict[str, int]) -> None:
        self.instructions += counters["instructions"]
        self.moved += counters["loaded_bytes"] + counters["stored_bytes"]
        self.conflicts += counters["bank_conflicts"]


def output(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout + done.stderr


@dataclass
class Bench:
    """One program on one target."""

    target: str
    folder: Path
    launcher: Path
    triton: Counts = field(default_factory=Counts)
    # The tile and the block of Triton's first kernel.
    width: int = 0
    threads: int = 0

    @property
    def is_amd(self) -> bool:
        return self.target.startswith("gfx")

    @property
    def lanes(self) -> int:
        return 64 if self.is_amd else 32

    def measure(self, binary: Path, counts: Counts) -> None:
        """Reads the registers of a binary's kernel, and on NVIDIA the length of its SASS."""
        if self.is_amd:
            key = b".vgpr_count"
            value = binary.read_bytes().partition(key)[2]
            # In MessagePack a number below 128 is one byte, and a larger one follows a tag.
            counts.registers = value[0] if value[0] < 0x80 else value[1]
            return
        cubin = self.folder / "kernel.cubin"
        report = output(NVIDIA_TOOLS / "ptxas-blackwell", "-v", f"-arch={self.target}", binary, "-o", cubin)
        counts.registers = int(re.findall(r"Used (\d+) registers", report)[0])
        listing = re.findall(r"/\*[0-9a-f]{4}\*/\s+(\S+)", output(NVIDIA_TOOLS / "nvdisasm", "-c", cubin))
        counts.length = sum(not opcode.startswith("NOP") for opcode in listing)

    def launch(self, kernel: Any, blocks: int, threads: int, *arguments: Array | int, **constants: int) -> None:
        """Compiles a Triton kernel and runs it, which updates the arrays."""
        small = [["tt.pointer_range", 32]] if self.is_amd else []
        types = ["*fp32" if isinstance(argument, np.ndarray) else "i32" for argument in arguments]
        hints = {
            (position,): [["tt.divisibility", 16], *(small if isinstance(argument, np.ndarray) else [])]
            for position, argument in enumerate(arguments)
            if isinstance(argument, np.ndarray) or argument % 16 == 0
        }
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        version = self.target if self.is_amd else int(self.target[3:].rstrip("a"))
        target = GPUTarget("hip" if self.is_amd else "cuda", version, self.lanes)
        source = ASTSource(kernel, signature, constants, hints)
        compiled = triton.compile(source, target=target, options={"num_warps": threads // self.lanes})
        binary = self.folder / ("triton.hsaco" if self.is_amd else "triton.ptx")
        binary.write_bytes(compiled.asm["hsaco"] if self.is_amd else compiled.asm["ptx"].encode())
        if not self.threads:
            self.width, self.threads = constants["width"], threads
            self.measure(binary, self.triton)

        files = {
            i: self.folder / f"{i}.raw" for i, argument in enumerate(arguments) if isinstance(argument, np.ndarray)
        }
        for position, file in files.items():
            np.asarray(arguments[position]).tofile(file)
        # Triton appends two pointers to scratch memory, which these kernels do not use.
        words = [*(files.get(position, argument) for position, argument in enumerate(arguments)), 0, 0]
        name, shared = compiled.metadata.name, compiled.metadata.shared
        self.triton.add(json.loads(output(self.launcher, self.target, binary, name, blocks, threads, shared, *words)))
        for position, file in files.items():
            np.asarray(arguments[position]).flat[:] = np.fromfile(file, np.float32)

    def run_sateen(self, sateen: Path, name: str, inputs: list[Array]) -> tuple[Counts, Array]:
        program, report, results = HERE / "programs" / f"{name}.mlir", self.folder / "report.json", self.folder / "out"
        flags: list[object] = ["--device", f"sim:{self.target}", "--output", results, "--report", report]
        for position, array in enumerate(inputs):
            np.save(self.folder / f"{position}.npy", array)
            flags += ["--input", self.folder / f"{position}.npy"]
        output(sateen, "run", program, *flags)
        counts, launched = Counts(), json.loads(report.read_text())["kernels"]
        for counters in launched:
            counts.add(counters)
        output(sateen, "compile", program, "--target", self.target, "--emit", "binary", "-o", self.folder / "binaries")
        # Of the variants with Triton's tile and block, the first is the aligned one.
        planned = output(sateen, "compile", program, "--target", self.target, "--emit", "plan")
        for variant, function in re.findall(r"module @(\w+) .*\n(.*)", planned):
            subgroups = re.findall(r"subgroups = (\d+)", function) or [1]
            if f"tile = array<i64: 1, {self.width}>" in function and int(subgroups[0]) * self.lanes == self.threads:
                self.measure(next((self.folder / "binaries").glob(f"{variant}.*")), counts)
                break
        else:
            sys.exit(f"Sateen no longer runs {name} in tiles of {self.width} on {self.threads} threads")
        return counts, np.concatenate([np.load(file).ravel() for file in sorted(results.iterdir())])


def relu(bench: Bench, x: Array) -> Array:
    out, threads = np.empty_like(x), 4 * bench.lanes
    bench.launch(kernels.relu, -(-x.size // (8 * threads)), threads, x, out, x.size, width=8 * threads)
    return out


def softmax(bench: Bench, x: Array) -> Array:
    out = np.empty_like(x)
    bench.launch(kernels.softmax, len(x), 64, x, out, x.shape[1], width=1024)
    return out


def add_norm(bench: Bench, x: Array, residual: Array, gain: Array, bias: Array) -> Array:
    out = np.empty_like(x)
    bench.launch(kernels.add_norm, len(x), 64, x, residual, gain, bias, out, n=x.shape[1], width=1024)
    return out


def polyfit(bench: Bench, x: Array, y: Array, *scalars: Array) -> Array:
    threads, coefficients = 4 * bench.lanes, np.array(scalars)
    width = 8 * threads
    parts = min(32 * bench.lanes, x.size // width // 4)
    sums, out = np.empty((5, parts), np.float32), np.empty(5, np.float32)
    share = -(-x.size // width // parts) * width
    bench.launch(kernels.polyfit_parts, parts, threads, x, y, coefficients, sums, x.size, share, parts, width=width)
    bench.launch(kernels.polyfit_total, 1, threads, sums, coefficients, out, parts, width=width)
    return out


def exact_softmax(x: Array) -> Array:
    return np.asarray(np.exp(x) / np.exp(x).sum(1, keepdims=True))


def exact_add_norm(x: Array, residual: Array, gain: Array, bias: Array) -> Array:
    total = x + residual
    return np.asarray(
        (total - total.mean(1, keepdims=True)) / np.sqrt(total.var(1, keepdims=True) + 1e-5) * gain + bias
    )


def exact_polyfit(x: Array, y: Array, *coefficients: Array) -> Array:
    error = np.polyval(coefficients[::-1], x) - y
    steps = [a - 1e-4 * (2 * error * x**power).sum() for power, a in enumerate(coefficients)]
    return np.array([(error**2).sum(), *steps])


# Each program's argument shapes, its Triton version, and its exact result.
PROGRAMS: dict[str, tuple[list[tuple[int, ...]], Callable[..., Array], Callable[..., Array]]] = {
    "relu": ([(1 << 20,)], relu, lambda x: np.maximum(2 * x + 1, 0)),
    "softmax": ([(256, 1024)], softmax, exact_softmax),
    "add_norm": ([(256, 768), (256, 768), (768,), (768,)], add_norm, exact_add_norm),
    "polyfit": ([(1 << 22,), (1 << 22,), (), (), (), ()], polyfit, exact_polyfit),
}


def compare(name: str, bench: Bench, sateen: Path) -> bool:
    """Prints one row of the table, and tells whether Sateen is within the limits."""
    shapes, with_triton, exact = PROGRAMS[name]
    random = np.random.default_rng(0)
    inputs = [random.standard_normal(shape, np.float32) for shape in shapes]
    expected = exact(*(array.astype(np.float64) for array in inputs)).ravel()
    their_result = with_triton(bench, *inputs).ravel()
    ours, our_result = bench.run_sateen(sateen, name, inputs)
    for got in our_result, their_result:
        np.testing.assert_allclose(got, expected, rtol=2e-5, atol=1e-6 * np.abs(expected).mean())
    # The simulator models no cache, so an argument that broadcasts counts once for each row that reads it.
    least = 4 * (sum(inputs[0].size if array.ndim else 1 for array in inputs) + expected.size)
    theirs = bench.triton
    ratio = ours.instructions / theirs.instructions
    cells = [
        name,
        bench.target,
        f"{ours.instructions:,} / {theirs.instructions:,}",
        f"{ratio:.2f}",
        f"{ours.moved / least:.3f} / {theirs.moved / least:.3f}",
        f"{ours.conflicts} / {theirs.conflicts}",
        f"{ours.length} / {theirs.length}" if ours.length else "",
        f"{ours.registers} / {theirs.registers}",
    ]
    print("|", " | ".join(cells), "|", flush=True)
    return ratio <= MAX_INSTRUCTIONS and ours.moved <= MAX_BYTES * least and ours.conflicts == 0


def main() -> None:
    built = HERE.parent / "target" / "release"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sateen", type=Path, default=built / "sateen", help="default: target/release/sateen")
    parser.add_argument("--launcher", type=Path, default=built / "examples" / "launch", help="the simulator's example")
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    flags = parser.parse_args()
    for tool in flags.sateen, flags.launcher:
        if not tool.is_file():
            sys.exit(f"{tool} is missing: run `cargo build --release --workspace --bins --example launch`")
    print("Each pair is Sateen / Triton.\n")
    print("| Program | Target | Instructions | Ratio | Bytes over least | Bank conflicts | SASS length | Registers |")
    print("|---" * 8 + "|")
    missed = []
    for name in flags.programs:
        for target in flags.targets:
            with tempfile.TemporaryDirectory() as folder:
                os.environ.update(TRITON_CACHE_DIR=folder, TRITON_DEFAULT_FP_FUSION="1")
                if not compare(name, Bench(target, Path(folder), flags.launcher), flags.sateen):
                    missed.append(f"{name} on {target}")
    if missed:
        sys.exit(f"over {MAX_INSTRUCTIONS}x the instructions, over {MAX_BYTES}x the bytes, or conflicts: {missed}")


if __name__ == "__main__":
    main()
