#!/usr/bin/env python3
"""Time whole models under PyTorch eager, Inductor and Sateen on the CPU, both compilers with frozen weights.

Needs the Sateen wheel, transformers, timm and, for Inductor, a C++ compiler. The contenders take turns in one process,
and the median of the rounds' medians counts. Each compiler's result is checked against eager's first.

With --cold it measures the first call instead, in new processes with empty caches. A compiler's own share is what
that takes beyond the same call with the backend `aot_eager`, which traces but compiles nothing.

With --warm it measures the first call of a second process. Neither compiler freezes then, since Inductor caches
AOTAutograd's work only without that. The models of zoo.py can be named too.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import timm
import torch
import torch._inductor.config
import zoo
from timing import median_seconds
from transformers import AutoModel, AutoModelForCausalLM

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# name: (model, shape of its input)
WORKLOADS: dict[str, tuple[Callable[[], Any], tuple[int, ...]]] = {
    "minilm-1x32": (lambda: AutoModel.from_pretrained(MINILM), (1, 32)),
    "minilm-8x128": (lambda: AutoModel.from_pretrained(MINILM), (8, 128)),
    "distilgpt2-1x128": (lambda: AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), (1, 128)),
    "resnet18": (lambda: timm.create_model("resnet18.a1_in1k", pretrained=True), (1, 3, 224, 224)),
}
# Longer than any contender's idle threads spin.
SETTLE_SECONDS = 0.05


def compiled(model: Any, backend: str, freezing: bool) -> Any:
    if backend == "eager":
        return model
    torch._inductor.config.freezing = freezing and backend == "inductor"
    options = {"freezing": freezing, "fallback": False} if backend == "sateen" else None
    return torch.compile(model, backend=backend, options=options, fullgraph=True, dynamic=False)


def contender(workload: str, backend: str, freezing: bool = True) -> Callable[[], torch.Tensor]:
    """A call of the model, which gives its first result, or a training step, which gives its first gradient."""
    if work := zoo.WORK.get(workload):
        plain, inputs = work.build().train(work.trains), work.inputs()
        run = compiled(plain, backend, freezing and not work.trains)
        return lambda: zoo.step(work, plain, run, inputs)[0]
    load, shape = WORKLOADS[workload]
    model, generator = compiled(load().eval(), backend, freezing), torch.Generator().manual_seed(0)
    if len(shape) == 4:
        images = torch.randn(shape, generator=generator)
        return lambda: model(images)
    tokens, mask = torch.randint(1000, 20000, shape, generator=generator), torch.ones(shape, dtype=torch.int64)
    return lambda: model(input_ids=tokens, attention_mask=mask)[0]


def prepare(workload: str) -> dict[str, Callable[[], torch.Tensor]]:
    calls, expected = {}, None
    for backend in ("eager", "inductor", "sateen"):
        calls[backend] = contender(workload, backend)
        result = calls[backend]()
        expected = result if expected is None else expected
        if not (result - expected).norm() <= 1e-4 * expected.norm():
            sys.exit(f"{workload}: {backend}'s result is wrong")
    return calls


def settled_seconds(call: Callable[[], object], seconds: float) -> float:
    time.sleep(SETTLE_SECONDS)
    call()
    return median_seconds(call, seconds)


def compare(prepared: dict[str, dict[str, Callable[[], torch.Tensor]]], rounds: int, seconds: float) -> None:
    ratios = []
    for workload, calls in prepared.items():
        turns = [{name: settled_seconds(call, seconds) for name, call in calls.items()} for _ in range(rounds)]
        times = {name: statistics.median(turn[name] for turn in turns) for name in calls}
        ratios.append(min(times["eager"], times["inductor"]) / times["sateen"])
        cells = ", ".join(f"{name} {value * 1e3:.2f} ms" for name, value in times.items())
        print(f"{workload}: {cells}: {ratios[-1]:.2f}x the faster peer", flush=True)
    print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}x")


def time_first_call(workload: str, backend: str, freezing: bool) -> None:
    """Prints the processor time of all threads and child processes, which other load on the machine hardly changes."""
    call = contender(workload, backend, freezing)
    start = sum(os.times()[:4])
    call()
    print(sum(os.times()[:4]) - start)


def first_call_seconds(workload: str, backend: str, folder: str, *flags: str) -> float:
    """In a new process, whose caches are in the folder."""
    # Without a pool of workers, Inductor waits for each C++ compiler that it starts, so their time counts.
    caches = {"TMPDIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    environment = {**os.environ, **caches, "SATEEN_CACHE_DIR": f"{folder}/sateen", "OMP_WAIT_POLICY": "passive"}
    child = [sys.executable, __file__, workload, "--first-call", backend, *flags]
    return float(subprocess.check_output(child, env=environment, text=True).split()[-1])


def compare_warm(workload: str) -> None:
    seconds = {}
    for backend in ("inductor", "sateen"):
        with tempfile.TemporaryDirectory() as folder:
            first_call_seconds(workload, backend, folder, "--warm")
            seconds[backend] = first_call_seconds(workload, backend, folder, "--warm")
    print(f"{workload}: inductor {seconds['inductor']:.1f} s, sateen {seconds['sateen']:.1f} s", flush=True)


def compare_cold(workload: str) -> None:
    seconds = {}
    for backend in ("aot_eager", "inductor", "sateen"):
        with tempfile.TemporaryDirectory() as folder:
            seconds[backend] = first_call_seconds(workload, backend, folder)
    theirs, ours = (seconds[backend] - seconds["aot_eager"] for backend in ("inductor", "sateen"))
    shares = f"inductor {theirs:.1f} s more, sateen {ours:.1f} s more"
    print(f"{workload}: tracing {seconds['aot_eager']:.1f} s, {shares}: {ours / theirs:.3f} of Inductor's", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--warm", action="store_true")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of one contender's turn")
    parser.add_argument("--first-call", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.workloads) - {*WORKLOADS, *zoo.WORK}:
        parser.error(f"there is no workload {', '.join(unknown)}")
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    torch._dynamo.config.recompile_limit = 4 * len(WORKLOADS)
    if options.first_call:
        time_first_call(options.workloads[0], options.first_call, freezing=not options.warm)
    elif options.cold or options.warm:
        for workload in options.workloads:
            (compare_warm if options.warm else compare_cold)(workload)
    else:
        compare({workload: prepare(workload) for workload in options.workloads}, options.rounds, options.seconds)


if __name__ == "__main__":
    main()
