"""Sends binaries and launches to the Rust test that started this script, over stdin and stdout."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

TARGET = sys.argv[1]
LLVM_TOOLS = Path(sys.argv[2])
AMD = TARGET.startswith("gfx")


@dataclass
class TensorMap:
    """A contiguous array as bulk copies see it: in boxes, whose rows are swizzled over this many bytes."""

    array: Array
    box: list[int]
    swizzle: int


Argument: TypeAlias = Array | np.generic | TensorMap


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


def launch(kernel: str, blocks: int, threads: int, shared: int, *arguments: Argument) -> None:
    """Passes scalars by value. Arrays are copied to the device, and back afterwards."""
    kinds, blobs, arrays = "", [], []
    for argument in arguments:
        if isinstance(argument, np.generic):
            kinds += "v"
            blobs.append(argument.tobytes())
            continue
        array = argument.array if isinstance(argument, TensorMap) else argument
        arrays.append(array)
        blobs.append(array.tobytes())
        kinds += "m" if isinstance(argument, TensorMap) else "b"
        if isinstance(argument, TensorMap):
            axes = np.array([array.shape, array.strides, argument.box]).T[::-1]
            blobs.append(np.array([argument.swizzle, *axes.flat], np.uint64).tobytes())
    _request(f"{kernel} {blocks} {threads} {shared} {kinds}", blobs)
    for array in arrays:
        array[...] = np.frombuffer(sys.stdin.buffer.read(array.nbytes), array.dtype).reshape(array.shape)
