"""Hands images from a forward graph to its backward one with their channels last.

The compiler keeps what follows a convolution in that order. Saved with eager's strides, each such tensor would be
transposed on its way out of one graph, and again on its way into the other.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from ._examples import example, is_contiguous

aten = torch.ops.aten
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
        if node.target is aten.convolution.default or any(_follows(node, value, operand) for operand in operands):
            images.add(node)
    return images


def _follows(node: Node, value: torch.Tensor, operand: Node) -> bool:
    source = _first_tensor(operand)
    assert source is not None
    keeps_channels = all(statically_known_true(value.size(axis) == source.size(axis)) for axis in (0, 1))
    return keeps_channels or (value.dim() == source.dim() and not getattr(node.target, "is_view", False))


def _call(graph: Graph, target: Any, *arguments: Any, **options: Any) -> Node:
    node = graph.call_function(target, arguments, options)
    with torch._guards.detect_fake_mode(example(arguments[0])):
        node.meta["val"] = target(*map_arg(arguments, example), **options)
    return node


def _permuted(graph: Graph, node: Node, axes: list[int]) -> Node:
    view = _call(graph, aten.permute.default, node, axes)
    return _call(graph, aten.clone.default, view, memory_format=torch.contiguous_format)


def save_channels_last(forward: Graph, backward: Graph, first_saved: int) -> None:
    """Changes the saved images, which follow the first `first_saved` results of `forward`."""
    images = _images(forward)
    outputs = list(forward.output_node().args[0])
    arguments = {node.name: node for node in backward.find_nodes(op="placeholder")}
    for position, saved in enumerate(outputs[first_saved:], first_saved):
        if saved not in images or saved in outputs[:first_saved] or saved.name not in arguments:
            continue
        value = example(saved)
        if not is_contiguous(value) or statically_known_true(value.size(0) * value.size(1) == value.numel()):
            continue
        rank, argument = value.dim(), arguments[saved.name]
        with forward.inserting_before(forward.output_node()):
            outputs[position] = _permuted(forward, saved, [0, *range(2, rank), 1])
        users = list(argument.users)
        argument.meta["val"] = example(outputs[position])
        argument.meta.pop("tensor_meta", None)
        with backward.inserting_before(next(node for node in backward.nodes if node.op != "placeholder")):
            restored = _permuted(backward, argument, [0, rank - 1, *range(1, rank - 1)])
        for user in users:
            user.replace_input_with(argument, restored)
    forward.output_node().args = (tuple(outputs),)
