"""Writes a model for `sateen run` and for Rust programs."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ._aten import RULES, decompositions
from ._errors import Unsupported
from ._examples import example
from ._native import Program, write_safetensors
from ._support import CHECKS, Role, Support, packet
from ._translator import Length, Translator


def export(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    targets: Sequence[str] | None = None,
) -> None:
    """Traces `model(*args, **kwargs)` with `torch.export`, and writes it to `path`.

    A path that ends in `.mlir` gets graph text, and one that ends in `.bundle` machine code for `targets`, by default
    this machine. The weights, if there are any, go beside it with the ending `.safetensors`. `dynamic_shapes` is as
    for `torch.export.export`.

    The function takes the tensors among the arguments and then the weights, all contiguous and by name, and returns
    the tensors among the results. Raises `Unsupported` if the model needs anything that only PyTorch can do.
    """
    path = Path(path)
    # What `torch.compile` returns has neither the model's signature nor its weights' names.
    model = getattr(model, "_orig_mod", model)
    if path.suffix not in (".mlir", ".bundle"):
        raise ValueError(f"{path}: expected a name that ends in .mlir or .bundle")
    if targets is not None and (path.suffix != ".bundle" or isinstance(targets, str) or not targets):
        raise ValueError(f"`targets` is a list of the targets of a .bundle, but got {targets!r} for {path}")
    with torch.no_grad():
        traced = torch.export.export(model, args, dict(kwargs or {}), dynamic_shapes=dynamic_shapes)
        table = torch.export.default_decompositions()
        table.update(decompositions())
        traced = traced.run_decompositions({op: rule for op, rule in table.materialize().items() if op not in RULES})
    program, weights = _translate(traced, type(model).__name__)
    contents = program.text().encode() if path.suffix == ".mlir" else program.bundle(targets or ["host"])
    # The weights may be mapped from the very file that they replace, and a failure must leave the old pair whole.
    weights_path = path.with_suffix(".safetensors")
    partials = {file: file.with_name(f"{file.name}.partial") for file in (weights_path, path)}
    try:
        partials[path].write_bytes(contents)
        if weights:
            write_safetensors(partials[weights_path], weights)
            partials[weights_path].replace(weights_path)
        partials[path].replace(path)
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)


def _translate(traced: ExportedProgram, name: str) -> tuple[Program, list[tuple[str, torch.Tensor]]]:
    graph, signature = traced.graph, traced.graph_signature
    if changed := [spec.target for spec in signature.output_specs if spec.kind != OutputKind.USER_OUTPUT]:
        raise Unsupported(f"{name} changes {', '.join(map(str, changed))}, but an exported model has no state")
    support = Support(graph)
    for node in graph.nodes:
        is_check = packet(node) in CHECKS and example(node) is None
        if node.op == "call_function" and support.roles[node] is Role.HOST and not is_check:
            support.lacking[node] = "in an exported model"
    if support.lacking:
        raise Unsupported(f"Sateen lacks {support.list_lacking()}")

    translator, weights = Translator(name), []
    inputs = list(zip(signature.input_specs, graph.find_nodes(op="placeholder"), strict=True))
    for spec, node in inputs:
        if spec.kind == InputKind.USER_INPUT and isinstance(example(node), torch.Tensor):
            translator.declare(node, keeps_strides=False)
    stored = {**traced.state_dict, **traced.constants}
    for spec, node in inputs:
        if spec.kind != InputKind.USER_INPUT and node.users:
            translator.declare(node, name=spec.target, is_weight=True, keeps_strides=False)
            weights.append((spec.target, stored[spec.target].detach().cpu()))
    translator.translate(node for node in graph.nodes if support.roles[node] is Role.NATIVE)
    returned = [node for node in graph.output_node().args[0] if isinstance(node, torch.fx.Node)]
    results = [translator.value(node) for node in returned if isinstance(example(node), torch.Tensor)]
    for source in translator.inputs:
        if isinstance(source, Length):
            raise Unsupported(f"{name} needs the size {source.size}, which is not that of an argument's axis")
    return translator.graph.finish(results), weights
