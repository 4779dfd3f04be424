"""Special cases for particular optimizers. A typical one creates a state per parameter at its first step."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import LBFGS, SGD, Adagrad, Optimizer, Rprop

from ckptsurgeon.names.state_keys import is_moment_key


def has_joint_state(optimizer: Optimizer) -> bool:
    """Whether one state of `optimizer` spans all parameters, as with LBFGS, so that it cannot be partly reset."""
    return isinstance(optimizer, LBFGS)


def get_initial_state_value(optimizer: Optimizer, key: object, group: Mapping[str, Any]) -> float | None:
    """Return the fill value of the state tensor `key` before the first step, or None if it is unknown."""
    if isinstance(optimizer, Adagrad) and key == "sum":
        return float(group["initial_accumulator_value"])
    if isinstance(optimizer, Rprop) and key == "step_size":
        return float(group["lr"])
    return 0 if is_moment_key(key) else None


def reset_parameter_state(optimizer: Optimizer, parameter: torch.Tensor, group: Mapping[str, Any]) -> None:
    """Reset the state of `parameter` in `optimizer` to its value before the first step."""
    if has_joint_state(optimizer):
        optimizer.state.clear()
    elif isinstance(optimizer, Adagrad):  # only its constructor creates state
        initial_value = group["initial_accumulator_value"]
        if parameter.is_complex():
            initial_value = complex(initial_value, initial_value)
        state = optimizer.state[parameter]
        state["sum"] = torch.full_like(parameter, initial_value, requires_grad=False)
        state["step"] = torch.zeros_like(state.get("step", torch.tensor(0.0)))
    else:
        optimizer.state.pop(parameter, None)


def fill_missing_momentum_buffers(optimizer: Optimizer) -> None:
    """Add zero momentum buffers to a fused SGD `optimizer`, which needs one for all parameters of a group or none."""
    if not isinstance(optimizer, SGD):
        return
    for group in optimizer.param_groups:
        if not group.get("fused"):
            continue
        without_buffer = [parameter for parameter in group["params"] if not _has_momentum_buffer(optimizer, parameter)]
        if len(without_buffer) == len(group["params"]):
            continue
        for parameter in without_buffer:
            if parameter.requires_grad:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter, requires_grad=False)


def _has_momentum_buffer(optimizer: Optimizer, parameter: torch.Tensor) -> bool:
    return optimizer.state.get(parameter, {}).get("momentum_buffer") is not None


def get_step_device(parameter: torch.Tensor, group: Mapping[str, Any]) -> torch.device:
    """Return the device on which the optimizer of `group` expects the `step` counter of `parameter`."""
    return parameter.device if group.get("fused") or group.get("capturable") else torch.device("cpu")
