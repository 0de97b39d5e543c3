"""Sends binaries and launches to the Rust test that started this script, over stdin and stdout."""

import sys
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

TARGET = sys.argv[1]
LLVM_TOOLS = Path(sys.argv[2])
AMD = TARGET.startswith("gfx")


class SimulatorError(Exception):
    """A refused binary or a fault."""


def _request(line: str, blobs: list[bytes]) -> None:
    sized = (len(blob).to_bytes(4, "little") + blob for blob in blobs)
    sys.stdout.buffer.write(line.encode() + b"\n" + b"".join(sized))
    sys.stdout.buffer.flush()
    reply = sys.stdin.buffer.readline().decode().strip()
    if reply != "ok":
        raise SimulatorError(reply)


def load(binary: bytes) -> None:
    """Makes `binary` the module whose kernels `launch` runs."""
    _request("load", [binary])


def launch(kernel: str, blocks: int, threads: int, shared: int, *arguments: Array | np.generic) -> None:
    """Passes scalars by value. Arrays are copied to the device, and back afterwards."""
    kinds = "".join("b" if isinstance(argument, np.ndarray) else "v" for argument in arguments)
    _request(f"{kernel} {blocks} {threads} {shared} {kinds}", [argument.tobytes() for argument in arguments])
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            data = sys.stdin.buffer.read(argument.nbytes)
            argument[...] = np.frombuffer(data, argument.dtype).reshape(argument.shape)
