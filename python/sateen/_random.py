"""Makes random ops repeatable, so that a backward pass that recomputes one gets the forward pass's numbers.

Each random op of Sateen's becomes a pure function of its position and of one seed, which a call draws from PyTorch's
generator. That seed, and the results of the random ops that stay in PyTorch, are saved and never recomputed.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from ._examples import example
from ._layouts import save_channels_last
from ._saving import mark_recomputed
from ._support import IS_SEED, device_of, try_alone
from ._translator import DRAW, Seed

# Whether the op is Sateen's, and so draws nothing but what its seed decides.
IS_PURE = "sateen_is_pure"


def _may_draw(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _add_seed(graph: Graph, like: Node) -> Node:
    """A new first op that draws a seed on the node's device."""
    device = device_of(like)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        arguments = (-(2**63), 2**63 - 1, ())
        seed = graph.call_function(torch.ops.aten.randint.low, arguments, {"dtype": torch.int64, "device": device})
    with torch._guards.detect_fake_mode(example(like)):
        seed.meta["val"] = torch.empty((), dtype=torch.int64, device=device)
    seed.meta[IS_SEED] = True
    return seed


def seed_draws(graph: Graph, nodes: Iterable[Node]) -> None:
    """Gives a seed and a position to each of Sateen's random ops among `nodes` that has none.

    The graphs for inference and for training number them alike, since a reentrant checkpoint runs one and then the
    other.
    """
    seeds: dict[torch.device, Node] = {}
    positions = itertools.count(1)
    for node in list(nodes):
        is_done = node.meta.get(IS_PURE) or node.meta.get(IS_SEED)
        if is_done or not _may_draw(node) or not (trial := try_alone(node)):
            continue
        node.meta[IS_PURE] = True
        if Seed() in trial.inputs:
            if device_of(node) not in seeds:
                seeds[device_of(node)] = _add_seed(graph, node)
            node.update_kwarg(DRAW, (seeds[device_of(node)], next(positions)))


@functools.cache
def _stand_in(op: Any) -> Callable[..., Any]:
    """A function that the partitioner costs as `op`, but does not take for random."""

    def pure(*arguments: Any, **keywords: Any) -> Any:
        return op(*arguments, **{name: value for name, value in keywords.items() if name != DRAW})

    pure.__dict__.update(op=op, overloadpacket=op.overloadpacket)
    return pure


def partition_joint(
    joint: GraphModule, inputs: object, *, num_fwd_outputs: int, **options: Any
) -> tuple[GraphModule, GraphModule]:
    """The forward and the backward graph, cut where PyTorch's partitioner chooses."""
    # The body of a nested region comes without inputs, and PyTorch runs its halves.
    if not inputs:
        return tuple(min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options))
    mark_recomputed(joint.graph, num_fwd_outputs)
    # What only the backward pass draws gets a seed of that pass's own, so that it differs each time.
    seed_draws(joint.graph, (node for node in joint.graph.nodes if node.meta.get("partitioner_tag") != "is_backward"))
    for node in joint.graph.nodes:
        if node.meta.get(IS_PURE):
            node.target = _stand_in(node.target)
        elif _may_draw(node):
            for saved in [node, *(user for user in node.users if user.target is operator.getitem)]:
                saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    forward, backward = min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    _save_redrawn(forward.graph, backward.graph, num_fwd_outputs)
    save_channels_last(forward.graph, backward.graph, num_fwd_outputs)
    for module in (forward, backward):
        for node in module.graph.nodes:
            if node.op == "call_function" and node.meta.get(IS_PURE):
                node.target = node.target.op
        module.recompile()
    return forward, backward


def _save_redrawn(forward: Graph, backward: Graph, first_saved: int) -> None:
    """Passes on the random results that both graphs compute. A tight memory budget overrules `MUST_SAVE`."""
    drawn = {node.name: node for node in forward.nodes if _may_draw(node)}
    for redrawn in [node for node in backward.nodes if _may_draw(node) and node.name in drawn]:
        is_single = isinstance(example(redrawn), torch.Tensor)
        for result in [redrawn] if is_single else list(redrawn.users):
            saved = drawn[redrawn.name]
            if not is_single:
                with forward.inserting_after(saved):
                    saved = forward.call_function(operator.getitem, (saved, result.args[1]))
                saved.meta["val"] = example(result)
            # Saved tensors come first among the forward's extra results, and follow the sizes among the inputs.
            outputs = list(forward.output_node().args[0])
            forward.output_node().args = ((*outputs[:first_saved], saved, *outputs[first_saved:]),)
            first_tensor = next(node for node in backward.nodes if isinstance(example(node), torch.Tensor))
            with backward.inserting_before(first_tensor):
                passed = backward.placeholder(f"saved_{result.name}")
            passed.meta["val"] = example(result)
            result.replace_all_uses_with(passed)
            backward.erase_node(result)
        if not is_single:
            backward.erase_node(redrawn)
