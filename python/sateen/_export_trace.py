"""Traces a model with `torch.export`, and translates all of it into one program."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.export import ExportedProgram, ShapesCollection
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves, tree_map_only

from ._aten import RULES, decompositions
from ._errors import Unsupported
from ._examples import SYMBOLIC, example
from ._export_sizes import Assumptions
from ._native import Program
from ._support import CHECKS, Role, Support, packet
from ._translator import Length, Translator

# `torch.compile` takes these apart before a backend sees them, but `torch.export` keeps them whole.
RESAMPLINGS = [
    getattr(torch.ops.aten, f"upsample_{kind}")
    for kind in "nearest1d nearest2d nearest3d linear1d bilinear2d trilinear3d bicubic2d".split()
]


@dataclasses.dataclass(frozen=True)
class Traced:
    program: Program
    # The names of the arguments that are no weights.
    arguments: list[str]
    weights: list[tuple[str, torch.Tensor]]


def trace(model: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], dynamic_shapes: Any) -> Traced:
    # What `torch.compile` returns has neither the model's signature nor its weights' names.
    model = getattr(model, "_orig_mod", model)
    # A collection knows each example by its identity.
    if isinstance(dynamic_shapes, ShapesCollection):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, dict(kwargs))
    args, named = _distinct((args, dict(kwargs)), model)
    name = type(model).__name__
    assumptions = Assumptions(name, dynamic_shapes)
    with torch.no_grad():
        with assumptions.watching_comparisons():
            whole = torch.export.export(model, args, named, dynamic_shapes=dynamic_shapes)
        table = torch.export.default_decompositions()
        table.update(get_decompositions(RESAMPLINGS) | decompositions())
        exported = whole.run_decompositions({op: rule for op, rule in table.materialize().items() if op not in RULES})
    results = exported.graph_signature.output_specs
    if changed := [spec.target for spec in results if spec.kind != OutputKind.USER_OUTPUT]:
        raise Unsupported(f"{name} changes {', '.join(map(str, changed))}, but an exported model has no state")
    assumptions.waive_short_cuts(model, whole)
    # The trace itself would squeeze as the model does, unlike its translation, so this cannot be waived.
    assumptions.note_squeezes(whole.graph)
    return _translate(exported, name, assumptions)


def _distinct(examples: Any, model: torch.nn.Module) -> Any:
    """The examples, with no tensor given twice or held by the model. A trace would take those for one in every call."""
    seen = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}

    def own(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in seen:
            return tensor.detach().clone()
        seen.add(id(tensor))
        return tensor

    given = [id(leaf) for leaf in tree_leaves(examples) if isinstance(leaf, torch.Tensor)]
    if len(set(given) - seen) == len(given):
        return examples
    return tree_map_only(torch.Tensor, own, examples)


def _translate(exported: ExportedProgram, name: str, assumptions: Assumptions) -> Traced:
    graph, signature = exported.graph, exported.graph_signature
    support = Support(graph)
    for node in graph.nodes:
        is_check = packet(node) in CHECKS and example(node) is None
        if node.op == "call_function" and support.roles[node] is Role.HOST and not is_check:
            support.lacking[node] = "in an exported model"
    if support.lacking:
        raise Unsupported(f"Sateen lacks {support.list_lacking()}")

    inputs = list(zip(signature.input_specs, graph.find_nodes(op="placeholder"), strict=True))
    weights = {spec.target: node for spec, node in inputs if spec.kind != InputKind.USER_INPUT and node.users}
    arguments: dict[str, torch.fx.Node] = {}
    for spec, node in inputs:
        if spec.kind == InputKind.USER_INPUT and isinstance(example(node), torch.Tensor):
            # A weight keeps its name, by which a checkpoint holds it.
            arguments[_unused(node.name, {*exported.state_dict, *exported.constants, *arguments})] = node

    translator = Translator(name)
    for argument, node in arguments.items():
        translator.declare(node, name=argument, keeps_strides=False)
    for weight, node in weights.items():
        translator.declare(node, name=weight, is_weight=True, keeps_strides=False)
    assumptions.check(translator, arguments, exported)
    translator.translate(node for node in graph.nodes if support.roles[node] is Role.NATIVE)
    returned = [node for node in graph.output_node().args[0] if isinstance(node, torch.fx.Node)]
    results = [translator.value(node) for node in returned if isinstance(example(node), torch.Tensor)]
    for node in (node for node in graph.nodes if packet(node) is torch.ops.aten._assert_async):
        holds = translator.value(node.args[0]).convert("i1").reshape([])
        message = str(node.args[1]) if len(node.args) > 1 else f"an assertion of {name} failed"
        results = [result.asserting(holds, message) for result in results]
    for source in translator.inputs:
        if isinstance(source, Length):
            raise Unsupported(f"{name} needs the size {source.size}, which is not that of an argument's axis")
        if isinstance(source, torch.fx.Node) and isinstance(number := example(source), SYMBOLIC):
            raise Unsupported(f"{name} needs the number {number}, but an exported model computes only sizes from sizes")
    stored = {**exported.state_dict, **exported.constants}
    tensors = [(weight, stored[weight].detach().cpu()) for weight in weights]
    return Traced(translator.graph.finish(results), list(arguments), tensors)


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_input"
    return name
