"""Roles: which entries of a checkpoint are weights, buffers, optimizer state and so on.

Roles are inferred from the original checkpoint, by its structure if possible and otherwise by names. They are then
updated with the change records, so that an entry retains its role when it is renamed.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum, auto
from functools import cached_property

from ckptsurgeon.contents.changes import Change, Copied, Inserted, Recombined, Removed, Renamed
from ckptsurgeon.contents.entries import TensorEntry, ValueEntry
from ckptsurgeon.contents.layout import Layout
from ckptsurgeon.contents.saved_optimizers import find_optimizer_prefix
from ckptsurgeon.names.conventions import BUFFER_NAMES, is_optimizer_state_name, parse_lora_factor_name
from ckptsurgeon.names.quantization.weights import QuantizedWeights
from ckptsurgeon.tensors.lazy import LazyTensor


class Role(Enum):
    WEIGHT = auto()
    BUFFER = auto()
    LORA_FACTOR = auto()  # one of the two matrices of a LoRA
    PLACEHOLDER = auto()  # the empty tensor that DeepSpeed ZeRO-3 saves for a weight stored in other files
    OPTIMIZER_STATE = auto()  # an optimizer's state tensor for one weight, such as `exp_avg` or a master copy
    OPTIMIZER_COUNTER = auto()  # an optimizer's scalar that is saved as a tensor, such as a step count
    OPTIMIZER_SETTING = auto()  # an entry of an optimizer that is not a plain tensor
    CALLBACK_SCORE = auto()  # a scalar in the state of a trainer's callback


OPTIMIZER_ROLES = (Role.OPTIMIZER_STATE, Role.OPTIMIZER_COUNTER, Role.OPTIMIZER_SETTING)
TRAINING_ROLES = (*OPTIMIZER_ROLES, Role.CALLBACK_SCORE)


class Roles:
    """The role of each current name, computed on first use."""

    def __init__(
        self,
        entries: Mapping[str, TensorEntry | ValueEntry],
        layout: Layout | None,
        buffers: Collection[str] | None,
        find_quantized: Callable[[], QuantizedWeights],
        changes: Sequence[Change],
    ) -> None:
        """Store the inputs of the inference. All arguments except `changes` describe the original checkpoint.

        `buffers` is None if the buffer names are unknown.
        """
        self._entries = entries
        self._layout = layout
        self._buffers = buffers
        self._find_quantized = find_quantized
        self._changes = changes

    def __getitem__(self, name: str) -> Role:
        return self._non_weight_roles.get(name, Role.WEIGHT)

    def find_names(self, *roles: Role) -> dict[str, Role]:
        """Return the names that have one of `roles`, each with its role. Plain weights are never included."""
        return {name: role for name, role in self._non_weight_roles.items() if role in roles}

    @cached_property
    def quantized(self) -> QuantizedWeights:
        """The quantized weights. This identifies their codes and scales, which have no `Role` of their own."""
        quantized = self._find_quantized()
        if not quantized:
            return quantized
        for change in self._changes:
            if isinstance(change, Renamed):
                quantized = quantized.with_renames(change.new_names)
            elif isinstance(change, Removed):
                quantized = quantized.without_names(change.names)
            elif isinstance(change, Copied):
                quantized = quantized.with_copies(change.copies)
        return quantized

    @cached_property
    def _non_weight_roles(self) -> dict[str, Role]:
        roles = self._infer_model_roles() | self._infer_optimizer_roles()
        for change in self._changes:
            if isinstance(change, Inserted):
                roles |= Roles(change.names, None, None, QuantizedWeights, ()).find_names(*Role)
            elif roles:
                roles = _apply_change(roles, change)
        return roles

    def _infer_model_roles(self) -> dict[str, Role]:
        roles = {}
        for name, entry in self._entries.items():
            if not isinstance(entry, TensorEntry):
                continue
            data = entry.data
            if self._is_buffer(name, data):
                roles[name] = Role.BUFFER
            elif "lora" in name and parse_lora_factor_name(name):
                roles[name] = Role.LORA_FACTOR
            elif data.shape == (0,) and name.partition(".")[2] in self._sharded_parameters:
                roles[name] = Role.PLACEHOLDER
            elif not data.shape and name.startswith("callbacks."):
                roles[name] = Role.CALLBACK_SCORE
        return roles

    def _is_buffer(self, name: str, data: LazyTensor) -> bool:
        if self._buffers is not None:
            return name in self._buffers
        module, dot, leaf = name.rpartition(".")
        container = self._layout.containers.get(module + dot) if self._layout else None
        if container and container.is_module:
            return leaf in container.buffer_names
        return leaf in BUFFER_NAMES or data.dtype.kind in ("int", "bool")

    @cached_property
    def _sharded_parameters(self) -> set[str]:
        """The parameters that DeepSpeed's `param_shapes` or `frozen_param_shapes` list with a non-empty shape."""
        parameters = set()
        for name, entry in self._entries.items():
            match = re.fullmatch(r"(?:frozen_param_shapes|param_shapes\.[0-9]+)\.(.+)", name)
            if match is None:
                continue
            is_empty = isinstance(entry, ValueEntry) and getattr(entry.node, "args", None) == ((0,),)  # torch.Size([0])
            if not is_empty:
                parameters.add(match[1])
        return parameters

    def _infer_optimizer_roles(self) -> dict[str, Role]:
        """Return the roles of optimizer entries, detected by sibling `state` and `param_groups`, or else by name."""
        group_names = [name for name in self._entries if "param_groups." in name]
        matches = (re.match(r"(|.*?\.)param_groups\.", name, re.DOTALL) for name in group_names)
        optimizer_prefixes = {match[1] for match in matches if match}
        roles = {}
        for name, entry in self._entries.items():
            is_in_optimizer = optimizer_prefixes and find_optimizer_prefix(name, optimizer_prefixes) is not None
            if not is_in_optimizer and not is_optimizer_state_name(name):
                continue
            if not isinstance(entry, TensorEntry):
                roles[name] = Role.OPTIMIZER_SETTING
            elif entry.data.shape and not name.endswith(".step"):
                roles[name] = Role.OPTIMIZER_STATE
            else:
                roles[name] = Role.OPTIMIZER_COUNTER
        return roles


def _apply_change(roles: dict[str, Role], change: Change) -> dict[str, Role]:
    """Return `roles` under the names that the entries have after `change`."""
    if isinstance(change, Copied):
        return roles | {new: roles[old] for new, old in change.source_names.items() if old in roles}
    if isinstance(change, Renamed):
        return {change.new_names.get(name, name): role for name, role in roles.items()}
    if isinstance(change, Removed):
        return {name: role for name, role in roles.items() if name not in change.names}
    if isinstance(change, Recombined):
        result_roles = {result: roles[names[0]] for result, (names, _) in change.results.items() if names[0] in roles}
        inputs = change.inputs
        return {name: role for name, role in roles.items() if name not in inputs} | result_roles
    return roles
