"""Calls of a compiled function, with its frozen weights bound."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch

from ._native import Function


class _Binding(NamedTuple):
    function: Function
    # Each weight's address and version when it was bound.
    stamps: list[tuple[int, int]]
    # Their callbacks drop the binding, and with it what was derived from the weights.
    watchers: list[weakref.ref[torch.Tensor]]


def _stamps(weights: list[torch.Tensor]) -> list[tuple[int, int]]:
    return [(weight.data_ptr(), 0 if weight.is_inference() else weight._version) for weight in weights]


def caller(function: Function) -> Callable[[list[torch.Tensor], list[torch.Tensor]], list[torch.Tensor]]:
    """Dynamo gives modules of one class the same graph, so each set of weights has a binding of its own."""
    bindings: dict[tuple[int, ...], _Binding] = {}

    def bound(weights: list[torch.Tensor]) -> Function:
        key, stamps = tuple(map(id, weights)), _stamps(weights)
        binding = bindings.get(key)
        if binding is None or binding.stamps != stamps:
            # A detached tensor keeps the storage even if the weight is given another.
            fixed = function.bind([weight.detach() for weight in weights], torch.get_num_threads())
            watchers = [weakref.ref(weight, lambda _: bindings.pop(key, None)) for weight in weights]
            binding = bindings[key] = _Binding(fixed, stamps, watchers)
        return binding.function

    def sateen_call(tensors: list[torch.Tensor], weights: list[torch.Tensor]) -> list[torch.Tensor]:
        return (bound(weights) if weights else function)(tensors, torch.get_num_threads())

    return sateen_call
