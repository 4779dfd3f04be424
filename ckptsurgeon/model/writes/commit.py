"""Writing values into a model's existing tensors, in place. All validation precedes the first write."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ckptsurgeon.devices.equality import has_same_bytes
from ckptsurgeon.devices.range_checks import find_out_of_range_values, validate_cast_ranges
from ckptsurgeon.devices.torch_bridge import (
    BASE_TENSOR_TYPES,
    DTYPES_BY_TORCH_DTYPE,
    OwnedTensor,
    TorchTensor,
    get_local_shard,
    is_distributed_tensor,
)
from ckptsurgeon.devices.write_executor import materialize_tensor, materialize_tensors, write_tensors
from ckptsurgeon.devices.write_planner import Write, list_local_writes
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option
from ckptsurgeon.libraries import torch_private
from ckptsurgeon.model.integrations.offloaded_ties import validate_offloaded_ties
from ckptsurgeon.model.structure.computed_weights import recompute_weight_attributes
from ckptsurgeon.model.writes.allocation import allocate_tensor
from ckptsurgeon.model.writes.destination import ModelDestination
from ckptsurgeon.model.writes.overlapping_memory import validate_overlapping_writes
from ckptsurgeon.names.folding import suggest_selector
from ckptsurgeon.tensors.checksums import (
    SMALL_FILE_SIZE,
    ChecksummedSource,
    find_unverified_sources,
    group_sources_by_file,
    validate_readable,
    verify_crcs,
    verify_small_file,
)
from ckptsurgeon.tensors.lazy import LazyTensor, iter_operands, list_tensor_nodes
from ckptsurgeon.tensors.threads import read_and_discard_tensors

type _NamedInputs = Sequence[tuple[str, LazyTensor]]  # the name of a write, and a lazy tensor that its value reads


class ValidatedWrites:
    """Writes into a model, by name. The constructor validates them, and `commit` executes them.

    Args:
        values: The new values of the model's tensors, by name.
        extra_writes: Writes into other tensors, such as an optimizer's state, by a label for error messages.
        overlaps_may_differ: True for newly initialized values, which need not agree where tensors overlap in memory.
    """

    def __init__(
        self,
        destination: ModelDestination,
        values: Mapping[str, LazyTensor],
        extra_writes: Mapping[str, Write],
        *,
        overlaps_may_differ: bool = False,
    ) -> None:
        self._view = destination.view
        self.writes: dict[str, Write] = {}
        self._irregular_names: list[str] = []  # the target is of a subclass, on the meta device, or not contiguous
        self._unallocated_names: list[str] = []  # the target is in a lazy module, or on the meta device
        tensors = destination.state
        casts = []
        names_to_validate = []
        model_writes = ((name, (tensors[name], data)) for name, data in values.items())
        for name, (target, data) in chain(model_writes, extra_writes.items()):
            if type(target) not in BASE_TENSOR_TYPES or target.is_meta or not target.is_contiguous():
                data = self._register_irregular_target(name, target, data)
            if data.dtype is not DTYPES_BY_TORCH_DTYPE[target.dtype]:
                tied_names = destination.get_ties().get(name)
                label = suggest_selector(tied_names, tensors) if tied_names else name
                unpermuted_data, _ = data.split_permutation()  # the order does not affect the range
                casts.append((label, unpermuted_data, DTYPES_BY_TORCH_DTYPE[target.dtype]))
            if not data.is_always_readable:
                names_to_validate.append(name)
            self.writes[name] = target, data
        self._validate_sources(names_to_validate)
        validate_cast_ranges(casts)
        validate_offloaded_ties(self._view, values, is_reinit=overlaps_may_differ)
        self._overlapping_names = self._prepare_overlapping_writes(must_agree=not overlaps_may_differ)

    def _register_irregular_target(self, name: str, target: torch.Tensor, data: LazyTensor) -> LazyTensor:
        """Record `name` for `commit`, and return the part of `data` to write.

        That is this rank's shard for a DTensor, the distinct elements for an expanded view, and otherwise all of it.
        """
        self._irregular_names.append(name)
        if is_lazy(target) or target.is_meta:
            self._unallocated_names.append(name)
        if is_distributed_tensor(target):
            shard, offsets = get_local_shard(target)
            if shard.numel():
                return data.slice_block(offsets, tuple(shard.shape))
            return TorchTensor(torch.empty_like(shard, device="cpu"))
        if not is_lazy(target) and 0 in target.stride():
            return _extract_distinct_values(name, target, data)
        return data

    def _validate_sources(self, names: Sequence[str]) -> None:
        """Validate that the values for `names` can be read and computed. Copy any that a write would modify."""
        inputs, narrowing_composites = self._collect_operands_to_validate(names)
        validate_readable(data for _, data in inputs)
        self._verify_small_files(inputs)
        fallible_values, live_tensors_by_name = _find_fallible_and_live_operands(inputs)
        # A composite can fail only if a value of its second operand is out of range.
        casts = [(composite.inputs[1], composite.dtype) for composite in narrowing_composites]
        fallible_values += [narrowing_composites[index] for index in find_out_of_range_values(casts)]
        read_and_discard_tensors(fallible_values)  # only computing them shows whether a cast or a sum overflows
        if live_tensors_by_name:
            self._materialize_aliased_values(live_tensors_by_name)

    def _collect_operands_to_validate(self, names: Sequence[str]) -> tuple[_NamedInputs, list[Any]]:
        """Return the operands of the values for `names` that need validation, and the composites that may fail."""
        inputs = []
        narrowing_composites = []
        for name in names:
            target, data = self.writes[name]
            for operand in iter_operands(data) if data.is_composite else [data]:
                if operand.is_composite:
                    if operand.may_fail:
                        narrowing_composites.append(operand)
                elif not operand.is_always_readable and (operand.tensor is not target or target.is_meta):
                    inputs.append((name, operand))
        return inputs, narrowing_composites

    def _verify_small_files(self, inputs: _NamedInputs) -> None:
        """Verify the CRCs of `inputs` in small files. A large file is verified while it is read, to read it once."""
        remote_records: set[ChecksummedSource] = set()
        for records in group_sources_by_file(find_unverified_sources(data for _, data in inputs)):
            if records[0].span is None:
                verify_small_file(records)
            else:
                remote_records.update(records)
        if not remote_records or sum(record.size for record in remote_records) >= SMALL_FILE_SIZE:
            return
        # Reading the values into memory verifies them without a second download.
        names = [name for name, data in inputs if not remote_records.isdisjoint(find_unverified_sources([data]))]
        self._materialize_values(list(dict.fromkeys(names)))

    def _materialize_aliased_values(self, live_tensors_by_name: Mapping[str, list[torch.Tensor]]) -> None:
        """Copy each value that reads memory which is about to be written, as when two layers are swapped."""
        targets = {name: target for name, (target, _) in self.writes.items()}
        for name in self._irregular_names:
            targets[name] = _to_local_shard(targets[name])
        for name in self._unallocated_names:
            del targets[name]
        target_storages = {target.untyped_storage().data_ptr() for target in targets.values()}
        for name, sources in live_tensors_by_name.items():
            aliases = [source for source in sources if source.untyped_storage().data_ptr() in target_storages]
            if aliases and not _is_safe_in_place_write(targets.get(name), self.writes[name][1], aliases):
                self._materialize_values([name])

    def _prepare_overlapping_writes(self, *, must_agree: bool) -> list[str]:
        """Validate the writes whose targets overlap each other, and return their names in order."""
        overlapping_names = validate_overlapping_writes(self._view, self.writes, must_agree=must_agree)
        if not overlapping_names:
            return []
        names = [name for name in self.writes if name in overlapping_names]
        for name in names:
            if _reads_live_tensor(self.writes[name][1]):
                self._materialize_values([name])  # otherwise a blend would read the result of the other write
        return names

    def _materialize_values(self, names: Sequence[str]) -> None:
        copies = materialize_tensors([self.writes[name][1] for name in names])
        for name, copy in zip(names, copies, strict=True):
            self.writes[name] = self.writes[name][0], OwnedTensor(copy)

    def commit(self) -> None:
        offloaded_buffers = []
        for name, offloaded in self._view.offloaded.items():
            if name in self.writes:
                buffers = offloaded.prepare_write()
                offloaded_buffers.append((offloaded, buffers))
                self.writes[name] = buffers[0], self.writes[name][1]
        with report_partial_writes():
            self._execute_writes()
            for offloaded, buffers in offloaded_buffers:
                offloaded.publish_values(buffers)
        torch.clear_autocast_cache()  # it contains casts of the old weights, regardless of their version counters
        with torch.inference_mode(False):
            for module in self._view.modules_with_pre_hooks.values():
                recompute_weight_attributes(module)

    def _execute_writes(self) -> None:
        for name in self._unallocated_names:
            target, data = self.writes[name]
            allocate_tensor(target, data.shape, self._view)
        writes = dict(self.writes)
        for name in self._irregular_names:
            target, data = writes[name]
            writes[name] = _get_writable_view(target), data
        overlapping_writes = [writes.pop(name) for name in self._overlapping_names]
        write_tensors(writes.values())
        for overlapping_write in overlapping_writes:  # sequentially, so that the last write takes precedence
            write_tensors([overlapping_write])


@contextmanager
def report_partial_writes() -> Iterator[None]:
    """Add a notice that the model is partly written to any error or Ctrl-C in the block."""
    notice = "The model is now partly written: load or restore it again before you use it."
    try:
        yield
    except KeyboardInterrupt as interrupt:
        raise KeyboardInterrupt(notice) from interrupt
    except Exception as error:
        raise SurgeryError(str(error), notice) from error


def verify_all_sources(destination: ModelDestination, values: Mapping[str, LazyTensor]) -> None:
    """Verify each CRC that writing `values` would verify, whatever the file's size. For a dry run."""
    local_values: list[LazyTensor] = []
    for name, data in values.items():
        tensor = destination.state[name]
        local_values += (
            [shard for _, shard in list_local_writes(tensor, data)] if is_distributed_tensor(tensor) else [data]
        )
    verify_crcs(find_unverified_sources(local_values))


def _find_fallible_and_live_operands(inputs: _NamedInputs) -> tuple[list[LazyTensor], dict[str, list[torch.Tensor]]]:
    """Return the `inputs` whose computation may fail, and the user's tensors that each named write reads."""
    fallible_values: list[LazyTensor] = []
    live_tensors_by_name = defaultdict(list)
    for name, data in inputs:
        if data.is_stored:
            continue
        for node in list_tensor_nodes(data):
            if node.is_live:
                live_tensors_by_name[name].append(node.tensor)
            elif node.may_fail and data not in fallible_values[-1:]:
                fallible_values.append(data)
    return fallible_values, live_tensors_by_name


def _is_safe_in_place_write(target: torch.Tensor | None, data: LazyTensor, aliases: Sequence[torch.Tensor]) -> bool:
    """Return whether `data` reads only its own `target`, and reads each element before that element is written."""
    if target is None:
        return False
    is_elementwise = all(node.is_elementwise or not _reads_live_tensor(node) for node in list_tensor_nodes(data))
    return is_elementwise and all(alias is target or alias.is_set_to(target) for alias in aliases)


def _reads_live_tensor(data: LazyTensor) -> bool:
    return any(node.is_live for node in list_tensor_nodes(data))


def _extract_distinct_values(name: str, target: torch.Tensor, data: LazyTensor) -> LazyTensor:
    """Return `data` for the distinct elements of the expanded view `target`. Raise if `data` does not repeat."""
    distinct_shape = tuple(_get_unexpanded_view(target).shape)
    if distinct_shape == target.shape:
        return data
    values = materialize_tensor(data.slice_block((0,) * target.ndim, distinct_shape))
    if not has_same_bytes(TorchTensor(values.expand(target.shape)), data):
        raise SurgeryError(
            f"{escape_control_characters(name)} is an expanded view, "
            "whose repeated elements cannot store different values.",
            f"Make it contiguous first, or skip it with {format_option('exclude', name)}.",
        )
    return TorchTensor(values)


def _get_writable_view(tensor: torch.Tensor) -> torch.Tensor:
    local_tensor = _to_local_shard(tensor)
    return local_tensor if local_tensor.is_contiguous() else _get_unexpanded_view(local_tensor)


def _to_local_shard(tensor: torch.Tensor) -> torch.Tensor:
    return torch_private.get_local_shard(tensor) if is_distributed_tensor(tensor) else tensor


def _get_unexpanded_view(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view with each element of an expanded `tensor` once, since `copy_` cannot write an element twice."""
    return tensor.detach()[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
