"""A compiled graph as data that can be pickled: the host's Python source, and the programs that it calls."""

import dataclasses
import functools
import types
import warnings
from collections.abc import Callable
from typing import Any, Self

from torch._inductor.output_code import OutputCode
from torch.fx import Graph, GraphModule
from torch.fx.graph import CodeGen
from torch.fx.graph_module import _forward_from_src

from ._errors import FallbackWarning, Unsupported


class Deferred:
    """Stands for a function in a script, until that is loaded."""

    def load(self) -> Callable[..., Any]:
        raise NotImplementedError

    def __call__(self, *arguments: Any) -> Any:
        return self.load()(*arguments)


class _Boxed(CodeGen):  # type: ignore[misc]
    """The function takes one list and empties it, so that each tensor is freed after its last use."""

    def gen_fn_def(self, free_vars: list[str], *_: object, **_options: object) -> str:
        names = ", ".join(name.partition(":")[0] for name in free_vars)
        return f"def forward(self, sateen_arguments):\n    [{names}] = sateen_arguments\n    sateen_arguments.clear()"


@dataclasses.dataclass(frozen=True)
class Script:
    source: str
    globals: dict[str, Any]
    # What the source reads from `self`: constant tensors, and the bodies of control flow.
    attributes: dict[str, Any]

    @classmethod
    def of(cls, graph: Graph, original: GraphModule) -> Self:
        graph.set_codegen(_Boxed())
        code = graph.python_code("self")
        names = {str(node.target).partition(".")[0] for node in graph.nodes if node.op in ("get_attr", "call_module")}
        return cls(code.src, code.globals, {name: getattr(original, name) for name in sorted(names)})

    def load(self) -> Callable[[list[Any]], Any]:
        loaded = {name: it.load() if isinstance(it, Deferred) else it for name, it in self.globals.items()}
        return functools.partial(_forward_from_src(self.source, loaded), types.SimpleNamespace(**self.attributes))


class Compiled(OutputCode):  # type: ignore[misc]
    """A graph as AOTAutograd calls and caches it. Its programs are planned by `load`, or else by the first call."""

    def __init__(self, script: Script | None, message: str | None) -> None:
        """The message is a warning about fallbacks, or without a script the error that each call raises."""
        self._script = script
        self._message = message
        self._call: Callable[[list[Any]], Any] | None = None
        self._boxed_call = True

    def load(self) -> Callable[[list[Any]], Any]:
        if self._script is None:
            # Raised while compiling, it would reach the user inside one of Dynamo's exceptions.
            return functools.partial(_refuse, str(self._message))
        if self._message:
            warnings.warn(self._message, FallbackWarning, stacklevel=1)
        self._call = self._script.load()
        return self._call

    def __call__(self, arguments: list[Any]) -> Any:
        return (self._call or self.load())(arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self._script, self._message)

    def prepare_for_serialization(self) -> None:
        """`__reduce__` leaves out what is loaded."""

    def post_compile(self, _examples: object, _constants: object, settings: dict[str, Any]) -> None:
        """AOTAutograd calls this on a graph from the cache."""
        if not settings["is_backward"]:
            self.load()


def _refuse(message: str, _arguments: list[Any]) -> None:
    raise Unsupported(message)
