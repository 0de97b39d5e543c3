"""Writes a part of an argument where it is, so that the cost is that of the part.

AOTAutograd turns `x[a, b] = y` into a new `x`, with a scatter for each view, and copies that over the old one. The
compiler does one such scatter in place, if `x` is contiguous. Any other write becomes a copy into the view again, which
the host makes between two of Sateen's functions.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from ._examples import example, expression, is_contiguous
from ._support import MEASURES, ON_HOST, is_view, packet, viewed

aten = torch.ops.aten

# The view that each scatter writes, and the defaults of the arguments that the two share.
SCATTERS: dict[object, tuple[Any, tuple[object, ...]]] = {
    aten.slice_scatter.default: (aten.slice.Tensor, (0, None, None, 1)),
    aten.select_scatter.default: (aten.select.int, ()),
    aten.diagonal_scatter.default: (aten.diagonal.default, (0, 0, 1)),
}
# The form in place of each op that writes at indices.
INDEXED = {aten.index_put.default: aten.index_put_.default, aten.index_copy.default: aten.index_copy_.default}
RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default}


@dataclasses.dataclass(frozen=True)
class _Write:
    """The nodes that give a tensor with a part changed. The first changes a view, and the others put that back."""

    nodes: list[Node]
    # The tensor before the change.
    old: Node

    @property
    def is_direct(self) -> bool:
        """Whether the compiler sees one update of the whole tensor's memory."""
        return sum(node.target not in RESHAPES for node in self.nodes) == 1


def _layout(node: Node) -> list[object]:
    return [expression(size) for size in (*example(node).shape, *example(node).stride())]


def _shape(node: Node) -> list[object]:
    return _layout(node)[: example(node).dim()]


def _is_same(x: Node, y: Node) -> bool:
    """Whether they are one tensor, or the same views of one."""
    return x is y or (
        is_view(x) and (x.target, x.args[1:]) == (y.target, y.args[1:]) and _is_same(x.args[0], y.args[0])
    )


def _is_written_by(view: Node, scatter: Node) -> bool:
    op, defaults = SCATTERS[scatter.target]
    own, wanted = ((*given, *defaults[len(given) :]) for given in (view.args[1:], scatter.args[2:]))
    return view.target is op and not view.kwargs and own == wanted and _is_same(view.args[0], scatter.args[0])


def _undoes(node: Node, view: Node) -> bool:
    if node.target is aten.permute.default and view.target is aten.permute.default:
        rank = len(node.args[1])
        return [view.args[1][axis] % rank for axis in node.args[1]] == list(range(rank))
    return node.target in RESHAPES and view.target in RESHAPES and _shape(node) == _shape(view.args[0])


def _write_of(node: Node) -> _Write | None:
    if node.kwargs or node.op != "call_function":
        return None
    if node.target in INDEXED:
        return _Write([node], node.args[0])
    if node.target not in SCATTERS and not is_view(node):
        return None
    changed = node.args[1 if node.target in SCATTERS else 0]
    inner = _write_of(changed) if len(changed.users) == 1 else None
    if node.target in SCATTERS:
        is_nested = inner is not None and _is_written_by(inner.old, node)
        return _Write([*inner.nodes, node] if inner and is_nested else [node], node.args[0])
    return _Write([*inner.nodes, node], inner.old.args[0]) if inner and _undoes(node, inner.old) else None


def _writes(update: Node) -> list[_Write]:
    """Those that lead from an argument to what `update` copies into it, in order, if nothing else does."""
    argument, value = update.args[:2]
    writes = []
    while value is not argument:
        if not isinstance(value, Node) or not (write := _write_of(value)):
            return []
        writes.append(write)
        value = write.old
    return writes[::-1]


def _readers(tensor: Node) -> Iterator[Node]:
    for user in tensor.users:
        if is_view(user):
            yield from _readers(user)
        elif packet(user) not in MEASURES:
            yield user


def _may_overwrite(writes: list[_Write], update: Node, times: dict[Node, int]) -> bool:
    """Whether each write comes after all that reads the old elements, and nothing could tell that memory is shared."""
    for write in writes:
        first, new = write.nodes[0], write.nodes[-1]
        readers = (it for it in _readers(write.old) if it not in write.nodes and it is not update)
        if any(times[reader] > times[first] for reader in readers):
            return False
        if any(isinstance(given, Node) and viewed(given) is write.old for given in tree_leaves(first.args[1:])):
            return False
        if list(new.users) != [update] and _layout(new) != _layout(update.args[0]):
            return False
    return True


def _is_returned(tensor: Node) -> bool:
    return any(reader.op == "output" for reader in _readers(tensor))


def _copy_into(tensor: torch.Tensor, view: str, arguments: Sequence[Any], source: torch.Tensor) -> None:
    getattr(aten, view)(tensor, *arguments).copy_(source)


def _write_on_host(write: _Write, argument: Node) -> Node:
    first = write.nodes[0]
    graph = first.graph
    with graph.inserting_before(first):
        if first.target in INDEXED:
            own = graph.call_function(INDEXED[first.target], first.args)
        else:
            tensor, source, *arguments = first.args
            if source.target is aten.copy.default and isinstance(given := source.args[1], Node):
                is_apart = isinstance(example(given), torch.Tensor) and viewed(given) is not argument
                source = given if is_apart and example(given).dim() <= example(source).dim() else source
            view = SCATTERS[first.target][0].overloadpacket.__name__
            own = graph.call_function(_copy_into, (tensor, view, arguments, source))
    own.meta[ON_HOST] = True
    write.nodes[-1].replace_all_uses_with(argument)
    for node in reversed(write.nodes):
        graph.erase_node(node)
    return own


def write_slices_in_place(graph: Graph, *, saves: bool) -> None:
    """Each argument's final copy stays, to show that it is written, and does nothing.

    A graph that `saves` tensors for a backward pass must not return the argument's memory, which may change again.
    """
    times = {node: time for time, node in enumerate(graph.nodes)}
    for update in graph.find_nodes(op="call_function", target=aten.copy_.default):
        argument = update.args[0]
        writes = _writes(update) if argument.op == "placeholder" else []
        if not writes or (is_contiguous(example(argument)) and all(write.is_direct for write in writes)):
            continue
        if _may_overwrite(writes, update, times) and not (saves and _is_returned(update.args[1])):
            for write in writes:
                times[_write_on_host(write, argument)] = times[write.nodes[0]]
