"""Finds the `state_dict`s of torch optimizers among a checkpoint's entries, by their structure."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ckptsurgeon.contents.entries import TensorEntry, ValueEntry
from ckptsurgeon.contents.pickle_nodes import describe_node
from ckptsurgeon.names.segments import iter_prefixes

type StateKey = int | str
"""A parameter's key in an optimizer's state: its index, its `id` in old versions of torch, or its name."""

_SECTION = re.compile(r"(?:^|(?<=\.))(?:state|param_groups|defaults)(?=\.|$)")  # pickled optimizers add `defaults`
_GROUP_PARAMS = re.compile(r"(|.*\.)param_groups\.([0-9]{1,9})\.params", re.DOTALL)
_FLAT_GROUP = re.compile(r"(|.*?\.)param_groups\.(?![0-9]+\.lr$)(.+)\.lr", re.DOTALL)


class ParameterGroup(NamedTuple):
    prefix: str  # the prefix of the group's entries, such as `optimizer.param_groups.0.`
    keys: Sequence[StateKey]
    names: Sequence[str] | None  # the group's `param_names`, or `keys` if they are strings


class SavedOptimizer(NamedTuple):
    prefix: str  # the common prefix of `state` and `param_groups`
    groups: Sequence[ParameterGroup]
    # Each parameter's state entries, such as `exp_avg`. They may be empty.
    state: Mapping[StateKey, Mapping[str, TensorEntry | ValueEntry]]
    # Whether each parameter stores a copy of its group's settings under its name (`flatten_optimizer_state_dict`)
    is_flat: bool = False
    weight_copy_keys: Collection[str] = ()  # the state keys whose values were detected as copies of the weights

    @property
    def anchor_name(self) -> str:
        """The name of an entry that exists as long as the optimizer does."""
        return self.groups[0].prefix + ("lr" if self.is_flat else "params")

    def get_state_prefix(self, key: StateKey) -> str:
        return f"{self.prefix}state.{key}."


def find_optimizers(entries: Mapping[str, TensorEntry | ValueEntry]) -> list[SavedOptimizer]:
    groups = _find_parameter_groups(entries)
    flat_groups = _find_flat_groups(entries, groups)
    optimizers = []
    states_by_prefix: dict[str, dict[str, TensorEntry | ValueEntry]] = {}
    for prefix, optimizer_groups in (groups | flat_groups).items():
        state: dict[StateKey, dict[str, TensorEntry | ValueEntry]] = {
            key: {} for group in optimizer_groups for key in group.keys
        }
        optimizer = SavedOptimizer(prefix, optimizer_groups, state, is_flat=prefix in flat_groups)
        optimizers.append(optimizer)
        states_by_prefix |= {optimizer.get_state_prefix(key): parameter_state for key, parameter_state in state.items()}
    for prefix, state_entries in group_entries_by_prefix(states_by_prefix, entries, "state.").items():
        states_by_prefix[prefix].update(state_entries)
    return optimizers


def group_entries_by_prefix(
    group_prefixes: Iterable[str], entries: Mapping[str, TensorEntry | ValueEntry], section: str
) -> dict[str, dict[str, TensorEntry | ValueEntry]]:
    """Return the entries below each of `group_prefixes`, keyed by their names relative to that prefix.

    `section` must be a substring of every prefix. It is used to skip unrelated names quickly.
    """
    groups: dict[str, dict[str, TensorEntry | ValueEntry]] = {prefix: {} for prefix in group_prefixes}
    if not groups:
        return groups
    for name, entry in entries.items():
        if section in name:
            prefix = next((candidate for candidate in iter_prefixes(name) if candidate in groups), "")
            if prefix:
                groups[prefix][name[len(prefix) :]] = entry
    return groups


def _find_parameter_groups(entries: Mapping[str, TensorEntry | ValueEntry]) -> dict[str, list[ParameterGroup]]:
    """Return the groups of each optimizer that has `param_groups.N.params` lists, by the optimizer's prefix."""
    groups: dict[str, list[ParameterGroup]] = defaultdict(list)
    for name in [name for name in entries if name.endswith(".params")]:
        match = _GROUP_PARAMS.fullmatch(name)
        if match is None:
            continue
        keys = _get_typed_sequence(entries[name], (int, str))
        if keys is None:
            continue
        prefix = name.removesuffix("params")
        names = _get_typed_sequence(entries.get(f"{prefix}param_names"), (str,)) or _get_typed_sequence(
            entries[name], (str,)
        )
        has_all_names = len(names or ()) == len(keys)
        groups[match[1]].append(ParameterGroup(prefix, keys, names if has_all_names else None))
    return groups


def _find_flat_groups(
    entries: Mapping[str, TensorEntry | ValueEntry], excluded_prefixes: Collection[str]
) -> dict[str, list[ParameterGroup]]:
    """Return the groups of each flattened optimizer, by its prefix. Parameters with equal settings form a group."""
    parameters = {}  # prefix of a parameter's settings -> (optimizer prefix, parameter name)
    for name in [name for name in entries if name.endswith(".lr")]:
        match = _FLAT_GROUP.fullmatch(name)
        if match and match[1] not in excluded_prefixes:
            parameters[name.removesuffix("lr")] = (match[1], match[2])
    settings = group_entries_by_prefix(parameters, entries, "param_groups.")
    groups: dict[str, list[ParameterGroup]] = defaultdict(list)
    names_by_group: dict[Hashable, list[str]] = {}
    for prefix, (optimizer_prefix, name) in parameters.items():
        values = frozenset(
            (key, describe_node(getattr(entry, "node", entry))) for key, entry in settings[prefix].items()
        )
        names = names_by_group.setdefault((optimizer_prefix, values), [])
        if not names:
            groups[optimizer_prefix].append(ParameterGroup(prefix, names, names))
        names.append(name)
    return groups


def _get_typed_sequence(entry: TensorEntry | ValueEntry | None, item_types: tuple[type, ...]) -> Sequence[Any] | None:
    """Return the list or tuple in `entry` if all its items have one of `item_types`, and otherwise None."""
    node = getattr(entry, "node", None)
    return node if isinstance(node, (list, tuple)) and all(type(item) in item_types for item in node) else None


def find_optimizer_prefix(name: str, optimizers: Collection[str]) -> str | None:
    """Return the prefix in `optimizers` whose state or groups contain the entry `name`, or None."""
    if not optimizers:
        return None
    for match in _SECTION.finditer(name):
        prefix = name[: match.start()]
        if prefix in optimizers:
            return prefix
    return None
