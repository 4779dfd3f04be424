"""The proxy tensors that init code receives instead of a model's tensors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ckptsurgeon.devices.torch_bridge import OwnedTensor, TorchTensor, as_lazy_tensor
from ckptsurgeon.devices.write_executor import materialize_tensor, write_tensors
from ckptsurgeon.libraries import transformers_api
from ckptsurgeon.model.structure.computed_weights import ComputedWeight
from ckptsurgeon.model.structure.view import get_tensor_owner
from ckptsurgeon.model.writes.destination import ModelDestination
from ckptsurgeon.names.conventions import canonicalize_name
from ckptsurgeon.tensors.blocks import LocalShard
from ckptsurgeon.tensors.checksums import validate_readable
from ckptsurgeon.tensors.geometry import build_block_slices
from ckptsurgeon.tensors.lazy import LazyTensor


@dataclass(eq=False)
class TensorProxy:
    """The scratch tensor that init code receives instead of one real tensor, under all the names of its tie."""

    names: Sequence[str]
    current: LazyTensor  # the real tensor's values; a `LocalShard` if this rank has only a shard
    is_parameter: bool
    requires_grad: bool
    is_selected: bool
    starts_as_nan: bool  # NaN identifies the elements that no code writes
    attributes: Mapping[str, Any] = field(default_factory=dict)  # the real tensor's attributes, such as `_no_reinit`
    computed_weight: ComputedWeight | None = None  # set if the proxy represents a pruned or parametrized weight
    result: LazyTensor | None = None  # this rank's shard of the written values
    was_rejected: bool = False  # a result was discarded, since the constructor's values may differ from it
    tensor: torch.Tensor = field(init=False)  # the object that the code receives
    memory: torch.Tensor = field(init=False)  # the original memory of `tensor`, even if the code assigns to `.data`

    @property
    def shard_slices(self) -> tuple[slice, ...]:
        """The slices of this rank's shard within the full tensor. Empty if the tensor is not sharded."""
        return (
            build_block_slices(self.current.offsets, self.current.local.shape)
            if isinstance(self.current, LocalShard)
            else ()
        )

    @property
    def local_values(self) -> LazyTensor:
        return self.current.local if isinstance(self.current, LocalShard) else self.current

    @property
    def has_values(self) -> bool:
        return not (isinstance(self.local_values, TorchTensor) and self.local_values.tensor.is_meta)

    @property
    def was_written(self) -> bool:
        return self.result is not None or self.was_rejected

    def is_in_adapter(self, adapter: str) -> bool:
        return any(adapter in name.split(".") for name in self.names)

    def copy_values_to(self, memory: torch.Tensor) -> None:
        """Fill `memory` with an earlier call's result, or else with the current values.

        Elements that are unknown, or that must start as NaN, are set to NaN (or to 0 in a dtype without it).
        """
        is_known = self.result is not None or (self.has_values and not self.starts_as_nan)
        if self.shard_slices or not is_known:
            memory.fill_(torch.nan if self.current.dtype.is_inexact else 0)
        if self.result is not None and self.result.tensor is None:
            # The code may copy these values, so they must not be sampled again later, as on another device.
            self.result = OwnedTensor(materialize_tensor(self.result))
        if is_known and self.local_values.size:
            values = self.result or self.local_values
            validate_readable([values])
            write_tensors([(memory[self.shard_slices], values)])


def create_proxies(
    destination: ModelDestination, weights: Sequence[ComputedWeight], selected: Collection[str], *, for_methods: bool
) -> list[TensorProxy]:
    """Create a proxy for each computed weight and each tensor of `destination`.

    Args:
        destination: The model.
        weights: The model's computed weights.
        selected: The names of the tensors to be reinitialised.
        for_methods: Whether the code is the model's init methods, which must write every selected parameter in full.
    """
    proxies = [_create_weight_proxy(destination, weight, selected, for_methods) for weight in weights]
    stored_names = {name for weight in weights for name in weight.stored_names}
    ties = destination.get_ties()
    late_tied_names = _find_late_tied_names(destination) if ties and for_methods else set()
    for name, tensor in destination.state.items():
        names = ties.get_group(name)
        if name != names[0] or name in destination.uninitialized or name in destination.quantized:
            continue
        is_parameter = isinstance(tensor, nn.Parameter)
        is_selected = name in selected and not stored_names.issuperset(names)
        attributes = dict(vars(tensor))
        attributes.pop(transformers_api.INITIALIZED_FLAG, None)
        for group in _split_tie(names, late_tied_names, destination.view.modules):
            proxy = TensorProxy(
                group,
                destination.tensors[name],
                is_parameter=is_parameter,
                requires_grad=tensor.requires_grad,
                is_selected=is_selected,
                starts_as_nan=is_selected and for_methods and is_parameter,
                attributes=attributes,
            )
            proxies.append(proxy)
    return proxies


def _create_weight_proxy(
    destination: ModelDestination, weight: ComputedWeight, selected: Collection[str], for_methods: bool
) -> TensorProxy:
    with torch.no_grad():
        values = as_lazy_tensor(weight.get_plain_weight())
    is_selected = any(name in selected and destination.is_parameter(name) for name in weight.stored_names)
    return TensorProxy(
        [weight.name],
        values,
        is_parameter=True,
        requires_grad=True,
        is_selected=is_selected,
        starts_as_nan=is_selected and for_methods,
        computed_weight=weight,
    )


def _find_late_tied_names(destination: ModelDestination) -> set[str]:
    """Return the canonical names that transformers ties to another tensor after the init methods have run."""
    return {canonicalize_name(name) for name, _ in transformers_api.collect_declared_ties(destination.view.modules)}


def _split_tie(
    names: Sequence[str], late_tied_names: Collection[str], modules: Mapping[str, nn.Module]
) -> list[Sequence[str]]:
    """Group the `names` of a tie as they are during initialisation. The last group that is written takes precedence.

    transformers ties after initialisation, so the head's values must not overwrite the embedding's.
    """
    if len(names) == 1:
        return [names]
    owner_ids = {
        id(get_tensor_owner(name, modules)[0]) for name in names if canonicalize_name(name) not in late_tied_names
    }
    late_names = [name for name in names if id(get_tensor_owner(name, modules)[0]) not in owner_ids]
    if not owner_ids or not late_names:
        return [names]
    return [late_names, [name for name in names if name not in late_names]]
