"""How Python's numbers meet tensors: where they are rounded, where they are refused, and ranges made of them."""

import itertools
from collections.abc import Callable

import pytest
import sateen
import torch
import torch.nn.functional as F
from checks import check, native
from torch import Tensor

aten = torch.ops.aten


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("number", [2.7, 7.83])
def test_a_number_is_rounded_where_eager_rounds_it(dtype: torch.dtype, number: float) -> None:
    def function(x: Tensor, wide: Tensor) -> dict[str, Tensor]:
        names = "add sub rsub mul fmod remainder eq ge lt clamp_min".split()
        results = {
            f"{name} {at}": getattr(torch, name)(x, other) for name in names for at, other in enumerate((number, wide))
        }
        results |= {f"{name} first": getattr(torch, name)(wide, x) for name in "add sub mul ge maximum".split()}
        return results | {
            "alpha": x.add(torch.ones_like(x), alpha=number),
            "softshrink": F.softshrink(x, number),
            "hardshrink": F.hardshrink(x, number),
            "threshold": F.threshold(x, number, 9.0),
            "its gradient": aten.threshold_backward(x, x, number),
            "filled": torch.full_like(x, number) - x,
        }

    # The values on each side of the number, where rounding it matters most.
    bits = torch.tensor(number, dtype=dtype).view(torch.int16)
    near = (bits + torch.arange(-16, 16, dtype=torch.int16)).view(dtype)
    arguments = torch.cat([near, -near]), torch.tensor(number, dtype=torch.float64)
    expected = function(*arguments)
    # PyTorch 2.11 decomposes this before any backend sees it, with the rounding that later releases have in eager.
    expected["softshrink"] = F.softshrink(arguments[0], torch.tensor(number, dtype=dtype).item())
    torch.testing.assert_close(native(function)(*arguments), expected, rtol=0, atol=0)


USES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "masked_fill": lambda x, number: x.masked_fill(x > 0, number),
    "full_like": lambda x, number: torch.full_like(x, number) + x,
    "fill": lambda x, number: x.clone().fill_(number),
    "pad": lambda x, number: F.pad(x, (1, 1), value=number),
    "index_fill": lambda x, number: x.index_fill(0, torch.tensor([1]), number),
    "scatter": lambda x, number: x.scatter(0, torch.tensor([1]), number),
}


@pytest.mark.filterwarnings("ignore::sateen.FallbackWarning")
@pytest.mark.parametrize(("dtype", "number"), [(torch.float16, -1e9), (torch.int8, 300)])
@pytest.mark.parametrize("name", USES)
def test_a_number_beyond_the_type_is_refused_as_in_eager(name: str, dtype: torch.dtype, number: float) -> None:
    x = torch.ones(3, dtype=dtype)
    for run in (USES[name], native(USES[name], fallback=True)):
        with pytest.raises(RuntimeError, match="without overflow"):
            run(x, number)


@pytest.mark.cpu
@pytest.mark.parametrize(("dtype", "number"), [(torch.float16, -1e9), (torch.int8, 300)])
def test_a_value_in_a_tensor_is_checked_in_each_call(dtype: torch.dtype, number: float) -> None:
    compiled, x = native(USES["masked_fill"]), torch.tensor([1, 0], dtype=dtype)
    fitting = torch.tensor(number * 0 - 7)
    assert compiled(x, fitting).tolist() == [-7, 0]
    for run in (USES["masked_fill"], compiled):
        with pytest.raises(RuntimeError, match="without overflow"):
            run(x, torch.tensor(number))


def test_without_fallback_the_refusal_names_the_number() -> None:
    with pytest.raises(sateen.Unsupported, match="the number -1000000000.0, which float16 cannot hold"):
        native(USES["masked_fill"])(torch.ones(3).half(), -1e9)


@pytest.mark.filterwarnings("ignore::sateen.FallbackWarning")
@pytest.mark.parametrize("name", ["masked_fill", "full_like"])
def test_a_number_that_changes_is_checked_in_each_call(name: str) -> None:
    compiled, x = native(USES[name], dynamic=True, fallback=True), torch.ones(3, dtype=torch.int8)
    assert torch.equal(compiled(x, 100), USES[name](x, 100))
    with pytest.raises(RuntimeError, match="without overflow"):
        compiled(x, 300)


@pytest.mark.cpu
def test_numbers_that_eager_accepts_stay_native() -> None:
    def function(x: Tensor, small: Tensor) -> tuple[Tensor, ...]:
        halves = torch.where(x > 0, -1e9, x), x.masked_fill(x > 0, -torch.inf), x.addcmul(x, x / 1e4, value=1e5)
        single = x.clone()
        single[0] = -1e9
        halves += single, torch.full((), -1e9, dtype=x.dtype) + x, F.threshold(x, -1e9, 0.0)
        return *halves, x.clamp(-65504, 65504), torch.full_like(small, -1), small + 1000, small.clamp(0.5, 1e9)

    check(function, (torch.tensor([1.0, -2]).half(), torch.tensor([3, 4], dtype=torch.uint8)))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.float32, torch.float64])
def test_linspace(dtype: torch.dtype) -> None:
    def function(zero: Tensor) -> list[Tensor]:
        cases = itertools.product([(6.8, 2), (-3.7, 9.2), (0, 100), (-128, 127)], [1, 2, 7, 50])
        return [zero + torch.linspace(start, end, count, dtype=dtype) for (start, end), count in cases]

    check(function, (torch.zeros((), dtype=dtype),))


def test_arange_from_floats() -> None:
    def function(zero: Tensor) -> list[Tensor]:
        bounds = [(8, -8, -2.0), (1.0, 9.0, 3.0), (-4.0, 4, 1)]
        types = [None, torch.int64, torch.int32, torch.float16]
        return [zero + torch.arange(*bound, dtype=dtype) for bound in bounds for dtype in types]

    check(function, (torch.zeros((), dtype=torch.int8),))
