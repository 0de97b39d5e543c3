"""The benchmark programs in `bf16` and `f32`, beside eager (cuBLAS and PyTorch's attention), Inductor and a copy."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from contest import Contest, checked_error, heading
from torch import Tensor

Shapes = list[tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Program:
    function: Callable[..., Tensor]
    shapes: Shapes
    rehearsal_shapes: Shapes
    # Its floating-point operations, if they and not memory bound it.
    operations: int = 0


def polyfit(x: Tensor, y: Tensor) -> Tensor:
    x, y = x.to(torch.promote_types(x.dtype, torch.float32)), y.to(torch.promote_types(x.dtype, torch.float32))
    error = (0.5 + 0.3 * x * x) + x * (0.2 + 0.1 * x * x) - y
    return torch.stack([term.sum() for term in (error * error, error, error * x, error * x * x, error * x * x * x)])


PROGRAMS = {
    "relu": Program(lambda x: (x * 2 + 1).relu(), [(1 << 27,)], [(4096,)]),
    "polyfit": Program(polyfit, [(1 << 26,)] * 2, [(4096,)] * 2),
    "softmax": Program(lambda x: x.softmax(1), [(32768, 4096)], [(4, 512)]),
    "add_norm": Program(
        lambda x, y, gain, bias: F.layer_norm(x + y, gain.shape, gain, bias),
        [(131072, 768), (131072, 768), (768,), (768,)],
        [(4, 768), (4, 768), (768,), (768,)],
    ),
    "matmul": Program(lambda x, y: x @ y, [(4096, 4096)] * 2, [(128, 128)] * 2, 2 * 4096**3),
    "linear_gelu": Program(
        lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)),
        [(16384, 768), (3072, 768), (3072,)],
        [(64, 64), (128, 64), (128,)],
        2 * 16384 * 768 * 3072,
    ),
    "attention": Program(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        [(4, 12, 2048, 64)] * 3,
        [(1, 2, 128, 64)] * 3,
        2 * 4 * 12 * 2048**2 * 64,
    ),
}


def measure(contest: Contest, program: Program, dtype: torch.dtype) -> list[str]:
    shapes = program.rehearsal_shapes if contest.is_simulated else program.shapes
    inputs = [torch.randn(shape, dtype=dtype, device=contest.device) for shape in shapes]
    own = functools.partial(contest.sateen(program.function), *inputs)
    eager = functools.partial(program.function, *inputs)
    result = own()
    exact = program.function(*(x.double() for x in inputs))
    error = checked_error(result, eager(), exact)
    if contest.is_simulated:
        return [error]
    inductor = functools.partial(torch.compile(program.function, dynamic=False), *inputs)
    inductor()
    spare = torch.empty_like(inputs[0])
    *times, copy = contest.seconds([own, eager, inductor, lambda: spare.copy_(inputs[0])], is_cold=True)
    if program.operations:
        rate = f"{program.operations / times[0] / 1e12:.1f} TFLOP/s"
    else:
        moved = math.fsum(x.nbytes for x in [*inputs, result]) / times[0]
        rate = f"{moved / 1e9:.0f} GB/s, {moved / (2 * spare.nbytes / copy):.0%} of a copy's"
    return [error, *(f"{time * 1e6:.1f} µs" for time in times), f"{min(times[1:]) / times[0]:.2f}x", rate]


def main() -> int:
    contest = Contest()
    timed = [] if contest.is_simulated else ["Sateen", "Eager", "Inductor", "Against the faster", "Sateen's rate"]
    heading("Program", "Error against `f64`", *timed)
    for dtype in (torch.bfloat16, torch.float32):
        for name, program in PROGRAMS.items():
            contest.row(
                f"{name}, {str(dtype).removeprefix('torch.')}", functools.partial(measure, contest, program, dtype)
            )
    return int(contest.has_failed)


if __name__ == "__main__":
    sys.exit(main())
