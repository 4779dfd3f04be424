"""Finds the first submodule at which two recorded forward passes diverge.

Outputs are compared by value, not only by name, so that a renamed or renumbered submodule is no divergence.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ckptsurgeon.model.activation_sketches import Sketch, SketchedCall
from ckptsurgeon.views.output_diff import Divergence

# A call that agrees this much better than the models' outputs do cannot contain the cause of their change.
_NEGLIGIBLE_FRACTION = 1e-3


def pair_outputs[Value](
    old: Mapping[str, Value], new: Mapping[str, Value]
) -> tuple[dict[str, tuple[Value, Value]], dict[str, str]]:
    """Return the pairs of outputs by path in `new`, and a description of each unpaired output.

    Equally many outputs without a common path, as in a tuple and a dict, are paired in order.
    """
    if len(old) == len(new) and old.keys().isdisjoint(new):
        return {path: (value, new[path]) for path, value in zip(new, old.values(), strict=True)}, {}
    pairs = {path: (old[path], new[path]) for path in new if path in old}
    details = {path: "only in a" for path in old if path not in new}
    return pairs, details | {path: "only in b" for path in new if path not in old}


class _CallIndex:
    """The calls of one forward pass, searchable by name and by output."""

    def __init__(self, calls: Sequence[SketchedCall]) -> None:
        self.calls = calls
        self._calls_by_name = {(call.name, call.occurrence): call for call in calls}
        self._sketches_by_shape = defaultdict(list)
        for call in calls:
            for sketch in call.sketches.values():
                self._sketches_by_shape[sketch.shape].append(sketch)

    def get_counterpart(self, call: SketchedCall | None) -> SketchedCall | None:
        """Return the call that has the name and the occurrence of the other model's `call`, if any."""
        return call and self._calls_by_name.get((call.name, call.occurrence))

    def reproduces_outputs(self, call: SketchedCall, tolerance: float) -> bool:
        """Whether each output of the other model's `call` is also an output of some call here."""
        return all(self._contains_sketch(sketch, tolerance) for sketch in call.sketches.values())

    def _contains_sketch(self, sketch: Sketch, tolerance: float) -> bool:
        return any(
            abs(candidate.norm - sketch.norm) <= tolerance * sketch.norm
            and sketch.estimate_distance(candidate) <= tolerance
            for candidate in self._sketches_by_shape.get(sketch.shape, ())
        )

    def find_unreproduced_call(self, other: _CallIndex, tolerance: float, negligible: float) -> SketchedCall | None:
        """Return the first call here that `other` does not reproduce, except inside a call that it does reproduce.

        The exception covers a block that is restructured but equivalent, as after fusing or permuting its layers.
        """
        resume_index = 0
        for call in self.calls:
            if call.return_index < resume_index or other.reproduces_outputs(call, tolerance):
                continue
            equivalent_callers = (
                caller.return_index
                for caller in self.calls
                if caller.first_nested_index <= call.return_index < caller.return_index
                and caller.sketches
                and other.reproduces_outputs(caller, negligible)
            )
            resume_index = next(equivalent_callers, 0)
            if not resume_index:
                return call
        return None


def find_first_divergence(
    old_calls: Sequence[SketchedCall], new_calls: Sequence[SketchedCall], tolerance: float, output_distance: float
) -> Divergence:
    """Return where a change of the models' outputs by the relative L2 distance `output_distance` starts."""
    old_index = _CallIndex(old_calls)
    new_index = _CallIndex(new_calls)
    negligible = min(tolerance, output_distance * _NEGLIGIBLE_FRACTION)
    old = old_index.find_unreproduced_call(new_index, tolerance, negligible)
    new = new_index.find_unreproduced_call(old_index, tolerance, negligible)
    old_counterpart = new_index.get_counterpart(old)
    new_counterpart = old_index.get_counterpart(new)
    # A removed or inserted call precedes the calls that it changes, which both models have.
    if old and not old_counterpart and (new_counterpart or not new):
        return Divergence(old.name, None, old.occurrence, None, "runs only in a")
    if new and not new_counterpart and (old_counterpart or not old):
        return Divergence(None, new.name, new.occurrence, None, "runs only in b")
    if old and new and not old_counterpart:
        return _compare_calls(old, new)
    # An activation that is replaced by an identity is unreproduced in only one direction.
    candidates = [(old, old_counterpart), (new_counterpart, new)]
    pairs = [(first, second) for first, second in candidates if first and second]
    if pairs:
        return _compare_calls(*min(pairs, key=lambda pair: pair[0].return_index))
    return Divergence("", "", 0, None, "no submodule's output differs")


def _compare_calls(old: SketchedCall, new: SketchedCall) -> Divergence:
    pairs, details = pair_outputs(old.sketches, new.sketches)
    descriptions = [f"{path} is {detail}" for path, detail in details.items()]
    descriptions += [
        f"{first.shape} -> {second.shape}" for first, second in pairs.values() if first.shape != second.shape
    ]
    if descriptions:
        return Divergence(old.name, new.name, new.occurrence, None, descriptions[-1])
    distance = max((first.estimate_distance(second) for first, second in pairs.values()), default=0.0)
    if math.isfinite(distance):
        return Divergence(old.name, new.name, new.occurrence, distance, f"rel L2 {distance:.2g}")
    has_special_values = any(sketch.special_values is not None for pair in pairs.values() for sketch in pair)
    detail = "NaN or infinite values differ" if has_special_values else "all zeros in a"
    return Divergence(old.name, new.name, new.occurrence, None, detail)
