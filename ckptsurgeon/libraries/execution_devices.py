"""The devices to which the hooks of accelerate and diffusers move an offloaded module for its forward pass."""

from collections.abc import Iterator
from typing import Any

import torch

from ckptsurgeon.libraries import accelerate_api, diffusers_api


def find_execution_devices(module: Any) -> Iterator[torch.device]:
    """Yield the accelerator devices that the hooks of `module` itself use, each with an explicit index."""
    for attribute in (accelerate_api.HOOK, diffusers_api.HOOKS):
        for device in _find_hook_devices(vars(module).get(attribute)):
            if device.type not in ("cpu", "meta"):
                index = torch.accelerator.current_device_index() if device.index is None else device.index
                yield torch.device(device.type, index)


def _find_hook_devices(hook: Any) -> Iterator[torch.device]:
    group = getattr(hook, "group", None)
    for device in (getattr(hook, "execution_device", None), getattr(group, "onload_device", None)):
        if device is not None:
            yield torch.device(device)
    nested_hooks = getattr(hook, "hooks", ())  # a tuple in accelerate, a dict in diffusers
    for nested_hook in nested_hooks.values() if isinstance(nested_hooks, dict) else nested_hooks:
        yield from _find_hook_devices(nested_hook)
