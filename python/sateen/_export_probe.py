"""Whether a trace suits size 1 although the model's code asks about that size.

Much code only takes a short cut there: it skips the `expand` of a batch of one, or the causal mask of a single token.
Running the model beside its trace tells that from a branch that computes something else.
"""

import itertools
from collections.abc import Collection
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ._examples import example, expression

# Every combination of this many sizes is tried. With more, none may be 1.
MOST_SYMBOLS = 4


def sizes_that_may_be_one(
    model: torch.nn.Module, exported: ExportedProgram, symbols: Collection[sympy.Symbol]
) -> set[sympy.Symbol]:
    """Those of `symbols` that can be 1, alone or together, with the trace giving the model's results."""
    if len(symbols) > MOST_SYMBOLS:
        return set()
    passed = set(symbols)
    for count in range(1, len(symbols) + 1):
        for ones in map(set, itertools.combinations(symbols, count)):
            if ones <= passed and not _agrees(model, exported, ones):
                passed -= ones
    return passed


def _agrees(model: torch.nn.Module, exported: ExportedProgram, ones: set[sympy.Symbol]) -> bool:
    leaves, structure = tree_flatten(exported.example_inputs)
    inputs = zip(exported.graph_signature.input_specs, exported.graph.find_nodes(op="placeholder"), strict=True)
    fakes = [example(node) for spec, node in inputs if spec.kind == InputKind.USER_INPUT]
    try:
        narrowed = [_narrowed(leaf, fake, ones) for leaf, fake in zip(leaves, fakes, strict=True)]
        # The examples may be zeros, on which many functions agree.
        generator = torch.Generator().manual_seed(0)
        for given in (narrowed, [_varied(leaf, generator) for leaf in narrowed]):
            args, kwargs = tree_unflatten(given, structure)
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                results = [_tensors(function(*args, **kwargs)) for function in (exported.module(), model)]
            torch.testing.assert_close(*results, equal_nan=True)
    except Exception:
        # The results differ, or one of the two does not take these inputs.
        return False
    return True


def _narrowed(leaf: Any, fake: Any, ones: set[sympy.Symbol]) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return leaf[tuple(slice(1 if expression(size) in ones else None) for size in fake.shape)].contiguous()


def _varied(leaf: Any, generator: torch.Generator) -> Any:
    """Other values. An integer may be an index, so it stays close to the example's."""
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if leaf.is_floating_point():
        return torch.randn(leaf.shape, generator=generator, device=generator.device).to(leaf)
    return ~leaf if leaf.dtype == torch.bool else torch.where(leaf > 1, leaf - 1, 1)


def _tensors(results: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]
