"""The `optimizer=` argument. An optimizer may wrap others, as Lookahead and ZeroRedundancyOptimizer do."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch.optim import Optimizer

from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.libraries.class_names import isinstance_by_name

type Optimizers = Optimizer | Sequence[Optimizer] | None


_FORWARDING_WRAPPERS = ("LightningOptimizer", "_FabricOptimizer", "AcceleratedOptimizer")


def to_optimizer_list(argument: Optimizers) -> list[Optimizer]:
    """Validate the `optimizer=` argument, and return it as a list, without wrappers that only forward calls."""
    if argument is None:
        return []
    optimizers = list(argument) if isinstance(argument, (list, tuple)) else [argument]
    for optimizer in optimizers:
        if not hasattr(optimizer, "param_groups"):
            raise SurgeryError(
                f"optimizer must be an optimizer or a list of optimizers, got {type(optimizer).__name__}.",
                "Pass a scheduler or a scaler in also=[...].",
            )
        is_sharded = isinstance_by_name(optimizer, "ZeroRedundancyOptimizer")
        if not hasattr(optimizer, "state") or (is_sharded and not get_inner_optimizers(optimizer)):
            raise _build_inaccessible_state_error(optimizer)
    return [unwrap_optimizer(optimizer) for optimizer in optimizers]


def unwrap_optimizer(optimizer: Any) -> Any:
    """Return `optimizer` without the wrappers of Lightning, Fabric and accelerate, which only forward calls."""
    while any(isinstance_by_name(optimizer, class_name) for class_name in _FORWARDING_WRAPPERS):
        optimizer = optimizer.optimizer
    return optimizer


def validate_state_accessible(optimizers: Sequence[Optimizer]) -> None:
    """Raise if a wrapper in `optimizers` stores per-parameter tensors in a private dict, which is not updated."""
    for optimizer in chain.from_iterable(map(flatten_optimizer, optimizers)):
        if get_inner_optimizers(optimizer) and _has_private_state(optimizer):
            raise _build_inaccessible_state_error(optimizer)


def _has_private_state(wrapper: Optimizer) -> bool:
    """Whether a dict other than `wrapper.state` maps a parameter, or its `id`, to something other than an index."""
    parameter_ids = {id(parameter) for parameter, _ in iter_parameters_with_groups(wrapper)}
    global_state = [value for key, value in wrapper.state.items() if isinstance(key, str)]
    for table in (*vars(wrapper).values(), *global_state):
        if not isinstance(table, dict) or table is wrapper.state:
            continue
        for key, value in table.items():
            key_id = key if type(key) is int else id(key)
            if key_id in parameter_ids and type(value) is not int:
                return True
    return False


def _build_inaccessible_state_error(optimizer: object) -> SurgeryError:
    return SurgeryError(
        f"This {type(optimizer).__name__} stores its state outside optimizer.state, where it cannot be updated.",
        "Omit optimizer=, and create a new optimizer after the call. For a full restore, pass it in also=[...].",
    )


def get_inner_optimizers(optimizer: Any) -> list[Optimizer]:
    """Return the optimizers that `optimizer` references directly, as attributes or in list attributes."""
    inner_by_id = {}
    for attribute in vars(optimizer).values():
        values = attribute if isinstance(attribute, (list, tuple)) else [attribute]
        for value in values:
            if isinstance(value, Optimizer) and value is not optimizer:
                inner_by_id[id(value)] = value
    return list(inner_by_id.values())


def flatten_optimizer(optimizer: Optimizer) -> list[Optimizer]:
    """Return `optimizer` and all optimizers nested in it, outermost first."""
    nested = [optimizer]
    for current in nested:  # breadth-first: the list grows during the loop
        nested += [inner for inner in get_inner_optimizers(current) if not any(inner is seen for seen in nested)]
    return nested


def get_stateful_optimizers(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """Return `optimizers` and their nested optimizers. If several share a state dict, only the innermost counts."""
    by_state_id = {
        id(optimizer.state): optimizer for optimizer in chain.from_iterable(map(flatten_optimizer, optimizers))
    }
    return list(by_state_id.values())


def iter_parameters_with_groups(optimizer: Optimizer) -> Iterator[tuple[torch.Tensor, dict[str, Any]]]:
    """Yield each parameter of `optimizer` with its parameter group."""
    return ((parameter, group) for group in optimizer.param_groups for parameter in group["params"])
