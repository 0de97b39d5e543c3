"""Hands images from one function to the next with their channels last, as from a forward graph to its backward one.

The compiler keeps what follows a convolution in that order. With eager's strides, each such tensor would be
transposed on its way out of one function, and again on its way into the other.
"""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from ._examples import example, is_contiguous
from ._support import STRIDED, Role, Support, packet

aten = torch.ops.aten
CONVOLUTIONS = {aten.convolution.default, aten.convolution_backward.default}
# The ops whose result has other axes than their operand, though perhaps as many.
REORDERING = {aten.permute.default, aten.bmm.default}


def _first_tensor(node: Node) -> torch.Tensor | None:
    value = node.meta.get("val")
    value = value[0] if isinstance(value, tuple | list) and value else value
    return value if isinstance(value, torch.Tensor) and value.dim() > 2 else None


def _images(graph: Graph) -> set[Node]:
    """The convolutions, and what follows from one and keeps its channels in axis 1."""
    images: set[Node] = set()
    for node in graph.nodes:
        if (value := _first_tensor(node)) is None or node.target in REORDERING:
            continue
        operands = (operand for operand in node.all_input_nodes if operand in images)
        if node.target in CONVOLUTIONS or any(_follows(node, value, operand) for operand in operands):
            images.add(node)
    return images


def _follows(node: Node, value: torch.Tensor, operand: Node) -> bool:
    source = _first_tensor(operand)
    assert source is not None
    keeps_channels = all(statically_known_true(value.size(axis) == source.size(axis)) for axis in (0, 1))
    return keeps_channels or (value.dim() == source.dim() and not getattr(node.target, "is_view", False))


def _has_channels_first(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or not is_contiguous(value):
        return False
    return not statically_known_true(value.size(0) * value.size(1) == value.numel())


def _following(node: Node) -> Iterator[Node]:
    while True:
        node = node.next
        yield node


def _call(graph: Graph, target: Any, *arguments: Any, **options: Any) -> Node:
    node = graph.call_function(target, arguments, options)
    with torch._guards.detect_fake_mode(example(arguments[0])):
        node.meta["val"] = target(*map_arg(arguments, example), **options)
    return node


def _permuted(graph: Graph, node: Node, axes: list[int]) -> Node:
    view = _call(graph, aten.permute.default, node, axes)
    return _call(graph, aten.clone.default, view, memory_format=torch.contiguous_format)


def pass_channels_last(graph: Graph, support: Support, cuts: set[Node]) -> None:
    """Changes the traced strides of the images that cross one of `cuts`, if only Sateen's functions see them."""
    asks = (*STRIDED, aten.sym_stride, aten.sym_storage_offset)
    if not cuts or any(packet(node) in asks for node in graph.nodes):
        return
    parts = dict(zip(graph.nodes, itertools.accumulate(int(node in cuts) for node in graph.nodes), strict=True))
    for node in _images(graph):
        readers = list(support.readers(node))
        is_private = all(support.roles[it] is Role.NATIVE for it in (node, *readers))
        if is_private and any(parts[it] != parts[node] for it in readers) and _has_channels_first(example(node)):
            with torch._guards.detect_fake_mode(example(node)):
                node.meta["val"] = example(node).movedim(1, -1).contiguous().movedim(-1, 1)


def save_channels_last(forward: Graph, backward: Graph, first_saved: int) -> None:
    """Changes the saved images, which follow the first `first_saved` results of `forward`."""
    images = _images(forward)
    outputs = list(forward.output_node().args[0])
    arguments = {node.name: node for node in backward.find_nodes(op="placeholder")}
    for position, saved in enumerate(outputs[first_saved:], first_saved):
        if saved not in images or saved in outputs[:first_saved] or saved.name not in arguments:
            continue
        value = example(saved)
        if not _has_channels_first(value):
            continue
        rank, argument = value.dim(), arguments[saved.name]
        # Further on, it might fall into another function than the op that computes it.
        with forward.inserting_before(next(it for it in _following(saved) if it.target is not operator.getitem)):
            outputs[position] = _permuted(forward, saved, [0, *range(2, rank), 1])
        argument.meta["val"] = example(outputs[position])
        argument.meta.pop("tensor_meta", None)
        for user in list(argument.users):
            with backward.inserting_before(user):
                user.replace_input_with(argument, _permuted(backward, argument, [0, rank - 1, *range(1, rank - 1)]))
    forward.output_node().args = (tuple(outputs),)
