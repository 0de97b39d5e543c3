"""The modes of `torch.compile`, and the CUDA graphs that two of them ask for.

Recording and replaying are left to PyTorch's CUDA graph trees, as with Inductor, so its rules and settings hold.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from . import _tf32
from ._examples import example
from ._native import raise_fault
from ._support import is_mutation

# A graph as AOTAutograd calls it: on one list, which it empties.
Boxed: TypeAlias = Callable[[list[Any]], Any]


@dataclasses.dataclass(frozen=True)
class Mode:
    has_graphs: bool = False
    is_tuned: bool = False


MODES = {
    "default": Mode(),
    "reduce-overhead": Mode(has_graphs=True),
    "max-autotune": Mode(has_graphs=True, is_tuned=True),
    "max-autotune-no-cudagraphs": Mode(is_tuned=True),
}


def _devices(module: GraphModule) -> set[torch.device]:
    values = map(example, module.graph.nodes)
    return {value.device for value in values if isinstance(value, torch.Tensor) and not value.is_meta}


def _obstacle(module: GraphModule) -> str | None:
    """Why a replay would not do what a call does."""
    from torch._inductor.utils import get_first_incompatible_cudagraph_node

    if len(devices := _devices(module)) > 1:
        return f"multiple devices: {', '.join(sorted(map(str, devices)))}"
    if node := get_first_incompatible_cudagraph_node(module):
        return f"incompatible op ({node.name})"
    # The trees record a graph for each value of an integer, but know no other number.
    for node in module.graph.find_nodes(op="placeholder") + module.graph.output_node().all_input_nodes:
        if not isinstance(example(node), torch.Tensor | torch.SymInt | int | torch.Generator):
            return f"an input or a result that is neither a tensor nor an integer ({node.name})"
    return None


def _static_inputs(module: GraphModule, stage: str) -> list[int]:
    """Those that are expected at the same address in each call, and so are not copied."""
    from torch._inductor.utils import count_tangents

    if stage != "backward":
        return list(torch._guards.TracingContext.get().fw_metadata.static_input_indices)
    # In spite of its name, this counts what the forward graph saved.
    saved = module.graph.find_nodes(op="placeholder")[: count_tangents(module)]
    return [position for position, node in enumerate(saved) if node.meta.get("is_static_input", True)]


def _mutated_inputs(module: GraphModule) -> tuple[int, ...]:
    written = set(tree_leaves([node.args[0] for node in module.graph.nodes if is_mutation(node) and node.args]))
    return tuple(position for position, node in enumerate(module.graph.find_nodes(op="placeholder")) if node in written)


class CudaGraphs:
    """Decides which of the graphs that AOTAutograd makes of one of Dynamo's are replayed, and wraps them."""

    def __init__(self, is_wanted: bool) -> None:
        self._is_wanted = is_wanted
        # The GPU on which the forward graph is replayed.
        self._forward_device: int | None = None

    def accepts(self, module: GraphModule, stage: str) -> bool:
        """Whether this graph will be replayed. If one on a GPU cannot be, PyTorch's log says why."""
        if not self._is_wanted or not any(device.type == "cuda" for device in _devices(module)):
            return False
        if stage == "backward" and self._forward_device is None:
            return False
        if obstacle := _obstacle(module):
            from torch._inductor.cudagraph_utils import log_cudagraph_skip_and_bump_counter

            log_cudagraph_skip_and_bump_counter(f"skipping cudagraphs due to {obstacle}")
        return obstacle is None

    def replayed(self, call: Boxed, module: GraphModule, stage: str) -> Boxed:
        """The call of a graph that it has accepted."""
        from torch._inductor.compile_fx import cudagraphify
        from torch._inductor.cudagraph_utils import get_placeholder_info

        (device,) = _devices(module)
        if stage == "forward":
            self._forward_device = device.index
        results = module.graph.output_node().args[0]
        assert isinstance(results, list | tuple)
        attributes = (getattr(module, str(node.target), None) for node in module.graph.find_nodes(op="get_attr"))
        record = functools.partial(
            cudagraphify,
            call,
            _static_inputs(module, stage),
            device_index=device.index,
            stack_traces=[result.stack_trace if isinstance(result, Node) else None for result in results],
            is_backward=stage == "backward",
            is_inference=stage == "inference",
            constants=tuple(value for value in attributes if isinstance(value, torch.Tensor)),
            placeholders=tuple(get_placeholder_info(module.graph)),
            mutated_input_idxs=_mutated_inputs(module),
        )
        # A recording holds the kernels for one setting of the switches.
        recordings = {(_tf32.matmuls(), _tf32.convolutions()): record()}

        def replay(arguments: list[Any]) -> Any:
            raise_fault()
            switches = _tf32.matmuls(), _tf32.convolutions()
            if switches not in recordings:
                recordings[switches] = record()
            return recordings[switches](arguments)

        replay._boxed_call = True  # type: ignore[attr-defined]
        return replay

    def direct(self, call: Boxed, stage: str) -> Boxed:
        """The call of a graph that it has not accepted."""
        device = self._forward_device
        if stage != "backward" or device is None:
            return call
        from torch._inductor.cudagraph_trees import get_manager

        def backward(arguments: list[Any]) -> Any:
            # The trees reuse a forward graph's memory only once they know that its backward has run.
            if manager := get_manager(device, create_if_none_exists=False):
                manager.set_to_running_backward()
            return call(arguments)

        backward._boxed_call = True  # type: ignore[attr-defined]
        return backward
