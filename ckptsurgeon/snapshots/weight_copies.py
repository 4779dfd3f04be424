"""Copies of the model's weights within a member of `also`, such as an EMA or a target network.

A partial restore includes the copies of the tensors that it selects. A copy is recognised by its structure, which
repeats the names or the order of a module's tensors, and by its values, which distinguish it from an independent model.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ckptsurgeon.devices import device_transfer
from ckptsurgeon.devices.device_transfer import to_device_with_strides
from ckptsurgeon.devices.torch_bridge import is_dense_tensor, is_distributed_tensor, subsample_tensor
from ckptsurgeon.edits.values.partial_update import PartialUpdate
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.libraries import torch_private
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.snapshots.in_place import walk_tensors
from ckptsurgeon.snapshots.tracked_members import get_member_state, is_plain_dict, load_member_state

type CopyMap = dict[str, str]
"""For each tensor in a member's state that is a copy, by its path there, the name of the model's tensor."""

type _Signature = frozenset[tuple[str, tuple[int, ...]]]  # the relative names and the shapes of a group of tensors

_MAX_MODULE_DEPTH = 2  # a copy is of the model, or of a submodule at most this deep
_SAMPLED_MATRIX_COUNT = 8
_MAX_RELATIVE_DISTANCE = 0.1  # values within this relative distance are a copy, regardless of the sample size
_MIN_CORRELATION = 0.1
_MIN_STANDARD_SCORE = 5  # the correlation of n independent values has a standard deviation of 1 / sqrt(n)


def find_weight_copies(view: ModelView, tensors: Mapping[str, torch.Tensor]) -> CopyMap:
    """Find the copies of the model's weights in `tensors`, which are a member's state tensors by path."""
    if not any(tensor.ndim > 1 for tensor in tensors.values()):
        return {}
    layouts_by_signature: dict[_Signature, list[CopyMap]] = defaultdict(list)
    for layout in _iter_weight_copy_layouts(view):
        layouts_by_signature[_get_name_and_shape_set(layout, view.tensors)].append(layout)
    copies: CopyMap = {}
    matched_paths: set[str] = set()
    for paths in _group_by_prefix(tensors, math.inf):
        if not matched_paths.isdisjoint(paths.values()):
            continue
        for layout in layouts_by_signature.get(_get_name_and_shape_set(paths, tensors), ()):
            matched_paths.update(paths.values())
            candidate = {paths[relative_name]: name for relative_name, name in layout.items()}
            if _are_matrices_correlated([(tensors[path], view.tensors[name]) for path, name in candidate.items()]):
                copies.update(candidate)
                break
    return copies


def _group_by_prefix(names: Mapping[str, Any], max_depth: float) -> list[dict[str, str]]:
    """For each prefix of `names` up to `max_depth`, outermost first, map the relative names to the full names."""
    groups: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        segments = tuple(name.split("."))
        for depth in range(int(min(len(segments), max_depth + 1))):
            groups[segments[:depth]][".".join(segments[depth:])] = name
    return [groups[prefix] for prefix in sorted(groups, key=len)]


def _iter_weight_copy_layouts(view: ModelView) -> Iterator[dict[str, str]]:
    """Yield the possible layouts of a module's copy: its state_dict, or (trainable) parameters by name or index."""
    for names in _group_by_prefix(view.tensors, _MAX_MODULE_DEPTH):
        yield names
        first_names: dict[int, tuple[str, str]] = {}
        for relative_name, name in names.items():
            if isinstance(view.tensors[name], nn.Parameter):
                first_names.setdefault(id(view.tensors[name]), (relative_name, name))
        parameters = dict(first_names.values())
        trainable = {
            relative_name: name for relative_name, name in parameters.items() if view.tensors[name].requires_grad
        }
        for subset in (parameters, trainable):
            yield subset
            yield {str(index): name for index, name in enumerate(subset.values())}


def _get_name_and_shape_set(names: Mapping[str, str], tensors: Mapping[str, torch.Tensor]) -> _Signature:
    return frozenset((relative_name, tuple(tensors[name].shape)) for relative_name, name in names.items())


def _are_matrices_correlated(tensor_pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    """Whether the `(copy, model tensor)` items of `tensor_pairs` have nearly equal or correlated values.

    Only matrices are compared, since independent models have equal initial biases and norm weights.
    """
    matrix_pairs = [pair for pair in tensor_pairs if all(map(_is_comparable_matrix, pair))]
    step = max(1, len(matrix_pairs) // _SAMPLED_MATRIX_COUNT)
    sample_pairs = [_read_samples(pair) for pair in matrix_pairs[::step]]
    if not sample_pairs:
        return False
    copy_samples, model_samples = zip(*sample_pairs, strict=True)
    model_values = torch.cat(model_samples)
    if torch.dist(torch.cat(copy_samples), model_values) <= _MAX_RELATIVE_DISTANCE * model_values.norm():
        return True
    correlation = torch.cosine_similarity(_center_samples(copy_samples), _center_samples(model_samples), dim=0).item()
    return correlation > max(_MIN_CORRELATION, _MIN_STANDARD_SCORE / math.sqrt(len(model_values)))


def _is_comparable_matrix(tensor: torch.Tensor) -> bool:
    return tensor.ndim > 1 and tensor.is_floating_point() and is_dense_tensor(tensor) and not tensor.is_meta


def _read_samples(pair: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return a flat CPU sample of each tensor in `pair`. Both are empty if the tensors are sharded differently."""
    shards = [torch_private.get_local_shard(tensor) if is_distributed_tensor(tensor) else tensor for tensor in pair]
    if shards[0].shape != shards[1].shape:
        return [torch.empty(0, device="cpu")] * 2
    return [
        values.flatten().float()
        for values in device_transfer.fetch_tensors_to_host(subsample_tensor(shard.detach()) for shard in shards)
    ]


def _center_samples(samples: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([values - values.mean() for values in samples])


def plan_weight_copy_restore(
    member: Any, recorded: Mapping[str, torch.Tensor], partial_update: PartialUpdate
) -> Callable[[], None]:
    """Plan to write the `recorded` tensors, or their `rows`, into the tensors at those paths in the member's state."""
    current = dict(walk_tensors(get_member_state(member)))
    for path, values in recorded.items():
        if path not in current or current[path].shape != values.shape:
            actual = f"Its shape is now {tuple(current[path].shape)}" if path in current else "That tensor is missing"
            raise SurgeryError(
                f"The {type(member).__name__} in also=[...] contains a copy of the weights, but no longer has "
                f"{escape_control_characters(path)} with the shape {tuple(values.shape)}. {actual}.",
                "Pass it as skip= to restore the weights without it.",
            )

    def restore_copies() -> None:
        state = get_member_state(member)
        tensors = dict(walk_tensors(state))
        with torch.inference_mode():
            for path, values in recorded.items():
                _write_rows(tensors[path], values, partial_update)
        if not is_plain_dict(member):
            load_member_state(member, state)  # its state_dict may have returned copies

    return restore_copies


def _write_rows(tensor: torch.Tensor, values: torch.Tensor, partial_update: PartialUpdate) -> None:
    if partial_update.rows is None:
        device_transfer.copy_tensor_blocking(tensor, values)
        return
    rows = device_transfer.to_device(torch.as_tensor(partial_update.rows, device="cpu"), tensor.device)
    values = to_device_with_strides(values, tensor.device, tensor.dtype)
    tensor.movedim(partial_update.dim, 0)[rows] = values.movedim(partial_update.dim, 0)[rows]
