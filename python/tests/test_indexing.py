"""Indices out of range, integer division by zero, and scatters in half precision."""

from collections.abc import Callable
from typing import Any

import pytest
import sateen
import torch
from checks import assert_same, check, native
from torch import Tensor
from torch.nn import functional as F

# Each takes a 3 x 2 tensor and one index into an axis of 3.
Indexing = Callable[[Tensor, Tensor], Tensor]


def _pair(index: Tensor) -> Tensor:
    return index[:, None].expand(1, 2)


WRAPPING: dict[str, Indexing] = {
    "index": lambda x, i: x[i],
    "two indices": lambda x, i: x.T[i * 0, i],
    "take": lambda x, i: x[:, 0].take(i),
    "index_put": lambda x, i: x.index_put((i,), x[:1] + 9),
    "index_fill": lambda x, i: x.index_fill(0, i, 5.0),
}
STRICT: dict[str, Indexing] = {
    "index_select": lambda x, i: x.index_select(0, i),
    "embedding": lambda x, i: F.embedding(i, x),
    "gather": lambda x, i: x.gather(0, _pair(i)),
    "scatter": lambda x, i: x.scatter(0, _pair(i), 7.0),
    "scatter_add": lambda x, i: x.scatter_add(0, _pair(i), x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, _pair(i), x, "mean"),
    "index_add": lambda x, i: x.index_add(0, i, x[:1], alpha=2),
    "index_add_": lambda x, i: (x + 1).index_add_(0, i, x[:1]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:1] + 9),
    "index_copy_": lambda x, i: (x + 1).index_copy_(0, i, x[:1]),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x[:1], "prod"),
    "nll_loss": lambda x, i: F.nll_loss(x.T[:1], i),
    "cross_entropy": lambda x, i: F.cross_entropy(x.T[:1], i),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x.T[:1], i),
    "one_hot": lambda x, i: F.one_hot(i, 3),
    "max_unpool": lambda x, i: F.max_unpool2d(x[0].view(2, 1, 1), torch.cat([i, i * 0]).view(2, 1, 1), (1, 3)),
}


def _table() -> Tensor:
    return torch.arange(1.0, 7.0).view(3, 2)


def _finish(function: Callable[..., Any], *arguments: Tensor) -> None:
    """On a GPU a fault is raised by the next wait."""
    function(*arguments)
    sateen.synchronize()


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", [*WRAPPING, *STRICT])
def test_an_index_is_refused_where_eager_refuses_it(name: str) -> None:
    function = {**WRAPPING, **STRICT}[name]
    compiled = native(function)
    for index in (3, -4) if name in WRAPPING else (3, -1):
        with pytest.raises((IndexError, RuntimeError)) as eager:
            function(_table().cpu(), torch.tensor([index]).cpu())
        with pytest.raises(eager.type, match=f"index {index}, size 3$"):
            _finish(compiled, _table(), torch.tensor([index]))
    for index in (0, 2, -3) if name in WRAPPING else (0, 2):
        assert_same(compiled(_table(), torch.tensor([index])), function(_table(), torch.tensor([index])))


def test_a_dynamic_bound_is_shown() -> None:
    compiled = native(lambda x, i: x.index_select(1, i), dynamic=True)
    for size in (5, 9):
        with pytest.raises(
            IndexError, match=f"index_select has an index out of range for axis 1: index 12, size {size}"
        ):
            _finish(compiled, torch.ones(2, size), torch.tensor([0, 12, 1]))


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", ["index_select", "embedding", "index_reduce"])
def test_an_index_is_checked_for_an_empty_result(name: str) -> None:
    compiled = native(STRICT[name])
    assert_same(compiled(torch.ones(3, 0), torch.tensor([2])), STRICT[name](torch.ones(3, 0), torch.tensor([2])))
    for index in (3, -1):
        with pytest.raises(RuntimeError, match="out of range"):
            compiled(torch.ones(3, 0), torch.tensor([index]))


@pytest.mark.cpu
def test_no_index_fits_an_empty_axis() -> None:
    row = torch.ones(1, 2)
    writes: list[Indexing] = [
        lambda x, i: x.index_put((i,), row),
        lambda x, i: x.index_copy(0, i, row),
        lambda x, i: x.index_fill(0, i, 1.0),
        lambda x, i: x.scatter(0, _pair(i), row),
    ]
    for write in writes:
        with pytest.raises(RuntimeError, match="out of range"):
            native(write)(torch.ones(0, 2), torch.tensor([0]))
    check(writes[2], (torch.ones(0, 2), torch.ones(0, dtype=torch.int64)))


def _put(x: Tensor, i: Tensor, table: Tensor) -> None:
    x[i] = table[:2]


def _put_gathered(x: Tensor, i: Tensor, table: Tensor) -> None:
    x[i * 0] = table[i]


def _add_gathered(x: Tensor, i: Tensor, table: Tensor) -> None:
    x += table[i[[0, 1, 0]]]


CHANGES: dict[str, Callable[[Tensor, Tensor, Tensor], object]] = {
    "index_put_": _put,
    "gathered values": _put_gathered,
    "gathered sum": _add_gathered,
    "index_add_": lambda x, i, table: x.index_add_(0, i, table[:2]),
    "index_copy_": lambda x, i, table: x.index_copy_(0, i[1:], table[:1]),
    "scatter_": lambda x, i, table: x.scatter_(0, i[:, None], table),
    "copy of a scatter": lambda x, i, table: x.copy_((x * 2).index_add(0, i, table[:2])),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CHANGES)
def test_a_bad_index_leaves_the_callers_tensor_as_it_was(name: str, dtype: torch.dtype) -> None:
    if name == "copy of a scatter" and _table().is_cuda:
        # PyTorch copies the result before the fault is known, and that result is the scatter's input.
        expected = _table() * 2
    else:
        expected = _table()
    x, table = _table().to(dtype), _table().to(dtype) + 10
    compiled = native(CHANGES[name])
    with pytest.raises(IndexError, match="index 3, size 3"):
        _finish(compiled, x, torch.tensor([1, 3]), table)
    assert_same(x, expected.to(dtype))
    by_eager = x.clone()
    CHANGES[name](by_eager, torch.tensor([1, 2]), table)
    compiled(x, torch.tensor([1, 2]), table)
    assert_same(x, by_eager)


DIVISIONS: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "floor_divide": lambda x, y: x // y,
    "remainder": lambda x, y: x % y,
    "fmod": torch.fmod,
    "trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "floor": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "of a number": lambda x, y: 7 % (x * 0 + y),
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", DIVISIONS)
def test_an_integer_is_not_divided_by_zero_on_the_cpu(name: str) -> None:
    x = torch.tensor([7, -7, 5], dtype=torch.int32)
    compiled = native(DIVISIONS[name])
    for divisor in (torch.tensor([2, 0, 1]), 0):
        with pytest.raises(RuntimeError, match="ZeroDivisionError") as caught:
            compiled(x, divisor)
        assert not isinstance(caught.value, IndexError)
    check(DIVISIONS[name], (x, torch.tensor([2, 2, -3])), (x.float(), torch.zeros(3)))


@pytest.mark.cpu
def test_a_division_in_place_by_zero_changes_nothing() -> None:
    x = torch.tensor([7, 8])
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        native(lambda x, y: x.floor_divide_(y))(x, torch.tensor([2, 0]))
    assert x.tolist() == [7, 8]


def _gradient(function: Indexing) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    return lambda x, i, values: torch.func.vjp(lambda x: function(x, i), x)[1](values)[0]


ACCUMULATIONS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "index_add": lambda x, i, values: x.index_add(0, i, values),
    "index_put": lambda x, i, values: x.index_put((i,), values, accumulate=True),
    "scatter_add": lambda x, i, values: x.scatter_add(0, i[:, None].expand(-1, 2), values),
    "mean": lambda x, i, values: x.scatter_reduce(0, i[:, None].expand(-1, 2), values * 64, "mean"),
    "gradient of index": _gradient(lambda x, i: x[i]),
    "gradient of gather": _gradient(lambda x, i: x.gather(0, i[:, None].expand(-1, 2))),
    "gradient of embedding": _gradient(lambda x, i: F.embedding(i, x)),
}


@pytest.mark.parametrize(("dtype", "rows"), [(torch.bfloat16, 3), (torch.float16, 20_000)])
@pytest.mark.parametrize("name", ACCUMULATIONS)
def test_half_precision_accumulates_in_float32(name: str, dtype: torch.dtype, rows: int) -> None:
    x, values = torch.ones(rows, 2), torch.ones(5000, 2)
    indices = (torch.arange(5000) % 9 > 0).long()
    expected = ACCUMULATIONS[name](x, indices, values).to(dtype)
    assert_same(native(ACCUMULATIONS[name])(x.to(dtype), indices, values.to(dtype)), expected, 0)
