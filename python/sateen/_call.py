"""Calls of a compiled function: tuned at the first, and with its frozen weights bound."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ._native import Function

# Takes the tensors that are passed, and the frozen weights.
Call: TypeAlias = Callable[[list[torch.Tensor], list[torch.Tensor]], list[torch.Tensor]]


class _Binding(NamedTuple):
    function: Function
    # Each weight's address and version when it was bound.
    stamps: list[tuple[int, int]]
    # Their callbacks drop the binding, and with it what was derived from the weights.
    watchers: list[weakref.ref[torch.Tensor]]


class _Bindings:
    """A function's, by the `id`s of the weights. Dynamo gives modules of one class the same graph."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._known: dict[tuple[int, ...], _Binding] = {}

    def bound(self, weights: list[torch.Tensor]) -> Function:
        key, known = tuple(map(id, weights)), self._known
        stamps = [(weight.data_ptr(), 0 if weight.is_inference() else weight._version) for weight in weights]
        binding = known.get(key)
        if binding is None or binding.stamps != stamps:
            _watched().add(self)
            # A detached tensor keeps the storage even if the weight is given another.
            fixed = self._function.bind([weight.detach() for weight in weights], torch.get_num_threads())
            watchers = [weakref.ref(weight, lambda _: known.pop(key, None)) for weight in weights]
            binding = known[key] = _Binding(fixed, stamps, watchers)
        return binding.function

    def forget(self, changed: set[int]) -> None:
        for key in list(self._known):
            if not changed.isdisjoint(key):
                self._known.pop(key, None)


@functools.cache
def _watched() -> weakref.WeakSet[_Bindings]:
    """The bindings that each optimizer's step is reported to. A fused one leaves the weights' versions as they are."""
    watched: weakref.WeakSet[_Bindings] = weakref.WeakSet()

    def report(optimizer: torch.optim.Optimizer) -> None:
        changed = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        for bindings in watched.copy():
            bindings.forget(changed)

    untraced: Callable[[torch.optim.Optimizer], None] = torch.compiler.disable(report)

    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        # A compiled step counts its writes, unless it is fused: Dynamo leaves that to PyTorch.
        if not torch.compiler.is_dynamo_compiling() or any(group.get("fused") for group in optimizer.param_groups):
            untraced(optimizer)

    register_optimizer_step_post_hook(after_step)
    return watched


def caller(function: Function) -> Call:
    bindings = _Bindings(function)

    def sateen_call(tensors: list[torch.Tensor], weights: list[torch.Tensor]) -> list[torch.Tensor]:
        return (bindings.bound(weights) if weights else function)(tensors, torch.get_num_threads())

    return sateen_call


def tuning_caller(function: Function) -> Call:
    """Like `caller`, but the first call that is not being captured searches for the fastest schedules."""
    call = caller(function)
    is_tuned = False

    def sateen_call(tensors: list[torch.Tensor], weights: list[torch.Tensor]) -> list[torch.Tensor]:
        nonlocal call, is_tuned
        if not is_tuned and (tuned := _tuned(function, tensors, weights)) is not None:
            call = caller(tuned)
            is_tuned = True
        return call(tensors, weights)

    return sateen_call


def _tuned(function: Function, tensors: list[torch.Tensor], weights: list[torch.Tensor]) -> Function | None:
    try:
        return function.tuned(tensors, weights, torch.get_num_threads())
    except (MemoryError, torch.OutOfMemoryError) as error:
        warnings.warn(f"Sateen keeps its default schedules, as tuning needs more memory: {error}", stacklevel=1)
        return function
