"""Matching a source to a destination when one has transformers' checkpoint layout and the other its model layout."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import NamedTuple

from ckptsurgeon.contents.components import get_component_index
from ckptsurgeon.contents.entries import TensorEntry, ValueEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.edits.selection import dequantize_weight
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.libraries.transformers_api import ModelConversions, WeightConversion
from ckptsurgeon.names.ambiguity import build_alias_conflict_error
from ckptsurgeon.names.conventions import canonicalize_name
from ckptsurgeon.names.destination import Destination
from ckptsurgeon.names.matching import NameMatching, map_to_original_names, match_names, plan_source_renames
from ckptsurgeon.tensors.lazy import LazyTensor, Shape
from ckptsurgeon.text import format_count
lazy from ckptsurgeon.contents.config.architecture import try_build_architecture
lazy from ckptsurgeon.edits.conversions.loaded_checkpoint import LoadedCheckpoint, trace_conversion
lazy from ckptsurgeon.edits.conversions.tracing import Trace

_MAX_PREFIX_SEGMENTS = 4  # as in `state_dict.model.module.backbone.`
_TENSORS_PER_UNUSED_NAME = 10  # up to one unused tensor in this many indicates another head, not another layout

type _TracedResult = tuple[Trace, str, Mapping[str, str]]
"""A converted tensor's trace, its name among the trace's results, and the source name of each of the trace's inputs."""


@dataclass
class ConvertedSource:
    """A source in which the inputs of transformers' conversions are replaced by their results."""

    index: Index
    origins: dict[str, Sequence[str]] = field(default_factory=dict)  # a new name -> the source names of its inputs
    failures: dict[str, str] = field(default_factory=dict)  # a destination name's suffix -> its conversion's error
    fused: set[str] = field(default_factory=set)  # the names that are fused from several source patterns
    traces: dict[str, _TracedResult] = field(default_factory=dict)  # by the name of each converted tensor

    def to_source_layout(self, values: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Convert `values` for converted tensors back to the source's layout."""
        results_by_trace: dict[Trace, dict[str, LazyTensor]] = {}
        source_names_by_trace = {}
        for name, data in values.items():
            trace, result_name, source_names = self.traces[name]
            results_by_trace.setdefault(trace, {})[result_name] = data
            source_names_by_trace[trace] = source_names
        source_values = {}
        for trace, results in results_by_trace.items():
            for input_name, data in trace.compute_inputs(results).items():
                source_values[source_names_by_trace[trace][input_name]] = data
        return source_values

    def get_source_names(self, names: Collection[str]) -> set[str]:
        """Return the names in the unconverted source from which `names` are derived."""
        return {origin for name in names for origin in self.origins.get(name, [name])}

    def get_conversion_error_message(self, name: str) -> str | None:
        """Return the error message of the failed conversion that would have produced `name`, if any."""
        return next((message for suffix, message in self.failures.items() if f".{name}".endswith(f".{suffix}")), None)

    def build_notes(self, used: Collection[str]) -> list[str]:
        """Return the report note on the renamed or converted tensors in `used`, or an empty list."""
        changed = [name for name in self.origins if name in used and list(self.origins[name]) != [name]]
        if not changed:
            return []
        return [
            f"{format_count(len(changed), 'tensor')} renamed or converted as transformers declares, "
            f"such as {self.origins[changed[0]][0]} for {changed[0]}"
        ]


type _ConvertedMatch = tuple[ConvertedSource, NameMatching]


def match_converted_names(
    source: Index,
    destination: Destination,
    selected: Collection[str],
    rename: Mapping[str, str] | None = None,
    *,
    swap_prefix: bool = True,
    offers_rename: bool = True,
) -> tuple[ConvertedSource, NameMatching]:
    """Run `match_names` after the conversions declared by the destination's models, or else by either config."""
    return _ConversionMatcher(source, destination, selected, rename, swap_prefix, offers_rename).find_best_match()


@dataclass
class _ConversionMatcher:
    """The candidate layouts of one `match_converted_names` call, whose arguments are the fields."""

    source: Index
    destination: Destination
    selected: Collection[str]
    rename: Mapping[str, str] | None
    swap_prefix: bool
    offers_rename: bool

    def __post_init__(self) -> None:
        self._moves = plan_source_renames(self.source, self.rename)

    def find_best_match(self) -> _ConvertedMatch:
        declared = _convert_for_destination_models(self.source, self._moves, self.destination)
        if declared:
            return self._match_renamed_source(declared)
        try:
            matching = self._match_names(self.source, self.destination, self.selected, self._moves)
        except SurgeryError:  # names may be ambiguous only because they are not yet converted
            complete_match = self._find_complete_config_match()
            if complete_match is None:
                raise
            return complete_match
        candidates = [(ConvertedSource(self.source), matching)]
        if self._should_try_configs(matching):
            candidates += self._iter_config_matches()
        return max(candidates, key=self._count_covered_names)

    def _match_names(
        self, source: Index, destination: Destination, selected: Collection[str], moves: Mapping[str, str]
    ) -> NameMatching:
        return match_names(
            source, destination, selected, moves, swap_prefix=self.swap_prefix, offers_rename=self.offers_rename
        )

    def _match_renamed_source(self, converted: ConvertedSource) -> _ConvertedMatch:
        """Match a source to which the user's renames were applied before its conversions."""
        renamed = {name: name for name, origins in converted.origins.items() if origins[0] in self._moves}
        return converted, self._match_names(converted.index, self.destination, self.selected, renamed)

    def _count_covered_names(self, candidate: _ConvertedMatch) -> int:
        """Count the selected names that are matched, or that a failed conversion accounts for."""
        converted, matching = candidate
        return sum(
            name in matching.sources or bool(converted.get_conversion_error_message(name)) for name in self.selected
        )

    def _find_complete_config_match(self) -> _ConvertedMatch | None:
        tensor_count = sum(name in self.destination.tensors for name in self.selected)
        for converted, matching in self._iter_config_matches():
            if converted.origins and self._count_covered_names((converted, matching)) >= tensor_count:
                return converted, matching
        return None

    def _should_try_configs(self, unconverted_matching: NameMatching) -> bool:
        """Return whether enough names are unmatched to build a model from a config, which takes seconds."""
        source_type = _get_model_type(self.source)
        destination_type = _get_model_type(self.destination.file)
        if not source_type and not destination_type:
            return False
        sources = unconverted_matching.sources
        if all(name in sources or name not in self.destination.tensors for name in self.selected):
            return False
        # Two checkpoints of one architecture that differ in a few names have different heads, not different layouts.
        threshold = len(self.source.tensors) // _TENSORS_PER_UNUSED_NAME if source_type == destination_type else 0
        unused_count = len(self.source.tensors) - len(set(sources.values()))
        return unused_count > threshold

    def _iter_config_matches(self) -> Iterator[_ConvertedMatch]:
        """Yield the match based on the source's config, then on the destination's. Failed matches are skipped."""
        for find_match in (self._match_by_source_config, self._match_by_destination_config):
            with suppress(SurgeryError):
                candidate = find_match()
                if candidate is not None:
                    yield candidate

    def _match_by_source_config(self) -> _ConvertedMatch | None:
        """Convert the source to the layout of its own model."""
        source = self.source
        architecture = try_build_architecture(get_component_index(source, ""))
        if not architecture or not architecture.conversions:
            return None
        original_names = map_to_original_names(source.entries, self._moves)
        tensor_names = [name for name, original in original_names.items() if original in source.tensors]
        conversions = architecture.conversions.plan_conversions(tensor_names)
        if _collect_input_names(conversions).issuperset(self._moves.values()):
            return self._match_renamed_source(_to_model_layout(source, original_names, [("", conversions)]))
        # The renames produce names that the model lacks, such as those of a single layer, so they are applied second.
        conversions = architecture.conversions.plan_conversions(source.tensors)
        converted = _to_model_layout(source, map_to_original_names(source.entries, {}), [("", conversions)])
        moves = plan_source_renames(converted.index, self.rename)
        return converted, self._match_names(converted.index, self.destination, self.selected, moves)

    def _match_by_destination_config(self) -> _ConvertedMatch | None:
        """Convert the source from the layout of the destination's model to that of the destination's file."""
        file = self.destination.file
        if not isinstance(file, Index):
            return None
        architecture = try_build_architecture(get_component_index(file, ""))
        if not architecture:
            return None
        loaded = LoadedCheckpoint(file, architecture)
        matching = self._match_names(self.source, loaded.index.as_destination(), loaded.index.tensors, self._moves)
        converted = _to_file_layout(self.source, matching.sources, loaded)
        return converted, NameMatching({name: name for name in converted.origins}, notes=matching.notes)


def _get_model_type(checkpoint: object) -> object:
    return (getattr(checkpoint, "config", None) or {}).get("model_type")


def _collect_input_names(conversions: Sequence[WeightConversion], prefix: str = "") -> set[str]:
    return {prefix + name for conversion in conversions for name in conversion.source_names}


class _PrefixCandidate(NamedTuple):
    """The source's tensors under one prefix, interpreted as a checkpoint of one of the destination's models."""

    prefix: str
    conversions: Sequence[WeightConversion]
    input_names: set[str]  # the names that the model would load, with `prefix`
    has_file_layout: bool


def _convert_for_destination_models(
    source: Index, moves: Mapping[str, str], destination: Destination
) -> ConvertedSource | None:
    """Convert `source` as the destination's transformers models would load it. None if it already has their layout."""
    is_pretrained = source.directory is not None and source.directory.is_pretrained
    if not moves and not is_pretrained and _has_same_shapes(source, destination):
        return None
    original_names = map_to_original_names(source.entries, moves)
    shapes = {name: source.shapes[original] for name, original in original_names.items() if original in source.tensors}
    candidates = []
    for candidate in _iter_prefix_candidates(shapes, destination, is_pretrained):
        if len(candidate.input_names) == len(shapes) and not candidate.has_file_layout:
            return None
        candidates.append(candidate)
    conversions_by_prefix = _assign_prefixes(candidates)
    return _to_model_layout(source, original_names, conversions_by_prefix) if conversions_by_prefix else None


def _has_same_shapes(source: Index, destination: Destination) -> bool:
    return source.shapes == {name: data.shape for name, data in destination.tensors.items()}


def _iter_prefix_candidates(
    shapes: Mapping[str, Shape], destination: Destination, is_pretrained: bool
) -> Iterator[_PrefixCandidate]:
    for model in destination.find_conversions(shapes):
        for prefix in _find_model_prefixes(shapes, model.tensor_count):
            local_shapes = {name[len(prefix) :]: shape for name, shape in shapes.items() if name.startswith(prefix)}
            conversions = model.plan_conversions(local_shapes)
            has_file_layout = any(
                _indicates_file_layout(conversion, local_shapes, model, is_pretrained) for conversion in conversions
            )
            yield _PrefixCandidate(prefix, conversions, _collect_input_names(conversions, prefix), has_file_layout)


def _assign_prefixes(candidates: Sequence[_PrefixCandidate]) -> list[tuple[str, Sequence[WeightConversion]]]:
    """Assign each name to the candidate that loads the most names. Return the candidates that need converting.

    A source may contain several models, each under its own prefix.
    """
    assigned_names: set[str] = set()
    conversions_by_prefix = []
    for candidate in sorted(candidates, key=lambda candidate: (-len(candidate.input_names), candidate.has_file_layout)):
        if assigned_names.isdisjoint(candidate.input_names):
            assigned_names |= candidate.input_names
            if candidate.has_file_layout:
                conversions_by_prefix.append((candidate.prefix, candidate.conversions))
    return conversions_by_prefix


def _indicates_file_layout(
    conversion: WeightConversion, shapes: Mapping[str, Shape], model: ModelConversions, is_pretrained: bool
) -> bool:
    """Return whether the inputs of `conversion` are in the checkpoint layout rather than the model's.

    In a `save_pretrained` directory (`is_pretrained`), they always are. In any other source, one of their names or
    shapes must differ from the model's.
    """
    if conversion.is_identity:
        return False
    model_names = {name: model.resolve_base_prefix(name) for name in conversion.source_names}
    if conversion.has_converter:
        return is_pretrained or any(
            model.get_shape(model_names[name]) != shapes[name] for name in conversion.source_names
        )
    model_name = model_names[conversion.source_names[0]]
    if canonicalize_name(model_name) == canonicalize_name(conversion.targets[0]):
        return False  # an alternative name, such as `gamma`, which alias matching handles
    return is_pretrained or model.get_shape(model_name) is None


def _find_model_prefixes(names: Collection[str], model_tensor_count: int) -> list[str]:
    """Return the prefixes that more than half of `names`, or of `model_tensor_count`, share, shortest first.

    Prefixes are needed because some renaming patterns match only at the start of a name.
    """
    name_counts = Counter(
        name[: dot.end()] for name in names for dot in islice(re.finditer(r"\.", name), _MAX_PREFIX_SEGMENTS)
    )
    threshold = min(len(names), model_tensor_count) / 2
    prefixes = [prefix for prefix, name_count in name_counts.items() if name_count > threshold]
    unnumbered_prefixes = [prefix for prefix in prefixes if not re.search(r"\.[0-9]+\.", prefix)]
    return ["", *sorted(unnumbered_prefixes, key=len)]


def _to_model_layout(
    source: Index,
    original_names: Mapping[str, str],
    conversions_by_prefix: Sequence[tuple[str, Sequence[WeightConversion]]],
) -> ConvertedSource:
    """Apply each prefix's conversions to the names under it. `original_names` maps renamed names to the source's."""
    converted = ConvertedSource(source)
    entries: dict[str, TensorEntry] = {}
    for prefix, conversions in conversions_by_prefix:
        for conversion in sorted(conversions, key=lambda conversion: not conversion.is_identity):
            try:
                results = list(_iter_converted_entries(converted, conversion, prefix, original_names))
            except SurgeryError as error:
                converted.failures.update(dict.fromkeys(conversion.targets, str(error)))
                continue
            for name, entry, origins in results:
                if name not in entries:
                    entries[name] = entry
                    converted.origins[name] = origins
                    if len(conversion.source_groups) > 1:
                        converted.fused.add(name)
                    continue
                first_origin = converted.origins[name][0]
                if original_names.get(name) != first_origin and entry.identity is not entries[name].identity:
                    raise build_alias_conflict_error(first_origin, origins[0], name, source.label)
    _replace_converted_entries(converted, original_names, entries)
    return converted


def _iter_converted_entries(
    converted: ConvertedSource, conversion: WeightConversion, prefix: str, original_names: Mapping[str, str]
) -> Iterator[tuple[str, TensorEntry, Sequence[str]]]:
    """Yield `(name, entry, source names)` for each result of `conversion` under `prefix`, and record its trace."""
    source = converted.index
    source_names = {name: original_names[prefix + name] for name in conversion.source_names}
    first_name = source_names[conversion.source_names[0]]
    target = prefix + conversion.targets[0]
    quantized = source.roles.quantized
    quantized_weights = [quantized[name] for name in source_names.values() if name in quantized]
    if not conversion.has_converter and not quantized_weights:
        yield target, source.tensors[first_name], [first_name]
    elif not conversion.has_converter and first_name.rpartition(".")[2] == target.rpartition(".")[2]:
        if first_name == quantized_weights[0].codes:  # the scales are renamed with the codes
            old_prefix = first_name[: first_name.rfind(".") + 1]
            new_prefix = target[: target.rfind(".") + 1]
            for name in quantized_weights[0].names:
                yield new_prefix + name.removeprefix(old_prefix), source.tensors[name], [name]
    else:
        values = {name: _get_dequantized_tensor(source, source_name) for name, source_name in source_names.items()}
        scale_names = [name for weight in quantized_weights for name in weight.names[1:]]
        origins = [*source_names.values(), *scale_names]
        trace = trace_conversion(conversion, values)
        for name, data in trace.results.items():
            converted.traces[prefix + name] = trace, name, source_names
            yield prefix + name, TensorEntry(data), origins


def _get_dequantized_tensor(source: Index, name: str) -> LazyTensor:
    return dequantize_weight(source, name) if name in source.roles.quantized else source.tensors[name].data


def _to_file_layout(source: Index, source_names: Mapping[str, str], loaded: LoadedCheckpoint) -> ConvertedSource:
    """Convert `source` to the layout of `loaded.file`. `source_names` maps that model's names to the source's."""
    converted = ConvertedSource(source)
    entries: dict[str, TensorEntry] = {}
    for conversion in loaded.conversions:
        tie_groups = [loaded.architecture.ties.get_group(target) for target in conversion.targets]
        origins_by_target = [[source_names[name] for name in group if name in source_names] for group in tie_groups]
        if not all(origins_by_target):
            continue
        try:
            values = [_get_dequantized_tensor(source, origins[0]) for origins in origins_by_target]
            file_values = loaded.invert_conversion(conversion, dict(zip(conversion.targets, values, strict=True)))
        except SurgeryError as error:
            converted.failures.update(dict.fromkeys(conversion.source_names, str(error)))
            continue
        entries |= {name: TensorEntry(data) for name, data in file_values.items()}
        all_origins = list(chain.from_iterable(origins_by_target))
        converted.origins |= dict.fromkeys(file_values, all_origins)
    _replace_converted_entries(converted, map_to_original_names(source.entries, {}), entries)
    return converted


def _replace_converted_entries(
    converted: ConvertedSource, original_names: Mapping[str, str], results: Mapping[str, TensorEntry]
) -> None:
    """Set the entries of `converted.index` to `results` and the source's entries that no conversion consumed."""
    source = converted.index
    consumed = converted.get_source_names(results)
    entries: dict[str, TensorEntry | ValueEntry] = dict(results)
    for name, original in original_names.items():
        if original not in consumed and name not in results:
            entries[name] = source.entries[original]
            if name != original:
                converted.origins[name] = [original]
    converted.index = replace(source, entries=entries, changes=(), unedited=None)
