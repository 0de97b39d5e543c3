"""Cuts a large backward graph into several functions.

A call holds all its arguments and results from start to end. Between two calls the saved tensors that are done with are
freed, and the later gradients take their memory.
"""

import itertools
import operator

from torch._functorch._aot_autograd.descriptors import TangentAOTInput
from torch.fx import Graph, Node

from ._examples import traced_bytes
from ._support import Role, Support

# A cut keeps the ops on its two sides from fusing, so it must free this much, and this share of all that can be freed.
MIN_BYTES = 32 << 20
MAX_CUTS = 12


def _is_temporary(node: Node) -> bool:
    """Whether the caller's list holds the last reference to an input, as it does not to a parameter."""
    return isinstance(node.meta.get("desc"), TangentAOTInput) or not node.name.startswith("primals")


def releasing_cuts(graph: Graph, support: Support) -> set[Node]:
    """The nodes that should start a function. Each is where few bytes pass from one side to the other."""
    nodes = list(graph.nodes)
    times = {node: time for time, node in enumerate(nodes)}
    # By time: the bytes that stop being needed, those of new results, and the change in those that are live.
    freed, returned, live = ([0] * (len(nodes) + 1) for _ in range(3))
    for time, node in enumerate(nodes):
        is_computed = support.roles[node] is Role.NATIVE and all(it.target is not operator.getitem for it in node.users)
        if not is_computed and not (node.op == "placeholder" and _is_temporary(node)):
            continue
        last = max((times[reader] for reader in support.readers(node)), default=time)
        if nodes[last].op == "output":
            returned[time + 1] += traced_bytes(node) if is_computed else 0
        elif is_computed:
            live[time + 1] += traced_bytes(node)
            live[last + 1] -= traced_bytes(node)
        else:
            freed[last + 1] += traced_bytes(node)
    freed, returned, live = (list(itertools.accumulate(changes)) for changes in (freed, returned, live))

    step = max(MIN_BYTES, freed[-1] // MAX_CUTS)
    starts = [
        time
        for time, node in enumerate(nodes)
        if support.roles[node] is Role.NATIVE and node.target is not operator.getitem
    ]
    cuts = set()
    done = 0
    while open_times := [it for it in starts if freed[it] >= done + step and returned[-1] - returned[it] >= MIN_BYTES]:
        near = (time for time in open_times if freed[time] < freed[open_times[0]] + step)
        best = min(near, key=live.__getitem__)
        cuts.add(nodes[best])
        done = freed[best]
    return cuts
