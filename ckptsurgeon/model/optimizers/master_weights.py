"""Master weights: float32 copies that an optimizer trains instead of a model's 16-bit parameters.

No library records which parameter a copy belongs to. But each parameter equals its rounded master, and a parameter
group preserves the model's order.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product, starmap
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ckptsurgeon.devices.torch_bridge import (
    fetch_subsample_bytes,
    is_dense_tensor,
    is_distributed_tensor,
    subsample_tensor,
)
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.libraries import torch_private
from ckptsurgeon.model.optimizers.wrappers import iter_parameters_with_groups
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.names.folding import format_name_list

_MASTER_ITEMSIZE = torch.float32.itemsize


class _MasterCandidate(NamedTuple):
    """A float32 tensor that an optimizer trains and that is not part of the model."""

    tensor: torch.Tensor
    group_id: int


@dataclass
class MasterWeights:
    pairs: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)  # (parameter, master weight)
    unresolved_ids: set[int] = field(default_factory=set)  # of the parameters that may have an unidentified master

    def index_by_parameter_id(self) -> dict[int, torch.Tensor]:
        """Return the master weights, by the `id` of their parameter."""
        return {id(parameter): master for parameter, master in self.pairs}

    def validate_masters_resolved(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Raise if any of `tensors` may have a master weight that was not identified."""
        names = [name for name, tensor in tensors.items() if id(tensor) in self.unresolved_ids]
        if names:
            raise SurgeryError(
                f"The optimizer trains float32 tensors outside the model instead of {format_name_list(names)}, and "
                "they cannot be paired by value. If they are master weights, the next step would undo this call.",
                "Omit optimizer=, then copy the new values into the master weights and clear their state.",
                "If they are not master weights, pass them to a SnapshotManager in also=[...].",
            )


def find_master_weights(
    view: ModelView,
    optimizers: Sequence[Optimizer],
    known: MasterWeights | None = None,
    non_master_ids: Collection[int] = (),
) -> MasterWeights:
    """Pair the model's parameters with their master weights in `optimizers`.

    Args:
        known: Earlier pairs. They apply where values no longer match, as when a parameter changed without its master.
        non_master_ids: The `id` of each trained tensor that is known not to be a master weight.
    """
    trained = {
        id(tensor): _MasterCandidate(tensor, id(group))
        for optimizer in optimizers
        for tensor, group in iter_parameters_with_groups(optimizer)
    }
    candidates = _select_master_candidates(view, trained)
    if not candidates:
        return MasterWeights()
    unpaired = {id(tensor): tensor for tensor in view.tensors.values() if _may_have_master(tensor, trained)}
    masters = MasterWeights()

    def add_pairs(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        for parameter, master in pairs:
            if id(parameter) in unpaired and id(master) in candidates:
                masters.pairs.append((parameter, master))
                del unpaired[id(parameter)]
                del candidates[id(master)]

    add_pairs(_pair_masters_by_value(_select_trainable_parameters(unpaired.values()), candidates.values()))
    add_pairs(_pair_masters_by_value(unpaired.values(), candidates.values()))  # parameters that were frozen later
    if known:
        add_pairs(known.pairs)

    trainable = _select_trainable_parameters(unpaired.values())
    remaining = [candidate.tensor for key, candidate in candidates.items() if key not in non_master_ids]
    if any(starmap(_may_be_master_of, product(remaining, trainable))):
        masters.unresolved_ids = set(map(id, trainable))
    return masters


def _select_master_candidates(view: ModelView, trained: Mapping[int, _MasterCandidate]) -> dict[int, _MasterCandidate]:
    if not trained:
        return {}
    model_ids = set(map(id, view.tensors.values()))
    return {
        key: candidate
        for key, candidate in trained.items()
        if key not in model_ids and candidate.tensor.dtype is torch.float32
    }


def _select_trainable_parameters(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameter for parameter in parameters if parameter.requires_grad]


def _may_have_master(tensor: torch.Tensor, trained_ids: Container[int]) -> bool:
    """Whether `tensor` is a low-precision parameter with values, which no optimizer trains directly."""
    is_low_precision = (
        isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and tensor.itemsize < _MASTER_ITEMSIZE
    )
    return is_low_precision and id(tensor) not in trained_ids and is_dense_tensor(tensor) and not tensor.is_meta


def _may_be_master_of(tensor: torch.Tensor, parameter: torch.Tensor) -> bool:
    """Whether `tensor` has the shape of `parameter`, or is a flat buffer that could contain it."""
    return tensor.shape == parameter.shape or (tensor.ndim == 1 and tensor.numel() > parameter.numel())


def _pair_masters_by_value(
    parameters: Collection[torch.Tensor], candidates: Collection[_MasterCandidate]
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Pair `parameters` with the `candidates` whose sampled values are equal after rounding.

    Equal parameters are paired in order, if their candidates are in one parameter group.
    """
    if not candidates:
        return []
    parameters_by_key = defaultdict(list)
    keys = _compute_sample_keys((parameter, parameter.dtype) for parameter in parameters)
    for parameter, key in zip(parameters, keys, strict=True):
        parameters_by_key[key].append(parameter)
    candidates_by_key = defaultdict(list)
    for dtype in {parameter.dtype for parameter in parameters}:
        keys = _compute_sample_keys((candidate.tensor, dtype) for candidate in candidates)
        for candidate, key in zip(candidates, keys, strict=True):
            candidates_by_key[key].append(candidate)

    pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
    for key, equal_parameters in parameters_by_key.items():
        matches = candidates_by_key[key]
        if len(matches) == len(equal_parameters) and len({match.group_id for match in matches}) == 1:
            pairs += zip(equal_parameters, (match.tensor for match in matches), strict=True)
    return pairs


def _compute_sample_keys(tensors: Iterable[tuple[torch.Tensor, torch.dtype]]) -> list[tuple[object, ...]]:
    """Return a key for each `(tensor, dtype)` in `tensors`: the dtype, the shape, and a sample rounded to it."""
    signatures = []
    samples = []
    for tensor, dtype in tensors:
        local = torch_private.get_local_shard(tensor) if is_distributed_tensor(tensor) else tensor
        signatures.append((dtype, tensor.shape))
        samples.append(subsample_tensor(local.detach()).to(dtype).nan_to_num())
    return [
        (*signature, array.tobytes())
        for signature, array in zip(signatures, fetch_subsample_bytes(samples), strict=True)
    ]
