"""Converting a transformers checkpoint to its model's state_dict layout, for formats whose loaders convert nothing."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import Any

from ckptsurgeon.contents.changes import ConfigSet, Copied
from ckptsurgeon.contents.config.architecture import try_build_architecture
from ckptsurgeon.contents.entries import TensorEntry, TieMarker
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.edits.conversions.loaded_checkpoint import trace_conversion
from ckptsurgeon.libraries.transformers_api import WeightConversion
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.propagation.config.stage import propagate_to_configs


def convert_to_model_layout(index: Index) -> Index:
    """Return `index` with transformers' conversions applied, and with the tied names that `save_pretrained` omitted.

    A prefix that edits added to all names is preserved. Any other name that edits created is left unchanged.
    """
    if not (index.directory and index.directory.is_pretrained):
        return index
    architecture = try_build_architecture(index.original)
    if not architecture:
        return index
    prefix = _find_added_prefix(index)
    if index.has_change(Copied):  # added layers have the same layout as the existing ones
        architecture = try_build_architecture(propagate_to_configs(index, keep_config=True)) or architecture
        saved_names = [name.removeprefix(prefix) for name in index.tensors if name.startswith(prefix)]
    else:
        saved_names = [name for name in index.original.tensors if prefix + name in index.tensors]
    entries = _convert_entries(index, architecture.plan_loading(saved_names), prefix)
    _add_tied_entries(entries, architecture.ties.groups, index.original.tensors, prefix)
    new_names = [name for name in entries if name not in index.entries]
    if not new_names:
        return index
    # Such a format stores no optimizer or config, so the earlier changes no longer need to be propagated.
    changes = [change for change in index.changes if isinstance(change, ConfigSet)]
    report = Report(notes=[f"added {format_name_list(new_names)} to match the model's state_dict"])
    return replace(index, entries=entries, changes=changes, unedited=None).with_report(report)


def extract_model_state_dict(index: Index) -> Index:
    """Return the state_dict of the model that transformers loads from `index`. Any other checkpoint is unchanged."""
    is_pretrained = index.directory and index.directory.is_pretrained
    architecture = try_build_architecture(index.original) if is_pretrained else None
    if not architecture:
        return index
    converted = convert_to_model_layout(index)
    ignored_names = index.original.tensors.keys() - architecture.find_loaded_names(index.original.tensors)
    entries = {name: entry for name, entry in converted.entries.items() if name not in ignored_names}
    report = Report(removed=[name for name in converted.entries if name in ignored_names])
    state_dict = replace(converted, entries=entries, directory=None, config=None, changes=(), unedited=None)
    return state_dict.with_report(report)


def _find_added_prefix(index: Index) -> str:
    """Return the prefix that the edits of `index` added to the most names. It may be empty."""
    prefix_counts = Counter[str]()
    for name in index.tensors:
        original_name = index.lineages[name].original_name
        if original_name and name.endswith(original_name):
            prefix_counts[name.removesuffix(original_name)] += 1
    return max(prefix_counts, key=prefix_counts.__getitem__, default="")


def _convert_entries(index: Index, conversions: Iterable[WeightConversion], prefix: str) -> dict[str, Any]:
    """Return the entries of `index`, with the inputs of `conversions` under `prefix` replaced by their results."""
    entries = dict(index.entries)
    for conversion in conversions:
        if conversion.is_identity:
            continue
        index.roles.quantized.validate_unquantized_names(
            [prefix + name for name in conversion.source_names], index.label
        )
        trace = trace_conversion(
            conversion, {name: index.tensors[prefix + name].data for name in conversion.source_names}
        )
        for name in conversion.source_names:
            del entries[prefix + name]
        entries |= {prefix + name: TensorEntry(data) for name, data in trace.results.items()}
    return entries


def _add_tied_entries(
    entries: dict[str, Any], tie_groups: Iterable[Sequence[str]], opened_names: Container[str], prefix: str
) -> None:
    """Add the missing names of each of `tie_groups` that has exactly one name in `entries`."""
    for group in tie_groups:
        if sum(name in opened_names for name in group) > 1:
            continue  # the checkpoint stored several names, so a missing one was dropped intentionally
        names = [prefix + name for name in group]
        stored = [entries[name] for name in names if isinstance(entries.get(name), TensorEntry)]
        if len(stored) == 1:
            entries |= dict.fromkeys(names, TensorEntry(stored[0].data, TieMarker()))
