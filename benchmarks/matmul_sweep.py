#!/usr/bin/env python3
"""Time Sateen's f32 matmul beside PyTorch's BLAS over a sweep of shapes.

Needs `pip install torch numpy`. Both run on the same cores in alternating rounds, and the best
round's median counts. PyTorch writes into a result that it keeps. Sateen's result is checked
against PyTorch's before its time is accepted.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

# [BATCHx]ROWSxDEPTHxCOLUMNS, then l or r for a left or right factor that is stored transposed.
SHAPES = """
    1x1x1 7x13x5 32x32x32 65x65x65 128x128x128 255x257x253 512x512x512 1000x1000x1000
    1024x1024x1024r 1024x1024x1024l 1023x1025x1027 2048x2048x2048
    1x4096x4096 1x4096x4096r 1x768x768 4x4096x4096 4x4096x4096r 13x1024x4096 32x384x1536 64x4096x1024r
    4096x4096x1 4096x1024x3 4096x512x17 4096x1x4096 2048x16x2048 4096x64x64 33x4096x47
    4096x8x8x8 96x128x32x128r 48x100x100x100
""".split()
ROUND_SECONDS = 0.02
# PyTorch's threads spin for a while after a call, on the cores that Sateen is about to use.
SETTLE_SECONDS = 0.02


class Case(NamedTuple):
    name: str
    folder: Path
    left: torch.Tensor
    right: torch.Tensor


def program(shapes: list[list[int]], turned: list[bool], dynamic: bool, bound: bool) -> str:
    """Graph text for the product of the first two of `shapes`, which gives the third."""

    def tensor(shape: list[int]) -> str:
        return "tensor<" + "".join(f"{'?' if dynamic else size}x" for size in shape) + "f32>"

    arguments, lines, factors = [], [], []
    for name, shape, is_turned in zip("ab", shapes, turned, strict=False):
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        stored = tensor([shape[axis] for axis in order] if is_turned else shape)
        arguments.append(f"%{name}: {stored}" + (" {graph.bound}" if bound and name == "b" else ""))
        factors.append(f"%{name}t" if is_turned else f"%{name}")
        if is_turned:
            lines.append(f"%{name}t = graph.transpose %{name} axes {order} : ({stored}) -> {tensor(shape)}")
    left, right, result = map(tensor, shapes)
    lines.append(f"%c = graph.matmul {', '.join(factors)} : ({left}, {right}) -> {result}")
    body = "\n".join([*lines, f"return %c : {result}"])
    return f"func.func @matmul({', '.join(arguments)}) -> {result} {{\n{body}\n}}\n"


def prepare(name: str, options: argparse.Namespace, folder: Path) -> Case:
    *batch, rows, depth, columns = map(int, name.rstrip("lr").split("x"))
    shapes = [[*batch, rows, depth], [*batch, depth, columns], [*batch, rows, columns]]
    turned = ["l" in name, "r" in name]
    (folder / "matmul.mlir").write_text(program(shapes, turned, options.dynamic, options.bound))
    factors = []
    for index, is_turned in enumerate(turned):
        factor = torch.rand(shapes[index]) - 0.5
        stored = factor.mT.contiguous() if is_turned else factor
        np.save(folder / f"{index}.npy", stored.numpy())
        factors.append(stored.mT if is_turned else stored)
    return Case(name, folder, *factors)


def time_torch(case: Case, out: torch.Tensor, calls: int) -> float:
    multiply, seconds = torch.bmm if out.dim() == 3 else torch.mm, []
    for _ in range(calls):
        start = time.perf_counter()
        multiply(case.left, case.right, out=out)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) * 1e6


def time_sateen(case: Case, options: argparse.Namespace, calls: int) -> float:
    command = [options.sateen, "run", "matmul.mlir", "--device", "cpu", "--threads", str(options.threads)]
    command += ["--input", "0.npy", "--input", "1.npy", "--repeat", str(calls), "--report", "report.json"]
    command += ["--output", "out"]
    time.sleep(SETTLE_SECONDS)
    subprocess.run(command, check=True, cwd=case.folder, stdout=subprocess.DEVNULL)
    return float(json.loads((case.folder / "report.json").read_text())["median_us"])


def measure(case: Case, options: argparse.Namespace) -> tuple[float, float]:
    """The microseconds of PyTorch and of Sateen."""
    want = case.left @ case.right
    calls = min(max(round(ROUND_SECONDS * 1e6 / time_torch(case, want, 1)), 3), 2000)
    rounds = [(time_torch(case, want, calls), time_sateen(case, options, calls)) for _ in range(options.rounds)]
    got = torch.tensor(np.load(case.folder / "out" / "0.npy"))
    if got.shape != want.shape or not (got - want).norm() <= 1e-5 * want.norm():
        sys.exit(f"{case.name}: the result is wrong")
    return min(times[0] for times in rounds), min(times[1] for times in rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, help="such as 64x128x32 or 8x64x128x32r")
    parser.add_argument("--sateen", required=True, type=lambda path: Path(path).resolve(), help="the binary")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dynamic", action="store_true", help="leave every size to the call")
    parser.add_argument("--bound", action="store_true", help="make the right factor a bound weight")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-options.threads :])
    torch.set_num_threads(options.threads)
    ratios = {}
    for name in options.shapes:
        with tempfile.TemporaryDirectory() as folder:
            case = prepare(name, options, Path(folder))
            peer, own = measure(case, options)
        ratios[name] = peer / own
        rate = 2 * case.left.numel() * case.right.shape[-1] / own / 1e3
        print(f"{name:>18} {peer:10.1f} us  sateen {own:10.1f} us {rate:6.1f} GFLOP/s {peer / own:5.2f}x")
    lowest = min(ratios, key=lambda name: ratios[name])
    print(f"geometric mean {statistics.geometric_mean(ratios.values()):.2f}x, ", end="")
    print(f"lowest {ratios[lowest]:.2f}x at {lowest}")


if __name__ == "__main__":
    main()
