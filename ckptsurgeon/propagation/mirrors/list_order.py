"""Maintains the order of a list mirror, so that it matches the order of its model's parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ckptsurgeon.contents.changes import Recombined, Renamed
from ckptsurgeon.contents.index import Index
from ckptsurgeon.edits.names.rename import rename_entries
from ckptsurgeon.names.segments import is_number
from ckptsurgeon.propagation.mirrors.history import EditHistory, MirrorComparison
lazy from ckptsurgeon.propagation.optimizer.parameters import list_stored_parameters, sort_parameters_in_model_order


def find_reordered_sources(comparison: MirrorComparison) -> list[str]:
    """Find the sources whose list items would have the wrong index. Empty if a step has renumbered the list."""
    history = comparison.history
    mirror = comparison.mirror
    if mirror.pattern is not None or not comparison.pairs:
        return []
    for item in comparison.pairs.values():
        if list(map(_list_numeric_segments, history.index.get_derived_names(item))) != [_list_numeric_segments(item)]:
            return []
    return [
        name
        for name in find_moved_parameters(history, comparison.source_prefix, list(mirror.pairs))
        if name not in mirror.pairs or not history.is_name_excluded(name, mirror.pairs[name], from_values=False)
    ]


def find_moved_parameters(history: EditHistory, prefix: str, sources: Sequence[str]) -> list[str]:
    """Find the tensors below `prefix` that were inserted, removed, repeated or reordered relative to `sources`."""
    index = history.index
    inserted = [name for name in history.inserted_tensors if name.startswith(prefix)]
    recounted = []
    for source in sources:
        outputs = [output for output in history.index.get_derived_names(source) if output.startswith(prefix)]
        if len(outputs) != 1 or index.lineages[outputs[0]].inputs:
            recounted.append(source)
    if inserted or recounted or not index.has_change(Renamed, Recombined):
        return inserted + recounted
    return _find_reordered_parameters(index, prefix, sources)


def _find_reordered_parameters(index: Index, prefix: str, sources: Sequence[str]) -> list[str]:
    source_set = set(sources)
    old_order = [
        parameter.name for parameter in list_stored_parameters(index.original).items if parameter.name in source_set
    ]
    origins = (index.lineages[name].original_name for name in _list_parameters(index) if name.startswith(prefix))
    new_order = [origin for origin in origins if origin in source_set]
    return [old for old, new in zip(old_order, new_order, strict=False) if old != new]


def find_rebuildable_list(comparison: MirrorComparison) -> str | None:
    """Return the current prefix of the mirror, if it is a complete list of tensors and its new order is known."""
    history = comparison.history
    index = history.index
    pairs = comparison.mirror.pairs
    # Nothing records where a model lists an inserted or a duplicated weight.
    has_new_weights = any(
        index.lineages[name].is_new for name in index.tensors if name.startswith(comparison.source_prefix)
    )
    parameters = {parameter.name for parameter in list_stored_parameters(index.original).items}
    if has_new_weights or not index.original.has_saved_order or not parameters.issuperset(pairs):
        return None
    has_unpaired_sources = any(
        history.index.get_derived_names(source) for source in pairs if source not in comparison.pairs
    )
    if has_unpaired_sources or any(map(history.count_reshapes, pairs.values())):
        return None
    return _find_list_prefix(index, [history.index.get_derived_names(item)[0] for item in comparison.pairs.values()])


def _find_list_prefix(index: Index, items: Sequence[str]) -> str | None:
    """Return the prefix of `items` if they are all the entries of one list."""
    prefix = items[0][: items[0].rfind(".") + 1]
    is_numbered = all(is_number(item.removeprefix(prefix)) for item in items)
    is_complete_list = set(items) == {name for name in index.entries if name.startswith(prefix)}
    return prefix if is_numbered and is_complete_list else None


def renumber_list(index: Index, prefix: str, targets: Mapping[str, str]) -> Index:
    """Number the list below `prefix` in the model's order. `targets` has the item of each parameter."""
    items = [targets[name] for name in _list_parameters(index) if name in targets]
    new_names = [f"{prefix}{number}" for number in range(len(items))]
    index = rename_entries(index, dict(zip(items, new_names, strict=True)))
    remaining = iter(new_names)
    order = [next(remaining) if name.startswith(prefix) else name for name in index.entries]
    return replace(index, entries={name: index.entries[name] for name in order})


def _list_parameters(index: Index) -> list[str]:
    before = list_stored_parameters(index.original).items
    return [
        parameter.name
        for parameter in sort_parameters_in_model_order(before, list_stored_parameters(index).items, index)
    ]


def _list_numeric_segments(name: str) -> list[str]:
    return list(filter(is_number, name.split(".")))
