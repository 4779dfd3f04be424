"""The layers and renumber commands, which reorder, repeat, remove and renumber the layers of a numbered list."""

import reprlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, count, takewhile
from typing import Any, NamedTuple

from ckptsurgeon import limits
from ckptsurgeon.contents.changes import LayersRepeated
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.edits.names.container_moves import copy_containers
from ckptsurgeon.edits.names.duplicate import copy_entries
from ckptsurgeon.edits.names.keep_drop import remove_entries
from ckptsurgeon.edits.names.rename import rename_entries
from ckptsurgeon.edits.selection import find_implicitly_matched_state, find_matched_paths
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.segments import is_number

type NumberedLayers = dict[int, list[str]]
"""The entry names of each layer in one list, by layer number."""


class _LayerPlan(NamedTuple):
    """The renames and copies of a reordering. A layer is renamed to its first new index, and copied to the rest."""

    moves: dict[str, str]  # old name -> new name
    copies: list[dict[str, str]]  # for each index that repeats a layer: renamed source -> new name
    names_by_list: dict[str, list[str]]  # list prefix -> its new names, in order


def renumber_layers(index: Index, selector: str) -> Index:
    """Number the layers below each path that `selector` matches 0, 1, 2 and so on, in their current order."""
    moves: dict[str, str] = {}
    for parent, layer_list in _find_layer_lists(index, selector).items():
        for new_number, old_number in enumerate(sorted(layer_list)):
            if new_number != old_number:
                moves |= {name: _with_layer_number(name, parent, new_number) for name in layer_list[old_number]}
    if not moves:
        return index.with_report(Report(notes=[f"the layers of {selector} are already numbered consecutively from 0"]))
    return rename_entries(index, moves)


def reorder_layers(index: Index, selector: str, order: Sequence[range]) -> Index:
    """Below each path that `selector` matches, build a new list from the old layers whose numbers are in `order`."""
    layer_lists = _find_layer_lists(index, selector)
    orders = {parent: _resolve_order(index, parent, layer_list, order) for parent, layer_list in layer_lists.items()}
    plan = _plan_layer_reordering(layer_lists, orders)
    parents = _map_names_to_lists(layer_lists)
    dropped_names = dict.fromkeys(name for name in parents if name not in plan.moves)
    renamed = rename_entries(remove_entries(index, dropped_names), plan.moves)
    shared_names = {plan.moves[name] for name in _find_shared_tensors(index, parents) if name in plan.moves}
    entries = {**renamed.entries, **copy_entries(renamed, plan.copies, shared_names)}
    return renamed.with_changes(
        LayersRepeated(plan.copies),
        entries={name: entries[name] for name in _order_layer_entry_names(renamed.entries, plan.names_by_list)},
        layout=copy_containers(renamed, plan.copies),
        module_versions=_reorder_module_versions(index.module_versions, orders),
    )


def _plan_layer_reordering(
    layer_lists: Mapping[str, NumberedLayers], orders: Mapping[str, Sequence[int]]
) -> _LayerPlan:
    moves: dict[str, str] = {}
    copies_by_number: dict[int, dict[str, str]] = defaultdict(dict)
    names_by_list: dict[str, list[str]] = defaultdict(list)
    for parent, layer_list in layer_lists.items():
        for new_number, old_number in enumerate(orders[parent]):
            new_names = {name: _with_layer_number(name, parent, new_number) for name in layer_list.get(old_number, ())}
            names_by_list[parent] += new_names.values()
            if moves.keys().isdisjoint(new_names):
                moves |= new_names
            else:
                copies_by_number[new_number] |= {moves[old]: new for old, new in new_names.items()}
    return _LayerPlan(moves, list(copies_by_number.values()), names_by_list)


def _map_names_to_lists(layer_lists: Mapping[str, NumberedLayers]) -> dict[str, str]:
    """Map the name of each entry in `layer_lists` to the prefix of its list."""
    return {name: parent for parent, layer_list in layer_lists.items() for name in chain(*layer_list.values())}


def _order_layer_entry_names(names: Collection[str], names_by_list: Mapping[str, list[str]]) -> list[str]:
    """Return `names` with the members of each list replaced by its new names, at the index of its first member."""
    parents = {name: parent for parent, list_names in names_by_list.items() for name in list_names}
    pending_lists = dict(names_by_list)
    ordered = []
    for name in names:
        if name in parents:
            ordered += pending_lists.pop(parents[name], [])
        else:
            ordered.append(name)
    return ordered


def _find_shared_tensors(index: Index, parents: Mapping[str, str]) -> set[str]:
    """Return the tensors that a layer shares with other modules, and that its repeats therefore share too.

    `parents` maps each name to check to the prefix of its list. The same layer under another path, as in an EMA wrapper
    that refers to the model, is not treated as another module.
    """
    ties = index.find_ties(parents)
    shared = set()
    for name, parent in parents.items():
        suffix = "." + name.removeprefix(parent)
        layer_prefix = parent + suffix.split(".")[1] + "."
        if not all(alias.startswith(layer_prefix) or f".{alias}".endswith(suffix) for alias in ties.get_group(name)):
            shared.add(name)
    return shared


def _find_layer_lists(index: Index, selector: str) -> dict[str, NumberedLayers]:
    """Return the layers below each path that `selector` matches, by the prefix of that path."""
    parents = {f"{path}." if path else "" for path in find_matched_paths(index.names, selector)}
    locations = {}
    for name in index.entries:
        location = _locate_layer(name, parents)
        if location is not None:
            locations[name] = location
    implicit_state = find_implicitly_matched_state(index, locations.keys())
    layer_lists: dict[str, NumberedLayers] = defaultdict(lambda: defaultdict(list))
    for name, (parent, number) in locations.items():
        if name not in implicit_state:
            layer_lists[parent][number].append(name)
    if not layer_lists:
        split_paths = (path.rpartition(".") for path in index.names.paths)
        list_paths = dict.fromkeys(parent for parent, _, key in split_paths if is_number(key))
        advice = f"There are numbered layers in {format_name_list(list_paths)}." if list_paths else ""
        raise SurgeryError(f"{escape_control_characters(selector)} has no numbered layers in {index.label}.", advice)
    return layer_lists


def _locate_layer(name: str, parents: Collection[str]) -> tuple[str, int] | None:
    """Return the prefix in `parents` of the list that contains `name`, and the layer number, or None."""
    parent = ""
    for segment in name.split("."):
        if parent in parents and is_number(segment):
            return parent, int(segment)
        parent += segment + "."
    return None


def _with_layer_number(name: str, parent: str, number: int) -> str:
    _, dot, suffix = name[len(parent) :].partition(".")
    return f"{parent}{number}{dot}{suffix}"


def _resolve_order(index: Index, parent: str, layer_list: NumberedLayers, order: Sequence[range]) -> list[int]:
    """Validate `order` for the list at `parent`, and return the old number of each new layer."""
    existing_numbers = layer_list.keys() | _find_tensorless_layers(index, parent)
    sorted_numbers = sorted(existing_numbers)
    list_label = escape_control_characters(parent[:-1]) or index.label
    # An adapter uses the layer numbers of its base model, and need not adapt every layer.
    is_adapter = "peft_type" in (index.config or {})
    numbers = []
    for number in chain(*order):
        if is_adapter and number < 0:
            raise SurgeryError(
                f"{index.label} is an adapter, which does not record its base model's layer count, "
                f"so the order cannot contain the negative index {number}.",
                "Use non-negative layer numbers, starting at 0.",
            )
        if not (number in existing_numbers or is_adapter or -len(sorted_numbers) <= number < 0):
            layer_names = format_name_list(f"{parent}{existing}" for existing in sorted_numbers)
            raise SurgeryError(
                f"{list_label} has no layer {number}: its {len(sorted_numbers)} layers are {layer_names}."
            )
        numbers.append(sorted_numbers[number] if number < 0 else number)
        limits.validate_limit(len(numbers), limits.MAX_CONFIG_COUNT, "layers", "The order")
    if layer_list.keys().isdisjoint(numbers):
        raise SurgeryError(f"The order {reprlib.repr(numbers)} selects no layer of {list_label} that has tensors.")
    return numbers


def _find_tensorless_layers(index: Index, parent: str) -> set[int]:
    """Return the numbers of layers without tensors, such as activations, which a torch file's versions still list."""
    numbers = takewhile(lambda number: f"{parent}{number}." in index.module_versions, count())
    return {number for number in numbers if f"{parent}{number}" not in index.original.names.paths}


def _reorder_module_versions(versions: Mapping[str, Any], orders: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """Return the module `versions`, with each layer's versions moved to its new numbers in `orders`."""
    versions_by_layer: dict[tuple[str, int] | None, dict[str, Any]] = defaultdict(dict)
    for prefix, version in versions.items():
        versions_by_layer[_locate_layer(prefix, orders)][prefix] = version
    reordered = versions_by_layer[None]  # the modules outside the lists
    for parent, order in orders.items():
        for new_number, old_number in enumerate(order):
            for prefix, version in versions_by_layer[parent, old_number].items():
                reordered[_with_layer_number(prefix, parent, new_number)] = version
    return reordered
