"""Copying recorded values into the current tensors and containers, since other code may refer to those objects."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch

from ckptsurgeon.devices import device_transfer
from ckptsurgeon.devices.torch_bridge import is_dense_tensor

_MUTABLE_OR_NESTED = (torch.Tensor, dict, list, tuple)


class InPlaceCopier:
    """Copies recorded values into current ones. It overwrites only the objects whose `id` is in `writable_ids`."""

    def __init__(self, writable_ids: Container[int]) -> None:
        self._writable_ids = writable_ids
        self._written_by_id: dict[int, object] = {}  # an object may occur twice, as a tensor lr does in several groups

    def copy_value(self, current: Any, recorded: Any) -> Any:
        """Return `current` overwritten with `recorded` if possible. Otherwise return `recorded`, possibly modified."""
        if current is recorded:
            return current
        if isinstance(current, torch.Tensor) and isinstance(recorded, torch.Tensor):
            return self._copy_tensor(current, recorded)
        if isinstance(current, dict) and isinstance(recorded, dict):
            return self._copy_dict(current, recorded)
        if type(current) is list and type(recorded) is list:
            destination = current if self._try_mark_value_written(current) else recorded
            destination[:] = self._copy_items(current, recorded)
            return destination
        if type(current) is tuple and type(recorded) is tuple:
            return tuple(self._copy_items(current, recorded))
        return recorded

    def _try_mark_value_written(self, value: object) -> bool:
        """Mark `value` as written. Returns False if it is not writable, or was already written."""
        if id(value) not in self._writable_ids or id(value) in self._written_by_id:
            return False
        self._written_by_id[id(value)] = value
        return True

    def _copy_items(self, current: Any, recorded: Any) -> list[Any]:
        return [*map(self.copy_value, current, recorded, strict=False), *recorded[len(current) :]]

    def _copy_dict(self, current: dict[Any, Any], recorded: dict[Any, Any]) -> dict[Any, Any]:
        destination = current if self._try_mark_value_written(current) else recorded
        items = {key: self.copy_value(current.get(key), value) for key, value in recorded.items()}
        destination.clear()
        destination.update(items)
        return destination

    def _copy_tensor(self, current: torch.Tensor, recorded: torch.Tensor) -> torch.Tensor:
        recorded = device_transfer.to_device_with_strides(recorded, current.device)  # a store reads tensors to the CPU
        if current.shape != recorded.shape or not is_dense_tensor(current):
            return recorded
        if self._try_mark_value_written(current):
            with torch.inference_mode():
                device_transfer.copy_tensor_blocking(current, recorded)
            return current
        is_already_restored = id(current) in self._written_by_id and torch.equal(current, recorded.to(current.dtype))
        return current if is_already_restored else recorded


class GroupWriter:
    """Sets entries of an optimizer's parameter groups. A tensor, such as `lr`, is updated in place."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        entries = [value for group in groups for key, value in group.items() if key != "params"]
        self._copier = InPlaceCopier({id(tensor) for _, tensor in walk_tensors(entries)})

    def set_entries(self, group: dict[str, Any], entries: Mapping[str, Any]) -> None:
        for key, value in entries.items():
            current = group.get(key)
            if isinstance(current, torch.Tensor) and isinstance(value, float):
                value = torch.full_like(current, value)
            if key != "params":
                group[key] = self._copier.copy_value(current, value)


def walk_nested_values(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield `value` and each tensor, dict, list and tuple within it, with its dotted path of keys and indices."""
    yield path, value
    if isinstance(value, (dict, list, tuple)):
        prefix = f"{path}." if path else ""
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            if isinstance(item, _MUTABLE_OR_NESTED):
                yield from walk_nested_values(item, f"{prefix}{key}")


def walk_tensors(value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    return ((path, item) for path, item in walk_nested_values(value) if isinstance(item, torch.Tensor))
