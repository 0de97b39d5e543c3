"""Fills in the reports of `sateen.explain` as the graphs run, since only a call knows its sizes."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from ._call import Call, caller
from ._native import Function
from ._report import GraphReport, Kernel, Line, Remark
from ._support import KERNEL_NAME
from ._translator import line_of

# What a remark's mention of another op can do without: a place in the extension's source, or the column that it makes
# up for a line of Python.
NOT_PYTHONS = re.compile(r"( at \S+\.rs(:\d+)+|(?<=\d):1)(?=: )")


def remark(place: tuple[str, int] | None, message: str) -> Remark:
    return Remark(Line(*place) if place and _is_python(place) else None, message)


def _is_python(place: tuple[str, int]) -> bool:
    """An op that comes before any with a line is placed in the extension's source."""
    return not place[0].endswith(".rs")


@dataclasses.dataclass
class Survey:
    """That of one call."""

    is_timed: bool
    graphs: list[GraphReport] = dataclasses.field(default_factory=list)

    def of_graph(self, graph: Graph, stage: str, lacking: Mapping[Node, str]) -> "GraphSurvey":
        def fallback(node: Node, why: str) -> Remark:
            return remark(line_of(node), f"{node.target} runs in PyTorch: Sateen lacks {why or 'it'}")

        fallbacks = dict.fromkeys(fallback(node, why) for node, why in lacking.items())
        own = GraphSurvey(self, GraphReport(stage, list(fallbacks)))
        for node in graph.nodes:
            if KERNEL_NAME in node.meta:
                node.target = own.launcher(node.target, node.meta[KERNEL_NAME], line_of(node))
        return own


@dataclasses.dataclass
class GraphSurvey:
    """That of one graph, which is reported on at its first call."""

    whole: Survey
    report: GraphReport
    calls: int = 0

    def watched(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        def call(arguments: list[Any]) -> Any:
            self.calls += 1
            if self.calls == 1:
                self.whole.graphs.append(self.report)
            return graph(arguments)

        call._boxed_call = True  # type: ignore[attr-defined]
        return call

    def caller(self, function: Function) -> Call:
        """The call of one of the graph's pieces."""
        call = caller(function)

        def sateen_call(tensors: list[torch.Tensor], weights: list[torch.Tensor]) -> list[torch.Tensor]:
            if self.calls == 1:
                self._add(function.explain(tensors, weights, torch.get_num_threads(), self.whole.is_timed))
            return call(tensors, weights)

        return sateen_call

    def launcher(self, launch: Callable[..., Any], name: str, place: tuple[str, int] | None) -> Callable[..., Any]:
        """The launch of a Python kernel between two pieces."""

        def sateen_launch(*arguments: Any) -> Any:
            if self.calls == 1:
                self.report.kernels.append(Kernel(f"kernel_{name}_0", [Line(*place)] if place else []))
                self.report.remarks.append(remark(place, f"{name} is launched from Python, and is not measured"))
            return launch(*arguments)

        return sateen_launch

    def _add(self, found: dict[str, Any]) -> None:
        for kernel in found["kernels"]:
            kernel["lines"] = [Line(*place) for place in kernel["lines"] if _is_python(place)]
            self.report.kernels.append(Kernel(**kernel))
        remarks = (remark(place, NOT_PYTHONS.sub("", said, count=1)) for place, said in found["remarks"])
        self.report.remarks = list(dict.fromkeys([*self.report.remarks, *remarks]))
        self.report.bytes_moved += found["bytes_moved"]
        self.report.bytes_saved += found["bytes_saved"]
