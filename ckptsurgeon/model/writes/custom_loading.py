"""Loading into custom loaders: modules with state-dict hooks, overrides or extra state.

They load through their own `load_state_dict`. That code may fail halfway, so each module's state is copied first, and
rolled back if the operation fails.
"""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from ckptsurgeon.contents.entries import TensorEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.devices.device_transfer import copy_tensor_blocking
from ckptsurgeon.devices.range_checks import validate_cast_ranges
from ckptsurgeon.devices.torch_bridge import (
    BASE_TENSOR_TYPES,
    as_lazy_tensor,
    is_dense_tensor,
    is_distributed_tensor,
    to_torch_dtype,
)
from ckptsurgeon.devices.write_executor import materialize_tensor, write_tensors
from ckptsurgeon.devices.write_planner import list_local_writes
from ckptsurgeon.edits.names.extract import extract_prefix
from ckptsurgeon.edits.value_transfer.planning import TransferPlan
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.formats.pickles.nesting import build_pickle_graph
from ckptsurgeon.formats.pickles.python_bridge import decode_nodes
from ckptsurgeon.libraries import bitsandbytes_api, torch_private
from ckptsurgeon.libraries.class_names import isinstance_by_name
from ckptsurgeon.model.structure.module_classes import strip_wrapper_segments
from ckptsurgeon.model.structure.view import ModelView, copy_state_value, get_tensor_owner
from ckptsurgeon.model.writes.allocation import allocate_tensor
from ckptsurgeon.model.writes.destination import ModelDestination
from ckptsurgeon.names.conventions import remove_wrapper_segments
from ckptsurgeon.tensors.lazy import LazyTensor


class _ExtraEntry(NamedTuple):
    """A source value that matched no tensor of the model, but that a custom loader may accept."""

    value: Any
    source_names: list[str]


def load_custom_modules(
    destination: ModelDestination, undo: ExitStack, transfer: TransferPlan, *, exact: bool = False
) -> Collection[str]:
    """Load the values that belong to custom loaders, and remove them from `transfer`.

    A missing name counts as written if the module's code fills it.

    Args:
        undo: Receives the callbacks that roll the modules back.
        exact: Write exactly the source's values, as a restore must, even if hooks transform them.

    Returns:
        The names of the plain tensors that were loaded.
    """
    view = destination.view
    ties = destination.get_ties()
    if not view.custom_loaders:
        return ()
    handled = {name for name in transfer.values if _has_custom_loader(view, ties.get_group(name))}
    validate_cast_ranges([(name, transfer.values[name], destination.tensors[name].dtype) for name in handled])
    filled = _run_custom_loaders(destination, undo, transfer, exact)
    transfer.report.written += [name for name in transfer.missing_names if name in filled]
    transfer.missing_names = [name for name in transfer.missing_names if name not in filled]
    transfer.values = {name: data for name, data in transfer.values.items() if name not in handled}
    return [
        name for name in (*handled, *filled) if name not in destination.opaque and ties.get_first_name(name) == name
    ]


def simulate_custom_loading(destination: ModelDestination, transfer: TransferPlan) -> dict[str, LazyTensor]:
    """Return the values that `transfer` would write into `destination` after any hooks, without changing it."""
    view = destination.view
    with ExitStack() as undo:
        loaded = [name for name in load_custom_modules(destination, undo, transfer) if name in view.tensors]
        return transfer.values | {
            name: as_lazy_tensor(copy_state_value(getattr(*get_tensor_owner(name, view.modules)))) for name in loaded
        }


def _has_custom_loader(view: ModelView, tied_names: Collection[str]) -> bool:
    return any(view.find_custom_loader(name) is not None for name in tied_names)


def _run_custom_loaders(
    destination: ModelDestination, undo: ExitStack, transfer: TransferPlan, exact: bool
) -> set[str]:
    """Run each custom loader that contains a selected name. Return the selected names that the loaders filled."""
    view = destination.view
    selected_by_loader: dict[str | None, set[str]] = defaultdict(set)
    for name in (*transfer.report.written, *transfer.missing_names):
        selected_by_loader[view.find_custom_loader(name)].add(name)
    unmatched_by_loader: dict[str | None, dict[str, str]] = defaultdict(dict)
    for source_name, name in _iter_unmatched_names(transfer, destination):
        unmatched_by_loader[view.find_custom_loader(name)][name] = source_name

    filled: set[str] = set()
    for prefix in view.custom_loaders:
        if prefix in selected_by_loader:
            loader = _CustomLoader(view, prefix)
            undo.callback(loader.roll_back_state)
            selected = selected_by_loader[prefix]
            filled |= _run_custom_loader(loader, destination, transfer, selected, unmatched_by_loader[prefix], exact)
    return filled


def _run_custom_loader(
    loader: _CustomLoader,
    destination: ModelDestination,
    transfer: TransferPlan,
    selected: set[str],
    unmatched: Mapping[str, str],
    exact: bool,
) -> set[str]:
    """Load the `selected` names, offering the `unmatched` entries too. Return the selected names that were filled."""
    ties = destination.get_ties()
    values: dict[str, Any] = {}
    source_names: dict[str, str] = {}
    for name in selected:
        data = transfer.values.get(ties.get_first_name(name))
        if data is not None:
            values[name] = _materialize_value(destination.state[name], data)
            if name in transfer.matching.sources:
                source_names[name] = transfer.matching.sources[name]
    extras = _collect_extra_entries(transfer.source, unmatched, destination.opaque, selected)
    values |= {name: extra.value for name, extra in extras.items()}
    source_names |= unmatched
    _validate_quantized_subclasses(destination, values, transfer.source.label)
    versions = _collect_source_versions(transfer.source, source_names)
    missing, unexpected = loader.load_values_with_version_fallback(values, selected, versions, exact)
    for name, extra in extras.items():
        if name not in unexpected:
            transfer.used_source_names.update(extra.source_names)
    return selected - missing


def _validate_quantized_subclasses(destination: ModelDestination, values: Mapping[str, Any], label: str) -> None:
    """Raise if `values` has a plain tensor for a torchao tensor whose `copy_` accepts only its own class."""
    for name, value in values.items():
        current = destination.state.get(name)
        if (
            isinstance_by_name(current, "TorchAOBaseTensor")
            and type(value) in BASE_TENSOR_TYPES
            and not _accepts_plain_values(current)
        ):
            raise SurgeryError(
                f"{escape_control_characters(name)} in the model is quantized by torchao as {type(current).__name__}, "
                f"and {label} contains plain {value.dtype} values.",
                "Load into the unquantized model, and then call torchao's quantize_.",
            )


def _accepts_plain_values(tensor: Any) -> bool:
    """Whether `tensor.copy_` converts plain values, as it does in the subclasses for quantized training."""
    try:
        with torch.no_grad():
            tensor.detach().clone().copy_(torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device))
    except Exception:
        return False
    return True


def _materialize_value(current: torch.Tensor, data: LazyTensor) -> torch.Tensor:
    """Return `data` as a torch tensor, which is distributed like `current` if that is a DTensor."""
    if not is_distributed_tensor(current):
        return materialize_tensor(data)
    tensor = torch.empty_like(current, dtype=to_torch_dtype(data.dtype), requires_grad=False)
    write_tensors(list_local_writes(tensor, data))
    return tensor


def _iter_unmatched_names(transfer: TransferPlan, destination: ModelDestination) -> Iterator[tuple[str, str]]:
    """Yield the source name of each unmatched entry of `transfer`, and its corresponding name in `destination`."""
    matching = transfer.matching
    source_prefix, model_prefix = matching.swap
    matched = set(matching.sources.values())
    has_child_named_module = any("module" in prefix.split(".") for prefix in destination.view.modules)
    for source_name in transfer.source.entries:
        if source_name in matched:
            continue
        name = matching.moves.get(source_name, source_name)
        if not has_child_named_module and not (source_prefix and name.startswith(source_prefix)):
            name = remove_wrapper_segments(name)
        if name.startswith(source_prefix):
            yield source_name, model_prefix + name.removeprefix(source_prefix)
        elif source_name in matching.moves:
            yield source_name, name


def _collect_extra_entries(
    source: Index, unmatched: Mapping[str, str], opaque: Collection[str], selected: Collection[str]
) -> dict[str, _ExtraEntry]:
    """Read the `unmatched` entries (model name -> source name) that are offered to a module, by model name.

    They are opaque values such as extra state, reassembled from their flattened entries, and keys from older versions
    of the module, which a hook may recognise.
    """
    extras: dict[str, _ExtraEntry] = {}
    flattened = defaultdict(list)  # (an opaque value's model name, its source name) -> the source names of its leaves
    for name, source_name in unmatched.items():
        opaque_name = _find_enclosing_name(name, opaque)
        entry = source.entries[source_name]
        if opaque_name and opaque_name not in selected:
            continue
        if opaque_name and opaque_name != name:
            suffix_length = len(name) - len(opaque_name)
            flattened[opaque_name, source_name[: len(source_name) - suffix_length]].append(source_name)
        elif isinstance(entry, TensorEntry):
            extras[name] = _ExtraEntry(materialize_tensor(entry.data), [source_name])
        else:
            try:
                extras[name] = _ExtraEntry(decode_nodes(entry.node, f"{source_name} in {source.label}"), [source_name])
            except SurgeryError:
                if opaque_name:  # an unrelated value need not be readable
                    raise
    for (opaque_name, source_path), leaf_names in flattened.items():
        value = decode_nodes(
            build_pickle_graph(extract_prefix(source, source_path)).root, f"{source_path} in {source.label}"
        )
        extras[opaque_name] = _ExtraEntry(value, leaf_names)
    return extras


def _find_enclosing_name(name: str, candidates: Collection[str]) -> str:
    """Return the longest of `candidates` that is `name` or a dotted prefix of it. Empty if there is none."""
    while name and name not in candidates:
        name = name.rpartition(".")[0]
    return name


def _collect_source_versions(source: Index, source_names: Mapping[str, str]) -> dict[str, Any]:
    """Return the version that `source` records for each ancestor module of `source_names`, by the model's prefix.

    It is None where the source records none. `source_names` maps names in the model to names in the source.
    """
    versions: dict[str, Any] = {}
    for name, source_name in source_names.items():
        model_segments = name.split(".")
        source_segments = source_name.split(".")
        while model_segments:
            model_segments = model_segments[:-1]
            source_segments = source_segments[:-1]
            node = source.module_versions.get(_join_prefix_segments(source_segments))
            versions.setdefault(
                _join_prefix_segments(model_segments),
                node and decode_nodes(node, f"The module version for {source_name}"),
            )
    return versions


def _join_prefix_segments(segments: list[str]) -> str:
    return "".join(f"{segment}." for segment in segments)


class _TensorBackup(NamedTuple):
    tensor: torch.Tensor  # the object that the module had registered
    values: torch.Tensor  # a copy


class _CustomLoader:
    """One custom loader, with a copy of its state to roll back to."""

    def __init__(self, view: ModelView, prefix: str) -> None:
        self._view = view
        self._prefix = prefix
        self._module = view.modules[prefix]
        self._label = escape_control_characters(prefix[:-1]) or "The model"
        self._validate_not_offloaded()

        state = view.custom_loader_states[prefix]
        named_tensors = (
            *self._module.named_parameters(remove_duplicate=False),
            *self._module.named_buffers(remove_duplicate=False),
        )
        tensors = {self._to_model_name(key): tensor for key, tensor in named_tensors if not is_lazy(tensor)}
        copies = {id(tensor): tensor.detach().clone() for tensor in tensors.values()}
        self._backups = {name: _TensorBackup(tensor, copies[id(tensor)]) for name, tensor in tensors.items()}
        self._saved_state = OrderedDict(
            (key, copies[id(value)] if id(value) in copies else copy_state_value(value)) for key, value in state.items()
        )
        torch_private.set_state_versions(self._saved_state, copy.deepcopy(torch_private.get_state_versions(state)))
        self._keys_by_name = {self._to_model_name(key): key for key in state}

    def _validate_not_offloaded(self) -> None:
        for name in self._view.offloaded:
            if name.startswith(self._prefix):
                raise SurgeryError(
                    f"{self._label} has custom loading code, which cannot write the offloaded tensor "
                    f"{escape_control_characters(name)}.",
                    "Exclude that module, or assign it a device in the device_map.",
                )

    def _to_model_name(self, key: str) -> str:
        return self._prefix + strip_wrapper_segments(self._module, key)

    def load_values_with_version_fallback(
        self, values: Mapping[str, Any], selected: Collection[str], versions: Mapping[str, Any], exact: bool
    ) -> tuple[set[str], set[str]]:
        """Call `load_values`, with each None in `versions` unset, which hooks treat as the oldest version.

        Some modules, such as MNASNet, reject an unset version. They are retried with their current version,
        since safetensors files record no versions.
        """
        recorded_versions = {prefix: version for prefix, version in versions.items() if version is not None}
        try:
            return self.load_values(values, selected, versions, exact)
        except SurgeryError:
            if len(recorded_versions) == len(versions):
                raise
        self.roll_back_state()
        return self.load_values(values, selected, recorded_versions, exact)

    def load_values(
        self, values: Mapping[str, Any], selected: Collection[str], versions: Mapping[str, Any], exact: bool
    ) -> tuple[set[str], set[str]]:
        """Load `values`. Return the names that are still missing, and those that the module did not expect."""
        state = self._build_state_dict(values, selected, versions, exact)
        self._allocate_meta_tensors(selected)
        try:
            with torch.inference_mode(False):
                result = bitsandbytes_api.load_state_dict(self._module, state)
        except Exception as error:
            cause = " ".join(str(error).split())
            raise SurgeryError(
                f"{self._label} has custom loading code, which failed: {cause}",
                "Exclude that module, or load from a source that contains the entries it expects.",
            ) from error
        self._restore_tensors(self._find_unselected_names(selected))
        if exact:
            self._overwrite_tensors(values)
        if result is None:  # an override that does not report missing and unexpected keys
            return set(selected) - set(values), set(values) - set(self._keys_by_name)
        return set(map(self._to_model_name, result.missing_keys)), set(map(self._to_model_name, result.unexpected_keys))

    def _build_state_dict(
        self, values: Mapping[str, Any], selected: Collection[str], versions: Mapping[str, Any], exact: bool
    ) -> OrderedDict[str, Any]:
        """Return `values` under the module's own keys, with its current state for the names not in `selected`."""
        state: OrderedDict[str, Any] = OrderedDict()
        for name, key in self._keys_by_name.items():
            if name not in selected:
                state[key] = copy_state_value(self._saved_state[key])
        for name, value in values.items():
            key = self._keys_by_name.get(name, name[len(self._prefix) :])
            state[key] = copy_state_value(value) if exact else value
        metadata = {}
        for key, current_version in torch_private.get_state_versions(self._saved_state).items():
            name = self._to_model_name(key).rstrip(".")
            prefix = f"{name}." if name else ""
            metadata[key] = versions.get(prefix, current_version) or {}
        torch_private.set_state_versions(state, metadata)
        return state

    def _allocate_meta_tensors(self, names: Collection[str]) -> None:
        for name in names:
            backup = self._backups.get(name)
            if backup is not None and backup.tensor.is_meta:
                allocate_tensor(backup.tensor, tuple(backup.tensor.shape), self._view)

    def _overwrite_tensors(self, values: Mapping[str, Any]) -> None:
        """Copy `values` into the module's plain tensors, undoing any transformation by its hooks."""
        with torch.inference_mode():
            for name, value in values.items():
                if name in self._backups:
                    tensor = getattr(*get_tensor_owner(name, self._view.modules))
                    if is_dense_tensor(tensor):
                        copy_tensor_blocking(tensor, value)

    def _find_unselected_names(self, selected: Collection[str]) -> list[str]:
        """Return the names of the module's tensors that a load of `selected` must not change.

        Non-persistent buffers are excluded, because hooks may use them as caches.
        """
        view = self._view
        selected_ids = {id(view.state.get(name, view.tensors.get(name))) for name in selected}
        # A key that names no tensor, such as packed weights, may encode any tensor that its module does not save.
        packed_prefixes = tuple(
            name[: name.rfind(".") + 1] for name in selected if name in view.state and name not in view.tensors
        )
        names = []
        for name, backup in self._backups.items():
            is_selected = name in selected or id(backup.tensor) in selected_ids
            is_packed = name in view.unsaved and name.startswith(packed_prefixes)
            if name in view.tensors and not is_selected and not is_packed:
                names.append(name)
        return names

    def roll_back_state(self) -> None:
        # Only the module's own code can restore non-tensor state. If it fails again, report the first failure.
        with suppress(Exception), torch.inference_mode(False):
            bitsandbytes_api.load_state_dict(self._module, self._saved_state)
        self._restore_tensors(self._backups)

    def _restore_tensors(self, names: Collection[str]) -> None:
        """Register the original tensor objects under `names` again, with their original values."""
        for name in names:
            tensor, values = self._backups[name]
            module, attribute = get_tensor_owner(name, self._view.modules)
            parameters = torch_private.get_own_parameters(module)
            registry = parameters if attribute in parameters else torch_private.get_own_buffers(module)
            registry[attribute] = tensor
            if values.is_meta and not tensor.is_meta:
                torch_private.swap_memory(tensor, values.clone())
            elif tensor.shape != values.shape:
                tensor.data = values.clone()
            else:
                with torch.inference_mode():
                    copy_tensor_blocking(tensor, values)
