"""Pairing the tensors of a fine-tune with those of its base, under the names of the model that peft will wrap."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptsurgeon.contents.components import list_components
from ckptsurgeon.contents.config.architecture import Architecture, build_architecture
from ckptsurgeon.contents.container_lookup import find_container_prefix
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.roles import Role
from ckptsurgeon.contents.tie_inference import TieFinder
from ckptsurgeon.edits.conversions.loaded_checkpoint import LoadedCheckpoint, trace_conversion
from ckptsurgeon.edits.merging.config_differences import get_model_class
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_step
from ckptsurgeon.names.conventions import remove_wrapper_segments
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.matching import match_names
from ckptsurgeon.names.segments import NUMBER_SEGMENT
from ckptsurgeon.names.selectors import Selection
from ckptsurgeon.names.ties import Ties
from ckptsurgeon.tensors.lazy import LazyTensor, Shape

_PASS_BASE = "Pass the checkpoint that it was fine-tuned from as the base."


@dataclass
class FineTunePair:
    """A fine-tune and its base. All names are those of the model, and each name of a tie is listed."""

    tuned_file: Index
    base_file: Index
    tuned: Mapping[str, LazyTensor]
    base: Mapping[str, LazyTensor]
    selected: Collection[str]
    ties: Ties  # of the base
    architecture: Architecture | None  # the base with the fine-tune's head; None if no library can build it
    unused: list[str]  # the stored names of the fine-tune that its model ignores


def pair_with_base(tuned: Index, base: Index, base_model: Any, selection: Selection) -> FineTunePair:
    """Pair `tuned` with `base`, or raise if no adapter can turn one into the other.

    Args:
        base_model: The `nn.Module` that `base` was opened from, or None.
        selection: The stored names of `tuned` whose changes the adapter includes.
    """
    for index in (tuned, base):
        _validate_single_model(index)
    architecture = _build_base_architecture(tuned, base) if base_model is None else Architecture(base_model)
    if architecture is None:
        pair = _pair_stored_tensors(tuned, base, selection)
    else:
        pair = _pair_loaded_tensors(tuned, base, selection, architecture)
    _validate_same_layers(pair)
    _validate_same_shapes(pair)
    return pair


def _validate_single_model(index: Index) -> None:
    index.roles.quantized.validate_unquantized_names(index.tensors, index.label)
    if "peft_type" in (index.config or {}) or index.roles.find_names(Role.LORA_FACTOR):
        raise SurgeryError(
            f"{index.label} contains an adapter, but extract-lora compares two full models.",
            f"To lower the rank of an adapter, use {format_step('resize', 'config.r', 8)}. Otherwise merge it first.",
        )
    directories = [component.directory for component in list_components(index) if component.directory]
    if directories:
        raise SurgeryError(
            f"{index.label} contains several models, but an adapter belongs to one.",
            f"Pass one model of each input, such as {escape_control_characters(directories[0])}.",
        )


def _build_base_architecture(tuned: Index, base: Index) -> Architecture | None:
    """Build the model as the adapter's user will load it: with the base's config and the fine-tune's class."""
    if not tuned.config or not base.config:
        return build_architecture(tuned if tuned.config else base)
    tuned_class = get_model_class(tuned.config)
    base_class = get_model_class(base.config)
    if tuned_class != base_class:
        raise SurgeryError(
            f"{tuned.label} is a model of type {tuned_class!r:.80}, but {base.label} has type {base_class!r:.80}.",
            _PASS_BASE,
        )
    class_setting = {key: value for key, value in tuned.config.items() if key == "architectures"}
    return build_architecture(replace(base, config={**base.config, **class_setting}))


def _pair_stored_tensors(tuned: Index, base: Index, selection: Selection) -> FineTunePair:
    """Pair two checkpoints without a model, whose names are then assumed to be the fine-tune's."""
    containers = [find_container_prefix(tuned, name) for name in tuned.tensors]
    if any(containers):
        container = max(dict.fromkeys(filter(None, containers)), key=containers.count)[:-1]
        raise SurgeryError(
            f"{tuned.label} stores tensors inside {escape_control_characters(container)}, "
            "so their names are not those of a model.",
            f"Select the model first, as with {format_step('extract', container)}.",
        )
    matching = match_names(base, tuned.as_destination(), tuned.tensors, {}, offers_rename=False)
    model_names = {base_name: remove_wrapper_segments(name) for name, base_name in matching.sources.items()}
    likely_ties = TieFinder(base, includes_ambiguous=True).find_tie_groups(base.tensors, base.tensors)
    base_ties = [*likely_ties, *base.find_ties().groups]
    selection.validate_no_split_ties(tuned.find_ties())
    return FineTunePair(
        tuned,
        base,
        tuned={remove_wrapper_segments(name): entry.data for name, entry in tuned.tensors.items()},
        base={model_names.get(name, name): entry.data for name, entry in base.tensors.items()},
        selected=set(map(remove_wrapper_segments, selection.selected)),
        ties=Ties.from_groups([model_names[name] for name in group if name in model_names] for group in base_ties),
        architecture=None,
        unused=[],
    )


def _pair_loaded_tensors(tuned: Index, base: Index, selection: Selection, architecture: Architecture) -> FineTunePair:
    """Pair two checkpoints as their library loads them: renamed, fused and tied."""
    own_architecture = build_architecture(tuned)
    loaded_tuned = _load_checkpoint(tuned, own_architecture or architecture)
    loaded_base = _load_checkpoint(base, architecture)
    loaded_names = {name for conversion in loaded_tuned.conversions for name in conversion.source_names}
    unused = [name for name in tuned.tensors if name not in loaded_names]
    unknown_names = [name for name in loaded_tuned.index.tensors if name not in architecture.shapes]
    if own_architecture is None:  # only its own config can show that the fine-tune does not use a tensor
        unknown_names += [name for name in unused if name in selection.selected and name not in base.tensors]
    if unknown_names:
        raise SurgeryError(
            f"{tuned.label} has {format_name_list(unknown_names)}, "
            f"which the {architecture.name} of {base.label} lacks.",
            _PASS_BASE,
            "" if own_architecture else "If only the head is new, pass the fine-tune's directory.",
        )
    return FineTunePair(
        tuned,
        base,
        tuned={name: entry.data for name, entry in loaded_tuned.index.tensors.items()},
        base={name: entry.data for name, entry in loaded_base.index.tensors.items()},
        selected=_select_model_names(loaded_tuned, selection),
        ties=architecture.ties,
        architecture=architecture,
        unused=unused,
    )


def _load_checkpoint(index: Index, architecture: Architecture) -> LoadedCheckpoint:
    """Return `index` in the layout of `architecture`. A failed conversion raises, instead of giving placeholders."""
    loaded = LoadedCheckpoint(index, architecture)
    tensors = {name: entry.data for name, entry in index.tensors.items()}
    for conversion in loaded.conversions:
        if conversion.has_converter:
            trace_conversion(conversion, tensors)
    return loaded


def _select_model_names(loaded: LoadedCheckpoint, selection: Selection) -> set[str]:
    """Return the model's names for the selected stored names, with their ties."""
    ties = loaded.index.find_ties()
    selection.validate_no_split_ties(loaded.file.find_ties())
    names: set[str] = set()
    for conversion in loaded.conversions:
        omitted_names = [name for name in conversion.source_names if name not in selection.selected]
        if not omitted_names:
            names.update(alias for target in conversion.targets for alias in ties.get_group(target))
        elif len(omitted_names) < len(conversion.source_names):
            raise SurgeryError(
                f"The selection omits {format_name_list(omitted_names)}, "
                f"which transformers fuses with selected tensors into {format_name_list(conversion.targets)}.",
                "Select all of those tensors or none.",
            )
    return names


def _validate_same_layers(pair: FineTunePair) -> None:
    """Raise unless the two models differ at most in their heads."""
    if pair.tuned.keys().isdisjoint(pair.base):
        raise SurgeryError(
            f"{pair.tuned_file.label} and {pair.base_file.label} have no tensor name in common.", _PASS_BASE
        )
    for index, names, other_index, other_names in (
        (pair.tuned_file, pair.tuned, pair.base_file, pair.base),
        (pair.base_file, pair.base, pair.tuned_file, pair.tuned),
    ):
        extra_names = _find_extra_layers(names, other_names)
        if extra_names:
            raise SurgeryError(
                f"{index.label} has {format_name_list(extra_names)}, which {other_index.label} lacks, "
                "and an adapter cannot add or remove layers.",
                _PASS_BASE,
            )


def _find_extra_layers(names: Iterable[str], other_names: Collection[str]) -> list[str]:
    """Return the `names` that `other_names` contain only with other layer numbers."""
    patterns = {NUMBER_SEGMENT.sub("*", name) for name in other_names}
    return [name for name in names if name not in other_names and NUMBER_SEGMENT.sub("*", name) in patterns]


def _validate_same_shapes(pair: FineTunePair) -> None:
    """Raise unless the shapes differ at most in their row counts, as for a new vocabulary or new labels."""
    for name, data in pair.tuned.items():
        base_shape = pair.base[name].shape if name in pair.base else data.shape
        if not _has_same_row_shape(data.shape, base_shape):
            raise SurgeryError(
                f"{escape_control_characters(name)} has shape {data.shape} in {pair.tuned_file.label}, "
                f"but {base_shape} in {pair.base_file.label}.",
                _PASS_BASE,
            )


def _has_same_row_shape(first: Shape, second: Shape) -> bool:
    if first[:1] == second[:1] == (1,):  # a bias may have the shape (1, tokens)
        return _has_same_row_shape(first[1:], second[1:])
    return len(first) == len(second) and first[1:] == second[1:]
