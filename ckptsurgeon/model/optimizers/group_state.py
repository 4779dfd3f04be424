"""The entries of a parameter group that are the optimizer's state rather than its hyperparameters."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

from torch.optim import Optimizer

from ckptsurgeon.model.optimizers.wrappers import flatten_optimizer

TRAIN_MODE = "train_mode"
"""A schedule-free optimizer's flag for which of two sets of weights the parameters contain."""

_COUNTER_KEYS = frozenset({"step", "counter"})  # added to a group after construction, as by pytorch_optimizer


def get_group_state_keys(optimizer: Optimizer) -> set[str]:
    """Return the group keys of `optimizer` that are state: counters, and defaults that no constructor accepts.

    Examples are schedule-free's `k` and Prodigy's `d`.
    """
    arguments = {"lr"}.union(
        *(_get_constructor_arguments(type(layer).__mro__) for layer in flatten_optimizer(optimizer))
    )
    return (set(getattr(optimizer, "defaults", ())) | _COUNTER_KEYS) - arguments


@cache
def _get_constructor_arguments(classes: tuple[type, ...]) -> set[str]:
    constructors = (vars(base).get("__init__") for base in classes if base is not object)
    return {name for constructor in constructors if constructor for name in inspect.signature(constructor).parameters}


def get_train_mode(group: Mapping[str, Any], attributes: Mapping[str, Any]) -> bool | None:
    """Return the `TRAIN_MODE` flag from `group` or from a wrapper's `attributes`, or None if both lack it."""
    train_mode: bool | None = group.get(TRAIN_MODE, attributes.get(TRAIN_MODE))
    return train_mode
