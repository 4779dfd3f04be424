"""The merge methods. Each is a function from one tensor of every checkpoint to the merged tensor, listed in `METHODS`.

A method receives only real floating-point tensors of one shape. It must not read them, since its result is lazy.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from ckptsurgeon.numerics.weighted_sums import build_weighted_sum, choose_compute_dtype
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.lazy import LazyTensor
lazy from ckptsurgeon.edits.merging.global_reduction import stage_expensive_tensor
lazy from ckptsurgeon.edits.merging.slerp import interpolate_spherically
lazy from ckptsurgeon.edits.merging.task_vectors import TaskVector, TaskVectorSum, build_random_mask, build_top_k_mask


class Operands(NamedTuple):
    name: str
    models: Sequence[LazyTensor]  # the first is from the edited checkpoint, and determines the result's dtype
    base: LazyTensor  # the first model, unless the user passed a base
    weights: Sequence[float]  # one per model
    density: float
    random_key: tuple[int, str]  # the seed and a tensor name, which are all that random choices may depend on


def merge_linear(operands: Operands) -> LazyTensor:
    first, *other_models = operands.models
    if not other_models:
        return first
    terms = list(zip(operands.weights[1:], other_models, strict=True))
    return build_weighted_sum(first, terms, None if operands.base is first else operands.base, operands.name)


def merge_slerp(operands: Operands) -> LazyTensor:
    first, second = map(stage_expensive_tensor, operands.models)
    return interpolate_spherically(first, second, operands.weights[1], operands.name)


def merge_task_arithmetic(operands: Operands) -> LazyTensor:
    vectors = [TaskVector(model, weight) for model, weight in zip(operands.models, operands.weights, strict=True)]
    return TaskVectorSum(operands.base, vectors, _sum_arrays, operands.name)


def merge_ties(operands: Operands) -> LazyTensor:
    base = stage_expensive_tensor(operands.base)
    models = [stage_expensive_tensor(model) for model in operands.models]
    compute_dtype = choose_compute_dtype([base, *models])
    vectors = [
        TaskVector(model, weight, build_top_k_mask(model, base, operands.density, compute_dtype, operands.name))
        for model, weight in zip(models, operands.weights, strict=True)
    ]
    return TaskVectorSum(base, vectors, partial(_average_elected_deltas, operands.weights), operands.name)


def merge_dare(operands: Operands) -> LazyTensor:
    return TaskVectorSum(operands.base, _build_dare_vectors(operands), _sum_arrays, operands.name)


def merge_dare_ties(operands: Operands) -> LazyTensor:
    return TaskVectorSum(operands.base, _build_dare_vectors(operands), _sum_elected_deltas, operands.name)


class MergeMethod(NamedTuple):
    edit: str  # the edit that offers it: "merge" or "average"
    function: Callable[[Operands], LazyTensor]
    required: Collection[str] = ()  # a subset of the options base, density and seed
    optional: Collection[str] = ()


METHODS = {
    "linear": MergeMethod("merge", merge_linear, optional=["base"]),
    "slerp": MergeMethod("merge", merge_slerp),
    "mean": MergeMethod("average", merge_linear),
    "task-arithmetic": MergeMethod("average", merge_task_arithmetic, ["base"]),
    "ties": MergeMethod("average", merge_ties, ["base", "density"]),
    "dare": MergeMethod("average", merge_dare, ["base", "density"], ["seed"]),
    "dare-ties": MergeMethod("average", merge_dare_ties, ["base", "density"], ["seed"]),
}


def _build_dare_vectors(operands: Operands) -> list[TaskVector]:
    """Return the task vectors, each masked to a random fraction `density` of its elements and divided by `density`."""
    return [
        TaskVector(model, weight / operands.density, build_random_mask(operands.density, *operands.random_key, index))
        for index, (model, weight) in enumerate(zip(operands.models, operands.weights, strict=True))
    ]


def _sum_arrays(terms: Iterable[Array]) -> Array:
    return reduce(np.add, terms)


def _elect_signs(deltas: Sequence[Array]) -> list[Array]:
    """Return a mask per delta of where it has the sign of their sum. A sum of 0 counts as positive."""
    is_positive = _sum_arrays(deltas) >= 0
    is_negative = ~is_positive
    return [(delta > 0) & is_positive | (delta < 0) & is_negative for delta in deltas]


def _sum_elected_deltas(deltas: Sequence[Array]) -> Array:
    return _sum_arrays(map(np.multiply, deltas, _elect_signs(deltas), strict=True))


def _average_elected_deltas(weights: Sequence[float], deltas: Sequence[Array]) -> Array:
    """Return the sum of the deltas with the elected sign, divided by the sum of their weights unless that is 0."""
    masks = _elect_signs(deltas)
    divisor = _sum_arrays(map(np.multiply, np.array(weights, deltas[0].dtype), masks, strict=True))
    divisor += divisor == 0
    return np.divide(_sum_arrays(map(np.multiply, deltas, masks, strict=True)), divisor, out=divisor)
