"""Tensors that accelerate has offloaded. Each is read and written through a proxy tensor on the CPU.

A tensor on disk is memory-mapped, so that it uses no memory. Its file may be the user's checkpoint, so new values are
written to a temporary file, from which the hooks then fetch them.
"""

import os
import tempfile
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import nn
lazy from safetensors import safe_open

from ckptsurgeon.devices.device_transfer import to_device, to_host_with_strides
from ckptsurgeon.devices.torch_bridge import get_tensor_identity, subsample_tensor
from ckptsurgeon.errors import SurgeryError, escape_control_characters, translate_os_errors
from ckptsurgeon.libraries import accelerate_api, transformers_api
from ckptsurgeon.libraries.accelerate_api import OffloadEntry
from ckptsurgeon.names.ties import Ties

_FILE_ATTRIBUTE = "temporary_file"
"""A tensor attribute whose value is the same object for all mappings of one temporary file."""


@dataclass
class OffloadedTensor:
    """One offloaded tensor, with the offload entry of each of its tied names."""

    proxy: torch.Tensor
    entries: Sequence[OffloadEntry]
    is_on_disk: bool

    def prepare_write(self) -> list[torch.Tensor]:
        """Return the target tensor for the new values, followed by any other mappings of its memory.

        Each tied name has a separate mapping, since `save_pretrained` rejects tensors that share an address.
        """
        if self.is_on_disk:
            return _map_temporary_file(self.proxy, self.entries[0].directory, len(self.entries))
        mappings = [entry.memory.get(entry.key) for entry in self.entries]
        file_ids = {getattr(mapping, _FILE_ATTRIBUTE, None) for mapping in mappings}
        is_one_temporary_file = len(file_ids) == 1 and None not in file_ids
        if is_one_temporary_file and mappings[0].data_ptr() == self.proxy.data_ptr():
            return mappings
        return [self.proxy]

    def publish_values(self, written: Sequence[torch.Tensor]) -> None:
        """Store `written`, the result of `prepare_write`, in the weights maps from which the hooks fetch."""
        if not hasattr(written[0], _FILE_ATTRIBUTE):
            written = [to_host_with_strides(written[0].detach())] * len(self.entries)
        for entry, values in zip(self.entries, written, strict=True):
            entry.memory[entry.key] = values


def find_offloaded_tensors(
    modules: Mapping[str, nn.Module], tensors: Mapping[str, torch.Tensor]
) -> dict[str, OffloadedTensor]:
    """Find the `tensors` that are offloaded or tied to an offloaded tensor, by name."""
    entries = _find_offload_entries(modules, tensors)
    open_file = cache(_open_safetensors)

    @cache
    def get_values(name: str) -> torch.Tensor:
        return (
            _read_offloaded_values(name, entries[name], tensors[name], open_file) if name in entries else tensors[name]
        )

    offloaded_by_name: dict[str, OffloadedTensor] = {}
    ties = _find_offloaded_ties(modules, tensors, entries, get_values)
    for name in entries:
        if name in offloaded_by_name:
            continue
        aliases = ties.get_group(name)
        tied_entries = [entries[alias] for alias in aliases if alias in entries]
        resident = [tensors[alias] for alias in aliases if alias not in entries and not tensors[alias].is_meta]
        if resident:
            offloaded = OffloadedTensor(resident[0], tied_entries, is_on_disk=False)
        else:
            offloaded = _create_offloaded_tensor(tensors[name], get_values(name), tied_entries)
        offloaded_by_name |= dict.fromkeys(aliases, offloaded)
    return offloaded_by_name


def _find_offload_entries(modules: Mapping[str, nn.Module], names: Container[str]) -> dict[str, OffloadEntry]:
    entries = {}
    for prefix, module in modules.items():
        if accelerate_api.has_offload_hook(module):
            for local_name, entry in accelerate_api.iter_offload_entries(module):
                if prefix + local_name in names:
                    entries[prefix + local_name] = entry
    return entries


def _create_offloaded_tensor(
    template: torch.Tensor, values: torch.Tensor, entries: Sequence[OffloadEntry]
) -> OffloadedTensor:
    """Wrap `values` in a proxy with the dtype, class and `requires_grad` of the module's tensor `template`."""
    first_entry = entries[0]
    if values.dtype != template.dtype and first_entry.key not in first_entry.memory:
        mappings = _map_temporary_file(template, first_entry.directory, len(entries))
        values = mappings[0].copy_(values)  # both tensors are file mappings on the host
        if getattr(torch, first_entry.dtype_on_disk) is template.dtype:
            # The hook would fetch exactly these values, so publishing them saves the conversion in later calls.
            OffloadedTensor(values, entries, is_on_disk=False).publish_values(mappings)
    values = values.to(template.dtype)
    proxy = nn.Parameter(values, template.requires_grad) if isinstance(template, nn.Parameter) else values.detach()
    return OffloadedTensor(proxy, entries, is_on_disk=first_entry.key not in first_entry.memory)


def _find_offloaded_ties(
    modules: Mapping[str, nn.Module],
    tensors: Mapping[str, torch.Tensor],
    entries: Mapping[str, OffloadEntry],
    get_values: Callable[[str], torch.Tensor],
) -> Ties:
    """Find ties by object identity, by offloaded storage, and by the declarations of transformers models.

    Identity alone is not enough, because each forward pass assigns new, untied meta tensors to a module.
    """

    def is_still_tied(pair: Sequence[str]) -> bool:
        """Whether the declared tie `pair` has equal values: a head may have been replaced since the declaration."""
        if not tensors.keys() >= set(pair) or entries.keys().isdisjoint(pair):
            return False
        first, second = (subsample_tensor(get_values(name)) for name in pair)
        if first.is_meta or second.is_meta:
            return True
        return torch.equal(to_device(first, "cpu"), to_device(second, "cpu").to(first.dtype))

    groups: list[Sequence[str]] = [
        *Ties.from_identities((name, id(tensor)) for name, tensor in tensors.items()).groups,
        *Ties.from_identities((name, _get_storage_key(entry)) for name, entry in entries.items()).groups,
        *filter(is_still_tied, transformers_api.collect_declared_ties(modules)),
    ]
    merged_groups: dict[str, set[str]] = {}
    for group in groups:
        names = {alias for name in group for alias in merged_groups.get(name, [name])}
        merged_groups |= dict.fromkeys(names, names)
    return Ties.from_identities((name, id(merged_groups[name])) for name in tensors if name in merged_groups)


def _get_storage_key(entry: OffloadEntry) -> object:
    """Return a key for `entry` that is equal for all entries that fetch the same elements."""
    if entry.key in entry.memory:
        tensor = entry.memory[entry.key]
        return getattr(tensor, _FILE_ATTRIBUTE, None) or get_tensor_identity(tensor)
    return entry.disk_location if entry.key in getattr(entry.weights, "index", ()) else object()


def _open_safetensors(path: str) -> Any:
    return safe_open(path, "pt")


def _read_offloaded_values(
    name: str, entry: OffloadEntry, template: torch.Tensor, open_file: Callable[[str], Any]
) -> torch.Tensor:
    """Return the values of `entry`. Files are mapped privately, so that no write can modify them."""
    try:
        if entry.key in entry.memory:
            values: torch.Tensor = entry.memory[entry.key]
            return values.detach()
        path, name_in_file = entry.disk_location
        if name_in_file is None:
            dtype = getattr(torch, entry.dtype_on_disk)
            elements = torch.from_file(path, shared=False, size=template.numel(), dtype=dtype, device="cpu")
            values = elements.view(template.shape)
        else:
            with torch.device("cpu"):
                values = open_file(path).get_tensor(name_in_file)
    except Exception as error:
        raise SurgeryError(f"Cannot read the offloaded tensor {escape_control_characters(name)}: {error!r}") from error
    return values


def _map_temporary_file(template: torch.Tensor, directory: str | None, mapping_count: int) -> list[torch.Tensor]:
    """Map an uninitialised file with the size of `template`, `mapping_count` times. The last mapping frees it."""
    with translate_os_errors(f"allocate a file for offloaded weights in {directory or tempfile.gettempdir()}"):
        descriptor, path = tempfile.mkstemp(".offloaded", dir=directory)
        try:
            # Without preallocation, writing to the mapping on a full disk would kill the process.
            if template.nbytes and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(descriptor, 0, template.nbytes)
            file_id = object()
            mappings = []
            for _ in range(mapping_count):
                with torch.inference_mode(False):
                    flat = torch.from_file(path, shared=True, size=template.numel(), dtype=template.dtype, device="cpu")
                    mapping = flat.view(template.shape)
                setattr(mapping, _FILE_ATTRIBUTE, file_id)
                mappings.append(mapping)
            return mappings
        finally:
            os.close(descriptor)
            with suppress(PermissionError):  # Windows cannot delete a file while it is mapped
                os.unlink(path)
