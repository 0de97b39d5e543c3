"""Keeps what AOTAutograd and the translation made of one of Dynamo's graphs, in Sateen's cache.

An entry is what AOTAutograd would put in Inductor's cache: its own account of the calling convention and of the guards
that it added, around the `Compiled` graphs. PyTorch has no way to ask for that, so `recording` stands in for its store.
"""

import contextlib
import dataclasses
import importlib
import io
import pickle
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
from torch._dynamo.utils import counters
from torch._functorch._aot_autograd import autograd_cache
from torch.fx import GraphModule

from ._native import Program, cache_get, cache_put
from ._overlap import Overlaps
from ._trace_key import held_tensors

# How many entries a key may have, each for sizes that the others' guards refuse.
MAX_VARIANTS = 8
SETTINGS = {
    "force_autograd_cache": True,
    "bundled_autograd_cache": True,
    "enable_remote_autograd_cache": False,
    # An entry needs the backward graph too. It is only translated: its first call plans it.
    "force_non_lazy_backward_lowering": True,
}


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, Program):
            return _program, (value.save(),)
        if isinstance(value, GraphModule):
            raise pickle.PicklingError("the body of an op that PyTorch runs")
        return NotImplemented


def _program(saved: bytes | None) -> Program:
    if not (program := saved and Program.restore(saved)):
        raise pickle.UnpicklingError("a program that was not saved whole")
    return program


class Entry:
    """The place of one graph's work."""

    def __init__(self, key: bytes, module: GraphModule, examples: Sequence[object]) -> None:
        context = torch._guards.TracingContext.get()
        self._names = [key + bytes([variant]) for variant in range(MAX_VARIANTS)]
        self._sizes = [size for size in examples if isinstance(size, torch.SymInt) and size.node.has_hint()]
        self._held = list(held_tensors(module).values())
        self._shapes = context.fake_mode.shape_env
        self._aliasing_guards = context.guards_context.aotautograd_guards
        self._guards_before = len(self._shapes.guards), len(self._aliasing_guards)
        self._recorded: Any = None

    def load(self) -> tuple[Callable[..., Any], Overlaps | None] | None:
        """The function that AOTAutograd gave for such a graph, and how its arguments overlapped."""
        while autograd_cache.should_use_local_autograd_cache() and self._names:
            if (stored := cache_get(self._names[0])) is None:
                break
            self._names.pop(0)
            guards, contents = pickle.loads(stored)
            if guards and not self._shapes.evaluate_guards_expression(guards, [it.node.hint for it in self._sizes]):
                continue
            try:
                with torch.utils._python_dispatch._disable_current_modes():
                    result, overlaps = pickle.loads(contents)
            except pickle.UnpicklingError:
                self._names.clear()
                break
            return self._function(result), overlaps
        return None

    def _function(self, result: Any) -> Callable[..., Any]:
        # Given the symbols themselves, it adds the guards to those that Dynamo checks.
        boxed = result.wrap_post_compile(self._sizes, result.sanitized_aot_config, {})
        counters["aot_autograd"].update(["total", "ok", "autograd_cache_hit"])
        held = self._held
        function: Callable[..., Any] = torch._dynamo.disable(lambda *arguments: boxed([*held, *arguments]))
        return function

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Inside it, AOTAutograd finds nothing in its own cache, and hands its entry over. Dynamo's lock is held."""

        def keep(_key: str, result: object, **_remote: object) -> None:
            self._recorded = result

        store = autograd_cache.AOTAutogradCache
        with (
            torch._functorch.config.patch(SETTINGS),
            mock.patch.object(autograd_cache, "autograd_cache_key", lambda *_, **_more: ("sateen", [])),
            mock.patch.object(store, "_lookup", lambda *_, **_more: None),
            mock.patch.object(store, "save", keep),
        ):
            yield

    def _has_all_guards(self) -> bool:
        """Whether the entry's guards are all that the trace added: it has only those on the integer inputs."""
        on_sizes, on_aliasing = self._guards_before
        symbols = {size.node._expr for size in self._sizes}
        added = self._shapes.guards[on_sizes:]
        return len(self._aliasing_guards) == on_aliasing and all(it.expr.free_symbols <= symbols for it in added)

    def save(self, overlaps: Overlaps | None) -> None:
        """Stores what was recorded, if all of it can be."""
        result, self._recorded = self._recorded, None
        if result is None or not self._names or not self._has_all_guards() or (overlaps and not overlaps.are_apart):
            return
        # Effects pass tokens through a wrapper that is no part of an entry.
        if result.runtime_metadata.tokens:
            return
        unprinted = dict.fromkeys(("aot_joint_graph_str", "aot_forward_graph_str", "aot_backward_graph_str"))
        contents = io.BytesIO()
        try:
            with torch.utils._python_dispatch._disable_current_modes():
                _Pickler(contents).dump((dataclasses.replace(result, **unprinted), overlaps))
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
            return
        cache_put(self._names[0], pickle.dumps((result.guards_expr, contents.getvalue())))
