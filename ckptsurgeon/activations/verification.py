"""Checks that the target computes what the source computes, and finds the first operator at which it does not."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn

from ckptsurgeon.activations.comparisons import (
    FingerprintTable,
    compute_difference,
    compute_fingerprint,
    compute_output_difference,
)
from ckptsurgeon.activations.runner import ModelRunner, WeightValues
from ckptsurgeon.activations.weight_uses import WeightFinder
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.libraries.torch_interception import Interceptor, OperatorCall, list_strided_tensors
from ckptsurgeon.model.forward_passes import ExampleInputs

_COPYING_OPERATORS = ("_to_copy", "cat", "clone", "copy", "stack")


class ComparisonPoint(NamedTuple):
    """The activation of the target that is compared with the source.

    "outputs" are compared with the source's outputs. The others are looked up among all of the source's activations:
    "features" is the target's first output, and "input" and "result" belong to the first use of `weight_name`.
    """

    kind: Literal["outputs", "features", "input", "result"]
    weight_name: str = ""

    def describe_activation(self) -> str:
        layer = self.weight_name.rpartition(".")[0] or self.weight_name
        return {
            "outputs": "the outputs",
            "features": "the outputs and the source's features before its head",
            "input": f"the activations up to the input of {layer}",
            "result": f"the activations up to {layer}",
        }[self.kind]


class OperatorLocation(NamedTuple):
    order: int  # of execution
    operator: str
    module: str

    def __str__(self) -> str:
        return f"{self.operator} in {self.module or 'the top-level forward'}"


class DivergentOperators(NamedTuple):
    target: OperatorLocation  # the first operator whose result the source does not compute
    source: OperatorLocation | None  # the operator that the source runs at that stage


class _PointReachedError(SurgeryError):
    """Ends a pass early."""


class RunnerPair(NamedTuple):
    """The two models, each with the weights to run it on, and their common inputs."""

    source: ModelRunner
    source_weights: WeightValues
    target: ModelRunner
    target_weights: WeightValues
    inputs: ExampleInputs

    def measure_difference(self, point: ComparisonPoint) -> float:
        """Run both models, and return their relative difference at `point`."""
        activations = self._capture_activations(point)
        if point.kind == "outputs":
            return compute_output_difference(activations, self.source.run_pass(self.source_weights, self.inputs))
        differences = [math.inf]

        def compare_results(call: OperatorCall) -> Any:
            result = call.run()
            for tensor in _list_float_tensors(result):
                differences.extend(compute_difference(activation, tensor) for activation in activations.values())
            return result

        self.source.run_pass(self.source_weights, self.inputs, compare_results)
        return min(differences)

    def _capture_activations(
        self, point: ComparisonPoint, interceptor: Interceptor = OperatorCall.run
    ) -> dict[str, torch.Tensor]:
        """Run the target up to `point`, and return the activations there."""
        finder = WeightFinder(self.target_weights)
        captured: list[torch.Tensor] = []

        def stop_at_point(call: OperatorCall) -> Any:
            use = next((use for use in finder.find_uses(call) if use.name == point.weight_name), None)
            if use is None:
                return interceptor(call)
            captured.extend(_list_float_tensors(use.activation if point.kind == "input" else interceptor(call)))
            raise _PointReachedError

        with suppress(_PointReachedError):
            outputs = self.target.run_pass(self.target_weights, self.inputs, stop_at_point)
            if point.kind == "outputs":
                return outputs
            if point.kind == "features":
                captured.extend(outputs.values())
        return {point.kind: captured[0]} if captured else {}

    def find_first_divergence(self, point: ComparisonPoint) -> DivergentOperators | None:
        """Return the target's first operator that makes `point` differ, and the source's next operator at that stage.

        Returns None if the source has the same values as the target at `point`, in some order.
        """
        with _track_modules(self.source) as module_stack:
            recorder = _ResultRecorder(self.source_weights, module_stack)
            self.source.run_pass(self.source_weights, self.inputs, recorder.run_call)
        with _track_modules(self.target) as module_stack:
            tracker = _DivergenceTracker(FingerprintTable(recorder.fingerprints), self.target_weights, module_stack)
            activations = self._capture_activations(point, tracker.run_call)
        divergence = tracker.find_divergence(list(activations.values()))
        if divergence is None:
            return None
        location, last_equal_index = divergence
        return DivergentOperators(location, recorder.find_next_operator(last_equal_index))


class _ResultRecorder:
    """Records the fingerprint of each of the source's activations, and the operators that compute from its weights."""

    def __init__(self, weights: WeightValues, module_stack: list[str]) -> None:
        self.fingerprints: list[torch.Tensor] = []
        self._finder = WeightFinder(weights)
        self._module_stack = module_stack
        self._locations: list[OperatorLocation] = []
        self._next_indices: list[int] = []  # for each fingerprint, the index of the following location
        self._dependent_storages = WeakSet(weight.untyped_storage() for weight in weights.values())

    def run_call(self, call: OperatorCall) -> Any:
        result = call.run()
        tensors = _list_numeric_tensors(result)
        if any(operand.untyped_storage() in self._dependent_storages for operand in call.operands):
            self._dependent_storages.update(tensor.untyped_storage() for tensor in tensors)
            if call.reads_values and call.name not in _COPYING_OPERATORS:
                self._locations.append(OperatorLocation(len(self._locations), call.name, self._module_stack[-1]))
        for tensor in tensors:
            if self._finder.find_name(tensor) is None:
                self.fingerprints.append(compute_fingerprint(tensor))
                self._next_indices.append(len(self._locations))
        return result

    def find_next_operator(self, fingerprint_index: int | None) -> OperatorLocation | None:
        """Return the operator after the activation `fingerprint_index`, or for None the first operator."""
        index = 0 if fingerprint_index is None else self._next_indices[fingerprint_index]
        return self._locations[index] if index < len(self._locations) else None


type _Divergence = tuple[OperatorLocation, int | None]
"""An operator of the target, and the index of the last of the source's results that was reproduced before it."""


class _DivergenceTracker:
    """Marks each of the target's activations with the operator since which its values are not the source's.

    An equal activation clears the mark, since two implementations may reach one result through different steps.
    """

    def __init__(self, source_results: FingerprintTable, weights: WeightValues, module_stack: list[str]) -> None:
        self._source_results = source_results
        self._module_stack = module_stack
        self._call_count = 0
        self._last_equal_index: int | None = None
        # Only tensors that depend on a weight have an entry. Masks and other constants are built in many ways.
        self._divergences: WeakKeyDictionary[torch.UntypedStorage, _Divergence | None] = WeakKeyDictionary()
        self._divergences.update((weight.untyped_storage(), None) for weight in weights.values())

    def run_call(self, call: OperatorCall) -> Any:
        operands = [operand for operand in call.operands if operand.untyped_storage() in self._divergences]
        if not operands or not call.reads_values:
            return call.run()
        self._call_count += 1
        location = OperatorLocation(self._call_count, call.name, self._module_stack[-1])
        inherited = self.find_divergence(operands)
        result = call.run()
        for tensor in _list_numeric_tensors(result)[:1]:
            source_indices = self._source_results.find_indices(compute_fingerprint(tensor))
            divergence = None if source_indices else inherited or (location, self._last_equal_index)
            self._divergences[tensor.untyped_storage()] = divergence
            if source_indices:
                self._last_equal_index = source_indices[-1]
        return result

    def find_divergence(self, activations: list[torch.Tensor]) -> _Divergence | None:
        """Return the earliest mark of `activations`. A slice of a marked tensor may still equal the source's."""
        divergences = []
        for activation in activations:
            divergence = self._divergences.get(activation.untyped_storage())
            if divergence and not self._source_results.find_indices(compute_fingerprint(activation)):
                divergences.append(divergence)
        return min(divergences, key=lambda divergence: divergence[0].order, default=None)


def _list_float_tensors(value: Any) -> list[torch.Tensor]:
    return [tensor for tensor in list_strided_tensors(value) if tensor.is_floating_point()]


def _list_numeric_tensors(value: Any) -> list[torch.Tensor]:
    """Include complex tensors, with which a rotary embedding may be computed."""
    return [tensor for tensor in list_strided_tensors(value) if tensor.is_floating_point() or tensor.is_complex()]


@contextmanager
def _track_modules(model: ModelRunner) -> Iterator[list[str]]:
    """Yield a stack whose last item is the name of the running submodule."""
    stack = [""]
    names = {module: prefix.removesuffix(".") for prefix, module in reversed(model.view.modules.items())}

    def push_name(module: nn.Module, _: Any) -> None:
        stack.append(names[module])

    def pop_name(*_: Any) -> None:
        stack.pop()

    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(push_name))
            hooks.enter_context(module.register_forward_hook(pop_name))
        yield stack
