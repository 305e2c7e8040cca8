"""Cutting what was recorded into three stages: convlib's operations, programs for torch, and convlib's again."""

import json
from collections.abc import Iterable
from typing import Any

import torch

from convlib.tracer.llama_cpp import Untraceable
from convlib.tracer.llama_cpp.lowering import Lowering, rule_for, type_name
from convlib.tracer.llama_cpp.messages import Graph, Program
from convlib.tracer.llama_cpp.recording import Node, mapped


class Stages:
    def __init__(self, source_count: int) -> None:
        self.programs: list[Program] = []
        self._source_count = source_count
        self._before, self._after = Lowering(self._add_program), Lowering(self._add_program)
        self._inputs: dict[str, int] = {}
        self._outputs: dict[str, int] = {}
        self._needs_torch: dict[Node, bool] = {}

    @property
    def before(self) -> Graph:
        return Graph(self._before.operations, self._inputs)

    @property
    def after(self) -> Graph:
        return Graph(self._after.operations, self._outputs)

    def output(self, node: Node, *, exact: bool = False) -> str:
        """The name of an output with the node's values. Unless `exact`, their type may be narrower."""
        lowered = self._after.exactly(node) if exact else self._after.lower(node)
        self._outputs[str(lowered.place)] = lowered.place
        return str(lowered.place)

    def _add_program(self, result: Node) -> int:
        """A program starts where nothing earlier needs torch, so none waits for another."""
        inputs: list[str] = []
        calls: list[Any] = []
        spelt: dict[Node, Any] = {}

        def spell(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return {"dtype": type_name(value)}
            if not isinstance(value, Node):
                if not isinstance(value, int | float | str | None):
                    raise Untraceable(f"it passes a {type(value).__name__} to torch's {result.operator}")
                return value
            if value not in spelt and self._is_by_torch(value):
                calls.append([value.operator, mapped(spell, value.args), mapped(spell, value.kwargs), value.part])
                spelt[value] = {"call": len(calls) - 1}
            elif value not in spelt:
                place = self._before.exactly(value).place
                self._inputs[str(place)] = place
                inputs.append(str(place))
                spelt[value] = {"input": len(inputs) - 1}
            return spelt[value]

        spell(result)
        nbytes = sum(node.nbytes for node in spelt)
        self.programs.append(Program(json.dumps(calls), inputs, type_name(result.dtype), result.shape, nbytes))
        return self._source_count + len(self.programs) - 1

    def _is_by_torch(self, node: Node) -> bool:
        if node not in self._needs_torch:
            self._needs_torch[node] = not rule_for(node) or any(map(self._is_by_torch, node.inputs))
        return self._needs_torch[node]


def sources_under(nodes: Iterable[Node]) -> set[int]:
    seen: set[Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += node.inputs
    return {node.args[0] for node in seen if node.operator == "source"}
