"""Comparing an input of `merge`, `average` or `copy` with the edited checkpoint: configs, tokens and tensor names."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from enum import Enum, auto
from itertools import chain
from typing import NamedTuple

from ckptsurgeon.contents.components import get_component_index, list_components
from ckptsurgeon.contents.directory import Component
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.input_mismatch import InputMismatch
from ckptsurgeon.contents.report import Report
from ckptsurgeon.contents.roles import Role
from ckptsurgeon.edits.value_transfer.planning import TransferPlan
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.segments import is_number, iter_prefixes
lazy from ckptsurgeon.contents.tokenizer import (
    BINARY_VOCABULARY_FILE,
    has_readable_vocabulary,
    has_same_vocabulary_files,
)
lazy from ckptsurgeon.edits.merging.config_differences import ConfigComparison
lazy from ckptsurgeon.edits.vocabulary.row_edits import RowEdits
lazy from ckptsurgeon.edits.vocabulary.token_tensors import has_token_tensor_name


class InputKind(Enum):
    """How much of an input has to agree with the edited checkpoint."""

    PEER = auto()  # another model of a merge: all of it
    BASE = auto()  # the base of a merge, which may have another head
    DONOR = auto()  # the source of a copy, which may also have another depth


class ComponentPair(NamedTuple):
    """A model of the edited checkpoint, the input's model that supplies its values, and their names."""

    destination: Component
    source: Component
    names: list[str]


def pair_components(index: Index, transfer: TransferPlan) -> list[ComponentPair]:
    destination_parts = {part.prefix: part for part in list_components(index)}
    source_parts = {part.prefix: part for part in list_components(transfer.original_source)}
    names_by_prefixes: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in transfer.report.written:
        source_name = transfer.matching.sources.get(name)
        if source_name is not None:
            key = _find_component_prefix(name, destination_parts), _find_component_prefix(source_name, source_parts)
            names_by_prefixes[key].append(name)
    return [
        ComponentPair(destination_parts[destination], source_parts[source], names)
        for (destination, source), names in names_by_prefixes.items()
        if destination in destination_parts and source in source_parts
    ]


def record_input_mismatch(index: Index, transfer: TransferPlan, selected: Collection[str], kind: InputKind) -> Index:
    """Return `index` with an `InputMismatch` if the source of `transfer` describes another model. A save raises it."""
    source = transfer.original_source
    config_differences: dict[str, str] = {}
    other_differences: list[str] = []
    notes = []
    for pair in pair_components(index, transfer) if index.directory or index.config else ():
        comparison = _build_config_comparison(index, transfer, pair, kind)
        if comparison:
            prefix = pair.destination.prefix
            config_differences |= {prefix + key: prefix + text for key, text in comparison.find_differences().items()}
            uncompared = comparison.list_uncompared_keys()
            if uncompared:
                notes.append(
                    f"only one of the configs of {index.label} and {source.label} has {format_name_list(uncompared)}"
                )
        other_differences += _iter_tokenizer_differences(index, source, pair)
    surplus = _list_surplus_weights(index, transfer, selected, kind)
    if surplus:
        other_differences.append(f"only {source.label} has {format_name_list(surplus)}")

    # An input that is itself an unsaved merge has not been validated yet.
    records = [change for change in source.changes if isinstance(change, InputMismatch)]
    if config_differences or other_differences:
        records.append(InputMismatch(index.label, source.label, config_differences, other_differences))
    index = index.with_changes(*records) if records else index
    return index.with_report(Report(notes=notes)) if notes else index


def _find_component_prefix(name: str, parts: Collection[str]) -> str:
    prefix = name.partition(".")[0] + "."
    return prefix if prefix in parts else ""


def _build_config_comparison(
    index: Index, transfer: TransferPlan, pair: ComponentPair, kind: InputKind
) -> ConfigComparison | None:
    """Return None unless both sides have model configs that differ. Adapters' ranks are reconciled, not compared."""
    destination = get_component_index(index, pair.destination.prefix)
    source = get_component_index(transfer.original_source, pair.source.prefix)
    configs = [{**(model.config or {}), "_name_or_path": None} for model in (destination, source)]
    if not destination.config or not source.config or any("peft_type" in config for config in configs):
        return None
    if configs[0] == configs[1]:  # the usual case, which skips the import and the compilation of the key patterns
        return None
    names = {name.removeprefix(pair.destination.prefix) for name in pair.names}
    is_fully_selected = all(name in names for name, entry in destination.tensors.items() if entry.data.dtype.is_inexact)
    # Edits of the layers are propagated to a config only when it is saved.
    has_current_configs = all(model.shapes == model.original.shapes for model in (index, transfer.original_source))
    return ConfigComparison(
        destination,
        source,
        names,
        compares_depth=kind is not InputKind.DONOR and is_fully_selected and has_current_configs,
        compares_class=not transfer.matching.moves,  # with `rename`, the user ports the weights to another class
        has_resized_tensors=_has_resized_tensors(index, transfer),
    )


def _has_resized_tensors(index: Index, transfer: TransferPlan) -> bool:
    source_shapes = transfer.source.shapes
    return any(
        source_shapes[source_name] != index.shapes[name]
        for name, source_name in transfer.matching.sources.items()
        if name in transfer.values
    )


def _iter_tokenizer_differences(index: Index, source: Index, pair: ComponentPair) -> Iterator[str]:
    """Yield a description of each binary vocabulary that differs, unless the rows could be aligned by token."""
    if not index.directory or not source.directory:
        return
    model = RowEdits(index, pair.destination)
    first = model.tokenizer_files
    second = RowEdits(source, pair.source).tokenizer_files
    if has_readable_vocabulary(first) and has_readable_vocabulary(second):
        return
    for name in filter(BINARY_VOCABULARY_FILE.fullmatch, first.keys() & second.keys()):
        is_equal = has_same_vocabulary_files({name: first[name]}, {name: second[name]})
        if not is_equal and any(map(model.may_have_token_rows, pair.names)):
            yield f"the tokenizers differ in {name}, and aligning their rows requires a tokenizer.json for each"


def _list_surplus_weights(
    index: Index, transfer: TransferPlan, selected: Collection[str], kind: InputKind
) -> list[str]:
    """Return the unmatched source weights whose module is otherwise fully selected."""
    surplus = [name for name in transfer.get_unmatched_shapes() if name.startswith(transfer.matching.swap.source)]
    surplus = [name for name in surplus if _is_independent_weight(transfer, name)]
    if not surplus:
        return []
    source_names = transfer.matching.sources.values()
    modules = _collect_prefixes(source_names)
    partial_modules = _find_partly_selected_modules(index, transfer, selected)
    layers = {source_name[: source_name.rfind(".") + 1] for source_name in source_names}
    lost_names = []
    for name in _exclude_training_state(surplus, transfer):
        module = next(prefix for prefix in iter_prefixes(name) if prefix in modules)
        if module not in partial_modules and _requires_matching_weight(name, module, layers, transfer, kind):
            lost_names.append(name)
    return lost_names


def _collect_prefixes(names: Iterable[str]) -> set[str]:
    return set(chain.from_iterable(map(iter_prefixes, names)))


def _find_partly_selected_modules(index: Index, transfer: TransferPlan, selected: Collection[str]) -> set[str]:
    """Return the prefixes of the source's modules that have a matched tensor which is not selected."""
    sources = transfer.matching.sources
    modules = _collect_prefixes(source_name for name, source_name in sources.items() if name not in selected)
    if any(name not in selected for name in index.tensors):
        modules |= {"", transfer.matching.swap.source}
    return modules


def _exclude_training_state(names: Iterable[str], transfer: TransferPlan) -> list[str]:
    """Return the `names` that belong to the model, and not to other entries of its checkpoint."""
    locations = transfer.original_source.layout.locations if transfer.original_source.layout else {}
    containers = {locations[name][0] for name in transfer.matching.sources.values() if name in locations}
    return [
        name
        for name in names
        if name not in locations or _is_model_container(locations[name][0], containers, transfer.original_source)
    ]


def _requires_matching_weight(
    name: str, module: str, layers: Collection[str], transfer: TransferPlan, kind: InputKind
) -> bool:
    """Return whether an input of `kind` must not have the extra weight `name` in the matched `module`.

    `layers` are the prefixes of the source's modules that directly contain a matched tensor.
    """
    is_extra_layer = is_number(name.removeprefix(module).partition(".")[0])
    if is_extra_layer:
        return kind is not InputKind.DONOR
    local_module = module.removeprefix(transfer.matching.swap.source)
    is_in_layer = bool(local_module) and (module in layers or any(map(is_number, local_module.split("."))))
    return kind is InputKind.PEER or is_in_layer


def _is_model_container(container_prefix: str, matched_containers: Collection[str], source: Index) -> bool:
    """Return whether `container_prefix` is a matched state_dict or a submodule, rather than training state."""
    container = source.layout.containers.get(container_prefix) if source.layout else None
    return container_prefix in matched_containers or (container is not None and container.is_module)


def _is_independent_weight(transfer: TransferPlan, name: str) -> bool:
    """Return whether `name` is a weight, rather than a buffer, training state, a scale or an alias of a used tensor."""
    source = transfer.source
    entry = source.tensors[name]
    shape = entry.data.shape
    if transfer.original_source.roles[name] is not Role.WEIGHT or not entry.data.dtype.is_inexact or not shape:
        return False
    is_causal_mask = name.endswith("bias") and len(shape) == 4  # as in GPT-2
    if name in transfer.original_source.roles.quantized or is_causal_mask:
        return False
    if entry.tie and any(source.tensors[other].tie is entry.tie for other in transfer.used_source_names):
        return False
    is_tied_by_config = source.config is not None and source.config.get("tie_word_embeddings", True)
    return not (is_tied_by_config and has_token_tensor_name(name))
