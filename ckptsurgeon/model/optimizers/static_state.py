"""Optimizer state that a CUDA graph may have captured. It is reset in place, since a replay uses fixed addresses."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import SGD, Adam, Optimizer

from ckptsurgeon.devices.torch_bridge import is_dense_tensor
from ckptsurgeon.model.optimizers import special_cases

# torch's initial values for ASGD's and NAdam's state tensors, which `get_initial_state_value` does not cover.
_INITIAL_VALUES = {"step": 0, "ax": 0, "mu": 1, "mu_product": 1}


def reset_static_state(optimizer: Optimizer, parameter: torch.Tensor, group: Mapping[str, Any]) -> bool:
    """Fill the state of `parameter` with its initial values, if they are known and a graph may have captured it.

    Returns whether the state was reset. Otherwise it is unchanged.
    """
    if not _may_be_in_cuda_graph(optimizer, parameter, group):
        return False
    state = optimizer.state.get(parameter)
    if not state or not all(isinstance(value, torch.Tensor) and is_dense_tensor(value) for value in state.values()):
        return False
    initial_values = {key: _get_initial_static_value(optimizer, key, group) for key in state}
    if any(value is None for value in initial_values.values()):
        return False
    with torch.inference_mode():
        for key, value in initial_values.items():
            state[key].fill_(value)
    return True


def drop_gradient(parameter: torch.Tensor, group: Mapping[str, Any]) -> None:
    """Drop the gradient of `parameter`, or zero it if `group` is capturable: a captured step reads a fixed address."""
    if group.get("capturable") and parameter.grad is not None:
        parameter.grad.detach().zero_()
    else:
        parameter.grad = None


def _may_be_in_cuda_graph(optimizer: Optimizer, parameter: torch.Tensor, group: Mapping[str, Any]) -> bool:
    if isinstance(optimizer, SGD):
        # SGD needs no `capturable` flag. With dampening, a zero momentum buffer differs from a missing one.
        return (parameter.is_cuda or bool(group.get("fused"))) and not group["dampening"]
    return bool(group.get("capturable") or (group.get("fused") and isinstance(optimizer, Adam)))


def _get_initial_static_value(optimizer: Optimizer, key: str, group: Mapping[str, Any]) -> float | None:
    if key == "eta":  # ASGD's step size
        return float(group["lr"])
    if key in _INITIAL_VALUES:
        return _INITIAL_VALUES[key]
    return special_cases.get_initial_state_value(optimizer, key, group)
