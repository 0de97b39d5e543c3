"""A compile under Ctrl-C and under a limit on memory. Each runs in a process of its own, with an empty cache."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

INTERRUPTED = """
import os, signal, threading, time
import sateen, torch

weights = [torch.randn(100 - layer, 100 - layer) / 10 for layer in range(24)]

def model(x):
    for weight in weights:
        x = x[:, 1:].softmax(-1) @ weight
    return x

def interrupt():
    while sateen.kernels_compiled() == 0:
        time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGINT)

counts = []

def handler(*_):
    counts.append(sateen.kernels_compiled())
    if RAISES:
        raise KeyboardInterrupt

# Each core finishes the kernel that it has begun.
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
signal.signal(signal.SIGINT, handler)
threading.Thread(target=interrupt, daemon=True).start()
compiled, x = torch.compile(model, backend="sateen"), torch.randn(8, 101)
try:
    compiled(x)
    assert not RAISES
except KeyboardInterrupt:
    assert sateen.kernels_compiled() == counts[0]
torch.testing.assert_close(compiled(x), model(x))
assert len(counts) == 1 and counts[0] < sateen.kernels_compiled() / 2, (counts, sateen.kernels_compiled())
"""

CAPPED = """
import concurrent.futures, resource, threading
import sateen, torch

def allow(mebibytes):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (mebibytes << 20), resource.getrlimit(resource.RLIMIT_AS)[1]))

def model(x, w):
    return (x @ w).softmax(-1)

def work(_):
    torch.set_num_threads(1)
    # The thread has its heap before the limit is set.
    x, w = torch.randn(300, 200) / 10, torch.randn(200, 500)
    start.wait()
    torch.testing.assert_close(compiled(x, w), model(x, w))

torch.set_num_threads(1)
compiled = torch.compile(model, backend="sateen", dynamic=True)
compiled(torch.ones(2, 3), torch.ones(3, 4))
allow(200)
try:
    compiled(torch.ones(300, 200), torch.ones(200, 500))
    raise AssertionError("there is no room for the compiler's stack")
except sateen.Error as error:
    assert "out of memory" in str(error), error
allow(1 << 20)
start = threading.Barrier(24, lambda: allow(1500))
with concurrent.futures.ThreadPoolExecutor(24) as pool:
    list(pool.map(work, range(24)))
"""


def run(script: str, cache: Path) -> None:
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"SATEEN_CACHE_DIR": str(cache)}, check=True)


@pytest.mark.parametrize("raises", [True, False])
def test_ctrl_c_reaches_its_handler_within_a_few_kernels(tmp_path: Path, raises: bool) -> None:
    run(f"RAISES = {raises}{INTERRUPTED}", tmp_path)


def test_threads_take_turns_to_compile_when_memory_is_short(tmp_path: Path) -> None:
    run(CAPPED, tmp_path)
