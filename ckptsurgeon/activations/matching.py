"""Finds the source's value for each weight of the target, by the activations of the two models.

1. The source runs on random weights. Each use of a weight is recorded, with a fingerprint of the activation that it is
   applied to (`source_trace.py`).
2. The target runs. Just before it first uses a weight, it gets a value from the source's weights that were applied to
   the same activation (`assignment.py`, `projections.py`).
3. If a projection receives an activation that the source never computed, a recent choice was wrong, and the pass is
   repeated with another (`choices.py`).
4. The outputs must then be equal, also with the real weights on a second input (`verification.py`). Steps 1 to 3 only
   propose, so a flaw in their heuristics causes an error, and not a wrong result.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ckptsurgeon.activations import messages
from ckptsurgeon.activations.assignment import AssignmentPass, MatchProblem, UnmatchedWeightError, strip_layer_numbers
from ckptsurgeon.activations.choices import ChoiceQueue
from ckptsurgeon.activations.comparisons import REAL_WEIGHTS_TOLERANCE, TOLERANCE, compute_output_difference
from ckptsurgeon.activations.expressions import Expression
from ckptsurgeon.activations.runner import ModelRunner, to_host_float32
from ckptsurgeon.activations.sampling import sample_weights, vary_inputs
from ckptsurgeon.activations.source_trace import SourceTrace
from ckptsurgeon.activations.verification import ComparisonPoint, RunnerPair
from ckptsurgeon.activations.weight_uses import WeightFinder
from ckptsurgeon.contents.index import Index
from ckptsurgeon.devices.write_executor import materialize_tensor
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.libraries.torch_interception import OperatorCall
from ckptsurgeon.model.forward_passes import ExampleInputs
from ckptsurgeon.names.folding import format_name_list

# The search ends after the work of this many passes, plus a constant that takes a few seconds.
_MAX_PASS_COUNT = 20
_BASE_WORK = 2 * 10**9
_IN_NUMBERED_LAYER = re.compile(r"#\..*\.")


@contextmanager
def _use_plain_cpu_operators() -> Iterator[None]:
    """Undo the caller's modes. In inference mode, `linear` would not be decomposed into a matrix product."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        yield


class ActivationMatch:
    """A mapping from `source` to the `selected` tensors of `target`, under which both compute the same activations.

    Attributes:
        expressions: The value of each matched tensor, under each of its selected names.
        constants: The selected buffers that the source lacks. The target's own values give the right outputs.
        unverified: The selected tensors that `inputs` does not reach, so that nothing can be said about them.
    """

    @_use_plain_cpu_operators()
    def __init__(self, source: nn.Module, target: nn.Module, inputs: ExampleInputs, selected: Collection[str]) -> None:
        """Run the search. Raises if there is no such mapping, or if `inputs` cannot distinguish two mappings."""
        self.source = ModelRunner(source, "the source")
        self.target = ModelRunner(target, "the target")
        self._example_inputs = inputs
        meta_names = [name for name, tensor in self.source.tensors.items() if tensor.is_meta]
        if meta_names:
            raise SurgeryError(f"{format_name_list(meta_names)} of the source has no values: it is on the meta device.")

        search_inputs = vary_inputs(inputs)
        self._trace = SourceTrace(self.source, sample_weights(self.source), search_inputs)
        self._selected = {self.target.ties.get_first_name(name) for name in selected} & self.target.tensors.keys()
        weights = self.target.allocate_weights()
        self._problem = MatchProblem(self._trace, self.target, weights, search_inputs, self._selected)
        self._random_pair = RunnerPair(self.source, self._trace.weights, self.target, weights, search_inputs)
        self._used_selected_names = self._find_used_selected_names() if self._is_partial else set()
        self._solution, self._point = self._search_assignments()
        if self._point.kind in ("input", "result"):
            self._validate_final_layer()
        self._validate_unambiguous_rows()
        self._classify_selected_names([name for name in selected if name in self.target.view.tensors])

    @cached_property
    def _is_partial(self) -> bool:
        return any(name not in self._selected and not self.target.is_constant(name) for name in self.target.tensors)

    def _find_used_selected_names(self) -> set[str]:
        """Return the selected weights that a complete pass uses. A pass that ends early must have assigned these."""
        finder = WeightFinder(self._problem.weights)
        used_names: set[str] = set()

        def record_uses(call: OperatorCall) -> Any:
            used_names.update(use.name for use in finder.find_uses(call))
            return call.run()

        for name, tensor in self.target.tensors.items():
            if self.target.is_constant(name) and not tensor.is_meta:
                self._problem.weights[name].copy_(to_host_float32(tensor))
        self.target.run_pass(self._problem.weights, self._problem.inputs, record_uses)
        return used_names & self._selected

    def _search_assignments(self) -> tuple[AssignmentPass, ComparisonPoint]:
        max_work = _BASE_WORK + _MAX_PASS_COUNT * self.source.work
        queue = ChoiceQueue()
        best: AssignmentPass | None = None
        for ranks in queue.iter_ranks():
            attempt = AssignmentPass(self._problem, ranks)
            point = self._find_equal_point(attempt)
            if point is not None:
                return attempt, point
            queue.add_alternatives(attempt.chooser)
            if best is None or _get_progress(attempt) > _get_progress(best):
                best = attempt
            if self.source.work + self.target.work > max_work:
                break
        raise self._build_search_error(best.chooser.ranks if best else ())

    def _find_equal_point(self, attempt: AssignmentPass) -> ComparisonPoint | None:
        """Return the point after the last selected weight at which `attempt` equals the source, if there is one."""
        if attempt.outputs is not None and compute_output_difference(attempt.outputs, self._trace.outputs) <= TOLERANCE:
            return ComparisonPoint("outputs")
        if self._is_partial:
            point = self._find_point_after_selection(attempt)
        elif attempt.outputs is not None and self._lacks_only_head(attempt):
            point = ComparisonPoint("features")
        else:
            return None
        return point if point and self._random_pair.measure_difference(point) <= TOLERANCE else None

    def _find_point_after_selection(self, attempt: AssignmentPass) -> ComparisonPoint | None:
        assigned_names = list(attempt.expressions)
        selected_indices = [index for index, name in enumerate(assigned_names) if name in self._selected]
        if not selected_indices or not self._used_selected_names <= attempt.expressions.keys():
            return None
        deepest_name = attempt.deepest_projection
        if deepest_name is not None and deepest_name not in assigned_names[: selected_indices[-1] + 1]:
            return ComparisonPoint("input", deepest_name)
        if attempt.has_unconfirmed_projection:  # a query that got the key's weight still equals a source activation
            return None
        return ComparisonPoint("result", assigned_names[selected_indices[-1]])

    def _lacks_only_head(self, attempt: AssignmentPass) -> bool:
        """Whether the source has a projection that the target lacks, other than in a further numbered layer."""
        has_unused_projections = not self._trace.projection_names <= _collect_source_names(attempt.expressions)
        return has_unused_projections and not self._has_further_layers(attempt)

    def _has_further_layers(self, attempt: AssignmentPass) -> bool:
        """Whether a projection that `attempt` used in one numbered layer of the source is unused in another."""
        used_names = _collect_source_names(attempt.expressions)
        unused_templates = set(map(strip_layer_numbers, self._trace.projection_names - used_names))
        return any(map(_IN_NUMBERED_LAYER.search, unused_templates & set(map(strip_layer_numbers, used_names))))

    def _build_search_error(self, ranks: Collection[int]) -> SurgeryError:
        """Explain the failure of the pass with `ranks`, which is repeated to restore its weights."""
        attempt = AssignmentPass(self._problem, tuple(ranks))
        error = attempt.error
        if error is not None and not isinstance(error, UnmatchedWeightError):
            return error
        # A tied weight has a value by its second use, so only its input can be wrong.
        if error is None or error.name in attempt.expressions:
            return messages.build_divergence_error(self._random_pair.find_first_divergence(ComparisonPoint("outputs")))
        divergence = self._random_pair.find_first_divergence(ComparisonPoint("input", error.name))
        if divergence and not error.source_names:
            return messages.build_divergence_error(divergence)
        unassigned_names = [
            name for name in self._selected - attempt.expressions.keys() if not self.target.is_constant(name)
        ]
        return messages.build_unmatched_weight_error(error, self.source, self.target, unassigned_names)

    def _validate_final_layer(self) -> None:
        """Raise if the last selected weight, such as a final norm, matched a further numbered layer of the source."""
        selected = {name: value for name, value in self._solution.expressions.items() if name in self._selected}
        last_name = next(reversed(selected))
        layers = {name: value for name, value in selected.items() if strip_layer_numbers(name) != name}
        if last_name in layers or not self._has_further_layers(self._solution):
            return
        layer_templates = set(map(strip_layer_numbers, _collect_source_names(layers)))
        for source_name in _collect_source_names({last_name: selected[last_name]}):
            if strip_layer_numbers(source_name) in layer_templates:
                raise messages.build_depth_error(last_name, source_name)

    def _validate_unambiguous_rows(self) -> None:
        """Raise if the activations do not depend on a chosen projection, since another choice would then pass too.

        With a single token, for example, attention does not depend on its query or its key.
        """
        ranks = [choice.rank for choice in self._solution.chooser.choices]
        for name, parts in self._solution.ambiguous_rows.values():
            for part in parts:
                if self._find_equal_point(AssignmentPass(self._problem, ranks, part.matrix)) is not None:
                    raise messages.build_insensitive_input_error(name)

    def _classify_selected_names(self, names: Collection[str]) -> None:
        self.expressions: dict[str, Expression] = {}
        self.constants: list[str] = []
        self.unverified: list[str] = []
        for name in names:
            first_name = self.target.ties.get_first_name(name)
            is_assigned = first_name in self._solution.expressions
            expression = self._solution.expressions[first_name] if is_assigned else self._find_counter(first_name)
            if expression is not None:
                self.expressions[name] = expression
            elif is_assigned or not self.target.tensors[first_name].is_floating_point():
                self.constants.append(name)
            else:
                self.unverified.append(name)
        if not self.expressions:
            raise messages.build_unverified_error(list(names), self.target, may_skip=False)

    def _find_counter(self, name: str) -> Expression | None:
        """Return the source's value of a counter such as `num_batches_tracked`, which only training uses."""
        prefix, dot, attribute = name.rpartition(".")
        tensor = self.target.tensors[name]
        variance = self._solution.expressions.get(f"{prefix}{dot}running_var")
        if variance is None or tensor.ndim or tensor.is_floating_point():
            return None
        source_name = next(variance.iter_source_names()).removesuffix("running_var") + attribute
        return self._trace.build_reference(source_name) if source_name in self.source.tensors else None

    def list_layout_dependent_names(self) -> list[str]:
        """Return the source's matrices whose rows had several possible layouts, which may coincide at this width."""
        matrices = [part.matrix for _, parts in self._solution.ambiguous_rows.values() for part in parts]
        templates = {strip_layer_numbers(name) for matrix in matrices for name in matrix.iter_source_names()}
        return [
            name
            for name, tensor in self.source.tensors.items()
            if tensor.ndim == 2 and strip_layer_numbers(name) in templates
        ]

    @_use_plain_cpu_operators()
    def verify_real_weights(self, converted: Index) -> str:
        """Check the selected tensors in `converted` on the user's inputs. Return a note with the difference."""
        source_weights = self.source.read_weights()
        weights = self._problem.weights
        for name, tensor in self.target.tensors.items():
            # The layers between selected ones run on the source's values too, or the activations would differ.
            expression = self._solution.expressions.get(name)
            converted_names = [alias for alias in self.target.ties.get_group(name) if alias in self.expressions]
            if converted_names:
                weights[name].copy_(materialize_tensor(converted.tensors[converted_names[0]].data))
            elif expression is not None:
                weights[name].copy_(expression.compute_tensor(source_weights))
            elif not tensor.is_meta:
                weights[name].copy_(to_host_float32(tensor))
        pair = RunnerPair(self.source, source_weights, self.target, weights, self._example_inputs)
        difference = pair.measure_difference(self._point)
        if difference > REAL_WEIGHTS_TOLERANCE:
            divergence = pair.find_first_divergence(self._point)
            # The real weights may route a token to an expert that the random weights did not reach.
            if divergence and any(name.startswith(f"{divergence.target.module}.") for name in self.unverified):
                raise messages.build_unverified_error(self.unverified, self.target, may_skip=False)
            raise messages.build_real_weights_error(difference, divergence)
        return f"matched by activations: {self._point.describe_activation()} agree to {difference:.1e} of their range"


def _get_progress(attempt: AssignmentPass) -> tuple[int, int]:
    return attempt.chooser.depth, len(attempt.expressions)


def _collect_source_names(expressions: Mapping[str, Expression | None]) -> set[str]:
    return {name for expression in expressions.values() if expression for name in expression.iter_source_names()}
