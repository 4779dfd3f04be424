"""Pairing the names of two checkpoints as `load` does, for `diff(match=True)`."""

from collections.abc import Mapping
from dataclasses import replace

from ckptsurgeon.contents.entries import TensorEntry, ValueEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.edits.conversions.matching import match_converted_names
from ckptsurgeon.edits.dequantization.sources import decode_for_comparison
from ckptsurgeon.names.destination import Destination


def pair_tensors_by_name(source: Index, target: Index, destination: Destination) -> tuple[Index, Index]:
    """Return `source` with the names and layout of `target`, and `target`. `destination` describes `target`.

    Names that `load` would not report as missing are omitted: optional names, and tied names that the other side
    stores only once.
    """
    source_kinds, target_kinds = ({weight.kind for weight in side.roles.quantized.weights} for side in (source, target))
    if source_kinds != target_kinds:  # the names of packed codes depend on their format
        source, decoded_target = decode_for_comparison(source, target)
        if decoded_target is not target:
            target = decoded_target
            destination = target.as_destination()
    converted, matching = match_converted_names(source, destination, destination.tensors, offers_rename=False)
    source = converted.index
    entries: dict[str, TensorEntry | ValueEntry] = {}
    entries.update(_find_matched_tensors(source, target, destination, matching.sources))
    matched_identities = {entry.identity for entry in entries.values() if isinstance(entry, TensorEntry)}

    old_prefix, new_prefix = matching.swap
    for name, entry in source.entries.items():
        if isinstance(entry, ValueEntry):
            renamed = new_prefix + name.removeprefix(old_prefix) if name.startswith(old_prefix) else name
            entries.setdefault(renamed if renamed in target.entries else name, entry)
        elif entry.identity not in matched_identities:
            entries.setdefault(name, entry)

    required_entries = {
        name: entry
        for name, entry in target.entries.items()
        if name in entries or not destination.get_skip_reason(name)
    }
    return replace(source, entries=entries, changes=(), unedited=None), replace(target, entries=required_entries)


def _find_matched_tensors(
    source: Index, target: Index, destination: Destination, source_names: Mapping[str, str]
) -> dict[str, TensorEntry]:
    """Return the tensor of `source` for each name of `target` that `source_names` maps, directly or through a tie."""
    ties = destination.get_ties()
    tensors: dict[str, TensorEntry] = {}
    for name in target.tensors:
        aliases = (name, *ties.get_group(name))
        source_name = next((source_names[alias] for alias in aliases if alias in source_names), None)
        if source_name:
            tensors[name] = source.tensors[source_name]
    return tensors
