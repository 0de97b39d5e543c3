"""Notices arguments that share memory with one that the graph changes.

AOTAutograd compiles for the way in which the first call's arguments overlap, and no guard covers that. So each call of
such a graph is checked, and one whose arguments overlap in another way runs in PyTorch.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._functorch._aot_autograd import descriptors
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ._errors import FallbackWarning, Unsupported
from ._examples import example, fixed, span
from ._support import is_merged_input, is_mutation


def _position(descriptor: Any) -> int | None:
    """Where the argument that it describes stands among Dynamo's."""
    match descriptor:
        case descriptors.PlainAOTInput():
            return int(descriptor.idx)
        case descriptors.SyntheticBaseAOTInput() | descriptors.ViewBaseAOTInput():
            return _position(descriptor.base_of)
        case descriptors.InputMutationAOTOutput():
            return _position(descriptor.mutated_input)
    return None


def changed_arguments(graph: Graph) -> set[int]:
    """The positions of those that the graph, or AOTAutograd's code after it, writes to."""
    targets = [node.args[0] for node in graph.nodes if is_mutation(node) and node.args]
    described = [target.meta.get("desc") for target in targets if isinstance(target, Node)]
    returned = graph.output_node().meta.get("desc") or []
    return {position for position in map(_position, [*described, *returned]) if position is not None}


def changed_inputs(graph: Graph) -> set[Node]:
    """The same as placeholders."""
    positions = changed_arguments(graph)
    inputs = {node for node in graph.find_nodes(op="placeholder") if _position(node.meta.get("desc")) in positions}
    return inputs | {node.args[0] for node in graph.nodes if is_mutation(node) and node.args}


def _bases(graph: Graph) -> list[torch.Tensor]:
    """The storages that AOTAutograd passes in the place of overlapping arguments."""
    return [example(node) for node in graph.find_nodes(op="placeholder") if is_merged_input(node)]


def _has_memory(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or is_traceable_wrapper_subclass(value):
        return False
    return bool(value.layout == torch.strided and (value.is_cpu or value.is_cuda))


def _addresses(tensor: torch.Tensor) -> range:
    """The addresses from its first byte to its last."""
    return range(tensor.data_ptr(), tensor.data_ptr() + span(tensor) * tensor.itemsize) if tensor.numel() else range(0)


def _is_same_storage(x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.untyped_storage() is y.untyped_storage()


def _may_share_elements(x: torch.Tensor, y: torch.Tensor) -> bool:
    first, second = _addresses(x), _addresses(y)
    if x.device != y.device or max(first.start, second.start) >= min(first.stop, second.stop):
        return False
    return x.dtype != y.dtype or not _is_same_storage(x, y) or bool(compute_overlapping_tensors([x, y], symbolic=False))


def _neighbours(arguments: Sequence[Any], tensors: list[int]) -> list[list[int]]:
    """The groups of two or more tensors whose storages overlap. Most calls have none, which this finds quickly."""
    storages = [arguments[position].untyped_storage() for position in tensors]
    starts = map(torch.UntypedStorage.data_ptr, storages)
    groups: list[list[int]] = []
    end = 0
    previous = 0
    for start, length, position in sorted(
        zip(starts, map(torch.UntypedStorage.nbytes, storages), tensors, strict=True)
    ):
        if start < end and groups and groups[-1][-1] == previous:
            groups[-1].append(position)
        elif start < end:
            groups.append([previous, position])
        previous = position
        if start + length > end:
            end = start + length
    return groups


def _placement(tensor: torch.Tensor, is_dynamic: bool) -> tuple[object, ...]:
    """What AOTAutograd takes for granted when it derives an argument from the memory that it shares with others.

    Dynamo guards the layout of that memory only where it is dynamic.
    """
    base = tensor._base
    offsets = tensor.storage_offset(), None if base is None else base.storage_offset()
    if is_dynamic:
        return offsets
    return offsets, tensor.untyped_storage().nbytes(), None if base is None else (base.shape, base.stride())


class Overlaps:
    """How a graph's arguments overlapped when it was traced."""

    def __init__(self, examples: Sequence[Any], graph: Graph) -> None:
        changed = changed_arguments(graph)
        self._tensors = [at for at, value in enumerate(examples) if _has_memory(value)]
        sharers: dict[torch.UntypedStorage, list[int]] = {}
        bases = _bases(graph)
        self._is_dynamic = all(None in map(fixed, base.shape) for base in bases)
        for at in self._tensors if bases else []:
            sharers.setdefault(examples[at].untyped_storage(), []).append(at)
        self._merged = [group for group in sharers.values() if len(group) > 1 and not changed.isdisjoint(group)]
        # Where AOTAutograd merged arguments, it names only one of them as changed.
        self._changed = changed.union(*self._merged)
        self._placements = [[_placement(examples[at], self._is_dynamic) for at in group] for group in self._merged]

    @property
    def are_apart(self) -> bool:
        """Whether AOTAutograd merged none."""
        return not self._merged

    def hold_for(self, arguments: Sequence[Any]) -> bool:
        """Whether the graph is right for these arguments."""
        for group, placements in zip(self._merged, self._placements, strict=True):
            tensors = [arguments[at] for at in group]
            if not all(_is_same_storage(tensors[0], tensor) for tensor in tensors):
                return False
            if [_placement(tensor, self._is_dynamic) for tensor in tensors] != placements:
                return False
        for group in _neighbours(arguments, self._tensors):
            if self._changed.isdisjoint(group) or sorted(group) in self._merged:
                continue
            if self._has_conflict(arguments, group):
                return False
        return True

    def _has_conflict(self, arguments: Sequence[Any], group: list[int]) -> bool:
        # Slices of one buffer, as of a cache or of flattened parameters, are many and mostly apart.
        spans = sorted(((_addresses(arguments[at]), at) for at in group), key=lambda pair: pair[0].start)
        for place, (own, at) in enumerate(spans):
            for later in range(place + 1, len(spans)):
                other_span, other = spans[later]
                if other_span.start >= own.stop:
                    break
                is_written = at in self._changed or other in self._changed
                if is_written and _may_share_elements(arguments[at], arguments[other]):
                    return True
        return False


def checked(
    compiled: Callable[..., Any], module: GraphModule, overlaps: Overlaps, fallback: bool
) -> Callable[..., Any]:
    """`compiled` where its arguments overlap as they were traced, and otherwise Dynamo's own graph."""
    problem = "an argument that the graph changes overlaps another in a way that PyTorch did not trace"

    def call(*arguments: Any) -> Any:
        # While it compiles, DDP's optimizer calls each part on fake tensors, which have no addresses.
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) or overlaps.hold_for(arguments):
            return compiled(*arguments)
        if not fallback:
            raise Unsupported(f"{problem}, and `fallback` is off")
        warnings.warn(f"{problem}, so this call runs in PyTorch", FallbackWarning, stacklevel=2)
        return module(*arguments)

    return call
