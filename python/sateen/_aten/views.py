"""Views, their inverses, and other ops that only move elements by position."""

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known

from .._errors import Unsupported
from .._examples import dense_order, fills_storage, is_empty
from .._native import Combine, Tensor
from .._sizes import Size, larger, product
from .rules import Op, Value, rule, static, with_axis

ENDLESS = 2**63 - 1


@rule("alias detach lift_fresh expand prims::view_of")
def same(op: Op, x: Tensor, *_: object, **_implicit: object) -> Tensor:
    return x


@rule("view _unsafe_view prims::split_dim prims::collapse_view prims::collapse")
def reshape(op: Op, x: Tensor, *_: object) -> Tensor:
    return x.reshape(op.shape)


@rule("view.dtype")
def reinterpret(op: Op, x: Tensor, _dtype: torch.dtype) -> Tensor:
    return x.bitcast(op.dtype)


@rule("squeeze squeeze.dim squeeze.dims prims::squeeze")
def squeeze(op: Op, x: Tensor, _axes: object = None) -> Tensor:
    return x.reshape(op.shape)


@rule("unsqueeze")
def unsqueeze(op: Op, x: Tensor, axis: int) -> Tensor:
    return x.unsqueeze(axis)


@rule("prims::broadcast_in_dim")
def broadcast_in(op: Op, x: Tensor, _shape: object, axes: list[int]) -> Tensor:
    sizes = dict(zip(axes, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(op.shape))])


@rule("permute prims::transpose")
def permute(op: Op, x: Tensor, axes: list[int]) -> Tensor:
    return x.transpose(axes)


def _wrapped(position: int | torch.SymInt, size: int | torch.SymInt) -> int | torch.SymInt:
    """A position that counts from the end if it is negative."""
    if is_known(position >= 0):
        return position
    return position + size * (1 if is_known(position < 0) else torch.sym_min(torch.sym_max(-position, 0), 1))


def _slice_start(op: Op, axis: int, position: int) -> Size:
    """Where the slice starts whose bound is the argument at `position`."""
    size, bound = op.given(0).size(axis), op.given(position) if position < len(op.node.args) else None
    start = _wrapped(0 if bound is None else bound, size)
    start = start if is_known(start >= 0) else torch.sym_max(start, 0)
    return op.size(start if is_known(start <= size) else torch.sym_min(start, size))


@rule("slice.Tensor")
def sliced(op: Op, x: Tensor, axis: int = 0, _start: object = None, _end: object = None, step: Size = 1) -> Tensor:
    start, count = _slice_start(op, axis, 2), op.shape[axis]
    if not isinstance(step, int):
        return x.gather(axis, op.positions(count) * step + start)
    if step == 1:
        return x if count == op.shape_of(0)[axis] else x.narrow(axis, start, count)
    return x.narrow(axis, start, larger((count - 1) * step + 1, 0)).slice_by(axis, 0, ENDLESS, step)


@rule("slice_scatter")
def slice_scatter(
    op: Op, x: Tensor, new: Tensor, axis: int = 0, _start: object = None, _end: object = None, step: Size = 1
) -> Tensor:
    start, new = _slice_start(op, axis, 3), op.tensor(new, x.dtype)
    if step == 1:
        return new if op.shape_of(1)[axis] == op.shape[axis] else x.update(axis, start, new)
    return x.scatter(axis, op.positions(new.shape[axis], axis, len(x.shape)) * step + start, new, Combine.Set)


@rule("select.int")
def select(op: Op, x: Tensor, axis: int, _position: Size) -> Tensor:
    return x.narrow(axis, op.size(_wrapped(op.given(2), op.given(0).size(axis))), 1).reshape(op.shape)


@rule("select_scatter")
def select_scatter(op: Op, x: Tensor, new: Tensor, axis: int, _position: Size) -> Tensor:
    position = op.size(_wrapped(op.given(3), op.given(0).size(axis)))
    return x.update(axis, position, op.tensor(new, x.dtype).unsqueeze(axis))


@rule("split_with_sizes")
def split(op: Op, x: Tensor, sizes: list[Size], axis: int = 0) -> list[Tensor]:
    start: Size = 0
    pieces = []
    for size in sizes:
        pieces.append(x.narrow(axis, start, size))
        start += size
    return pieces


@rule("cat")
def concatenate(op: Op, pieces: list[Tensor], axis: int = 0) -> Tensor:
    # An empty piece may have another rank.
    kept = [piece.convert(op.dtype) for piece, fake in zip(pieces, op.given(0), strict=True) if not is_empty(fake)]
    return Tensor.concat(kept, axis) if len(kept) > 1 else kept[0]


@rule("repeat")
def repeat(op: Op, x: Tensor, counts: list[Size]) -> Tensor:
    sizes = [1] * (len(counts) - len(x.shape)) + x.shape
    spread = x.reshape([part for size in sizes for part in (1, size)])
    return spread.broadcast([part for pair in zip(counts, sizes, strict=True) for part in pair]).reshape(op.shape)


@rule("flip prims::rev")
def flip(op: Op, x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes if x.shape else []:
        x = x.flip(axis)
    return x


@rule("constant_pad_nd")
def pad(op: Op, x: Tensor, widths: list[Size], value: Value = 0) -> Tensor:
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        if (before, after) != (0, 0):
            x = x.pad(-1 - axis, before, after, op.tensor(value, x.dtype))
    return x


@rule("unfold")
def unfold(op: Op, x: Tensor, axis: int, size: Size, step: int) -> Tensor:
    static(step)
    return x.windows(axis, size, step, 1) if x.shape else with_axis(x)


def _diagonal(op: Op, x: Tensor, offset: int, axes: list[int], count: Size) -> tuple[list[int], Tensor, Tensor]:
    """An order that ends in `axes`, `x` in that order with those two joined, and the diagonal's positions there."""
    static(offset)
    axes = [axis % len(x.shape) for axis in axes]
    order = [axis for axis in range(len(x.shape)) if axis not in axes] + axes
    *others, rows, columns = (x.shape[axis] for axis in order)
    positions = op.positions(count) * (columns + 1) + (offset if offset >= 0 else columns * -offset)
    return order, x.transpose(order).reshape([*others, rows * columns]), positions


@rule("diagonal")
def diagonal(op: Op, x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    _, joined, positions = _diagonal(op, x, offset, [first, second], op.shape[-1])
    return joined.gather(-1, positions)


@rule("diagonal_scatter")
def diagonal_scatter(op: Op, x: Tensor, new: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    order, joined, positions = _diagonal(op, x, offset, [first, second], new.shape[-1])
    positions = positions.reshape([1] * (len(new.shape) - 1) + positions.shape)
    return restored(joined.scatter(-1, positions, op.tensor(new, x.dtype), Combine.Set), x, order)


def restored(changed: Tensor, like: Tensor, order: list[int]) -> Tensor:
    """Undoes `like.transpose(order).reshape(...)`."""
    back = [order.index(axis) for axis in range(len(order))]
    return changed.reshape([like.shape[axis] for axis in order]).transpose(back)


def _storage(
    op: Op, x: Tensor, sizes: list[Size], strides: list[Size], offset: Size | None
) -> tuple[list[int], Tensor, Tensor]:
    """The order of `x` in memory, its storage as a vector, and where a strided view's elements are in that."""
    order = dense_order(op.given(0))
    if order is None or not fills_storage(op.given(0)):
        raise Unsupported("a tensor that is not all of its storage")
    positions = op.tensor(0 if offset is None else offset, "i64")
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        positions = positions + op.positions(size, axis, len(sizes)) * stride
    return order, x.transpose(order).reshape([product(x.shape)]), positions


@rule("as_strided prims::as_strided")
def as_strided(op: Op, x: Tensor, sizes: list[Size], strides: list[Size], offset: Size | None = None) -> Tensor:
    _, storage, positions = _storage(op, x, sizes, strides, offset)
    return storage.gather(0, positions)


@rule("as_strided_scatter prims::as_strided_scatter")
def as_strided_scatter(
    op: Op, x: Tensor, new: Tensor, sizes: list[Size], strides: list[Size], offset: Size | None = None
) -> Tensor:
    order, storage, positions = _storage(op, x, sizes, strides, offset)
    flat = [product(sizes)]
    changed = storage.scatter(0, positions.reshape(flat), op.tensor(new, x.dtype).reshape(flat), Combine.Set)
    return restored(changed, x, order)
