"""`SATEEN_DUMP`: each of Sateen's functions as graph text, in a folder that may hold other files.

A file is named by a hash of its graph, appears whole, and is never replaced. So processes may share the folder.
"""

import hashlib
import os
import re
import shlex
import uuid
import warnings
from collections.abc import Sequence
from pathlib import Path

import sympy
import torch

from ._examples import example, expression
from ._native import Program
from ._translator import Input, Length, Seed

# What stands for a size that depends on data, and so has no example.
UNKNOWN_SIZE = 2


def is_dumping() -> bool:
    return bool(os.environ.get("SATEEN_DUMP"))


def dump(program: Program, name: str, arguments: Sequence[Input], device: str, tf32: bool) -> None:
    """Writes the program, if the environment asks, below a command that runs it at the sizes that it was traced for."""
    if not (folder := os.environ.get("SATEEN_DUMP")):
        return
    text = program.text()
    stem = re.sub(r"\W", "_", name, flags=re.ASCII)[:64]
    path = Path(folder, f"{stem}-{hashlib.sha256(text.encode()).hexdigest()[:12]}.mlir")
    command = ["sateen", "run", path.name, "--device", device, *(["--tf32"] if tf32 else [])]
    for argument in arguments:
        sizes = "x".join(str(_traced(size)) for size in _shape(argument))
        command += ["--input", f"random:{sizes}" if sizes else "random"]
    try:
        _write_new(path, f"// {' '.join(shlex.join(command).splitlines())}\n{text}".encode())
    except OSError as error:
        warnings.warn(f"SATEEN_DUMP: cannot write {path}: {error.strerror}", stacklevel=1)


def _shape(argument: Input) -> list[sympy.Expr]:
    if isinstance(argument, Length):
        return [sympy.Integer(0), argument.size]
    fake = None if isinstance(argument, Seed) else example(argument)
    return [expression(size) for size in fake.shape] if isinstance(fake, torch.Tensor) else []


def _traced(size: sympy.Expr) -> int:
    if size.is_Integer:
        return int(size)
    known = torch._guards.TracingContext.get().fake_mode.shape_env.backed_var_to_val
    return int(size.xreplace({symbol: sympy.sympify(known.get(symbol, UNKNOWN_SIZE)) for symbol in size.free_symbols}))


def _write_new(path: Path, contents: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        draft.write_bytes(contents)
        # Unlike a rename, a link replaces nothing.
        os.link(draft, path)
    except FileExistsError:
        pass
    finally:
        draft.unlink(missing_ok=True)
