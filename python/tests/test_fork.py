"""A forked child, such as a data loader's worker, calls and compiles."""

import multiprocessing
import threading

import numpy as np
import pytest
import torch
from checks import native
from sateen._backend import backend


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_child_works_while_a_thread_of_its_parent_is_calling() -> None:
    # Large enough for Sateen's thread pool. NumPy does the checking, since PyTorch's own pool does not survive a fork.
    x = torch.arange(1 << 20, dtype=torch.float32)
    is_over = threading.Event()
    compiled = []

    def keeping_backend(*traced):
        compiled.append(backend(*traced))
        return compiled[0]

    # Dynamo's guards take a lock that a child may inherit, with any backend, so the calls go around them.
    torch.compile(lambda x: x * 2, backend=keeping_backend)(x)

    def doubled(x):
        return compiled[0](x)[0]

    def keep_calling() -> None:
        while not is_over.is_set():
            doubled(x)

    def work() -> None:
        np.testing.assert_array_equal(doubled(x).numpy(), x.numpy() * 2)
        np.testing.assert_array_equal(native(lambda x: x - 3)(x).numpy(), x.numpy() - 3)

    caller = threading.Thread(target=keep_calling)
    children = [multiprocessing.get_context("fork").Process(target=work) for _ in range(3)]
    caller.start()
    try:
        for child in children:
            child.start()
    finally:
        is_over.set()
        caller.join()
    for child in children:
        child.join(120)
        child.kill()
    assert [child.exitcode for child in children] == [0, 0, 0]
