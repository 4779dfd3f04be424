"""Samples unseeded values on the device of their destination tensor."""

from collections.abc import Mapping
from functools import partial

import torch

from ckptsurgeon.devices.device_transfer import collect_devices
from ckptsurgeon.devices.random_tensors import DeviceRandomTensor, RandomTensor, replace_random_tensor
from ckptsurgeon.model.writes.destination import ModelDestination
from ckptsurgeon.tensors.lazy import LazyTensor


def sample_on_devices(destination: ModelDestination, values: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Return `values`, with each pending CPU sample replaced by one of the same distribution on its device."""
    device_values = dict(values)
    for device in filter(_supports_random_generators, collect_devices(destination.state[name] for name in values)):
        for name, data in values.items():
            if destination.state[name].device == device:
                device_values[name] = replace_random_tensor(data, partial(_sample_on_device, device))
    return device_values


def _sample_on_device(device: torch.device, data: RandomTensor) -> RandomTensor:
    return DeviceRandomTensor(data.sequence, data.fill_index, device)


def _supports_random_generators(device: torch.device) -> bool:
    try:
        torch.Generator(device)
    except RuntimeError:  # The device type has no generators, as with XLA.
        return False
    return True
