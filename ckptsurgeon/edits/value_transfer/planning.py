"""Finds and validates a source value for each tensor of a destination, for `load`, `copy`, `restore` and `merge`.

This module handles missing tensors and ties. `mismatch_resolution` handles shapes that differ.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import get_args

from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.devices.equality import has_same_bytes
from ckptsurgeon.edits.conversions.matching import ConvertedSource, match_converted_names
from ckptsurgeon.edits.dequantization.sources import decode_source
from ckptsurgeon.edits.selection import dequantize_weight, with_quantization_groups
from ckptsurgeon.edits.value_transfer.mismatch_resolution import MismatchResolver
from ckptsurgeon.edits.value_transfer.options import (
    LoadOptions,
    MismatchPolicy,
    MissingPolicy,
    PolicyTable,
)
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option, issue_warning
from ckptsurgeon.names.ambiguity import AmbiguousPrefixError, format_renames
from ckptsurgeon.names.destination import Destination
from ckptsurgeon.names.folding import format_name_list, suggest_selector
from ckptsurgeon.names.matching import NameMatching
from ckptsurgeon.names.quantization.weights import is_quant_state
from ckptsurgeon.names.selectors import Selection
from ckptsurgeon.names.suggestions.typos import find_similar_names
from ckptsurgeon.numerics.casting import cast_lazy_tensor, validate_cast_dtypes
from ckptsurgeon.tensors.lazy import LazyTensor, Shape
lazy from ckptsurgeon.edits.value_transfer.auto_rename import AutoRenamer, format_auto_rename, format_doubts
lazy from ckptsurgeon.edits.value_transfer.missing_advice import MissingAdvice
lazy from ckptsurgeon.edits.value_transfer.rename_advice import RenameAdvice, RenameSuggestion

# An ambiguous prefix is a coincidence if it matches at most this fraction of the names that rename rules match.
_MAX_COINCIDENTAL_FRACTION = 0.75

type RowAligner = Callable[[TransferPlan, str, str, LazyTensor], LazyTensor]
"""Takes the plan, a destination name, its source name and that source's value. Returns the value to transfer."""


def plan_transfer(
    source: Index,
    destination: Destination,
    selection: Selection,
    options: LoadOptions | None = None,
    *,
    swap_prefix: bool = True,
    narrow: Callable[[TransferPlan, Selection], Selection] | None = None,
    custom_load: Callable[[TransferPlan], None] | None = None,
    align_rows: RowAligner | None = None,
) -> TransferPlan:
    """Find the source's value for each selected tensor of the destination. Nothing is read or written yet.

    Args:
        source: The checkpoint that provides the values.
        destination: The model or checkpoint that will receive them.
        selection: The destination's names to fill.
        options: The user's options, or None if the calling command accepts no such options.
        swap_prefix: Whether to match names that differ by a common prefix, such as `module.`.
        narrow: Called once the names are matched. It may return a smaller selection.
        custom_load: Called before missing tensors are checked. It may load values itself, including missing ones.
        align_rows: Called for each source value, before its shape is compared.
    """
    source = decode_source(source, destination)
    doubts: Sequence[str] | None = None
    if options and options.rename == "auto":
        converted_source, matching, doubts = AutoRenamer(source, destination, selection.selected).match_names()
    else:
        converted_source, matching = _match_by_rules(source, destination, selection.selected, options, swap_prefix)
    plan = TransferPlan(source, converted_source, destination, matching, options, doubts, align_rows)
    destination.adapt_to_source(matching.sources, lambda name: plan.source.tensors[name].data.shape)
    if narrow:
        selection = narrow(plan, selection)
    plan.collect_values(with_quantization_groups(destination.quantized, selection))
    if custom_load:
        custom_load(plan)
    plan.finalize_report()
    return plan


def _match_by_rules(
    source: Index, destination: Destination, selected: Collection[str], options: LoadOptions | None, swap_prefix: bool
) -> tuple[ConvertedSource, NameMatching]:
    rules = options.user_rules if options else None
    try:
        return match_converted_names(
            source, destination, selected, rules, swap_prefix=swap_prefix, offers_rename=bool(options)
        )
    except AmbiguousPrefixError as error:
        if options:
            _validate_no_better_rename_rules(RenameAdvice(source, destination, selected, rules or {}), error)
        raise


def _validate_no_better_rename_rules(advice: RenameAdvice, ambiguity: AmbiguousPrefixError) -> None:
    """Raise an error that suggests rename rules, if they match far more names than the prefixes of `ambiguity`."""
    suggestion = advice.suggest_rules(None)
    if suggestion and ambiguity.matched_count <= _MAX_COINCIDENTAL_FRACTION * len(suggestion.matched):
        raise SurgeryError(
            f"The names of {advice.source.label} do not match those of {advice.destination.names.label}.",
            advice.describe_suggestion(suggestion),
        ) from None


@dataclass
class TransferPlan:
    """The plan of a transfer: a value for each selected tensor of the destination, or the reason for skipping it."""

    original_source: Index  # the source as the caller passed it
    converted_source: ConvertedSource  # `original_source`, in the layout of the destination
    destination: Destination
    matching: NameMatching
    options: LoadOptions | None
    doubts: Sequence[str] | None = None  # under rename="auto", descriptions of the unpaired names
    align_rows: RowAligner | None = None

    values: dict[str, LazyTensor] = field(default_factory=dict)  # in the source's dtype; a tie is under its first name
    report: Report = field(default_factory=Report)
    used_source_names: set[str] = field(default_factory=set)  # names in the source
    missing_names: list[str] = field(default_factory=list)  # names in the destination

    def __post_init__(self) -> None:
        self.source = self.converted_source.index
        options = self.options or LoadOptions()
        names = self.destination.names
        self._missing_policies = PolicyTable("on_missing", options.on_missing, get_args(MissingPolicy), names)
        mismatch_policies = PolicyTable(
            "on_mismatch", options.on_mismatch, get_args(MismatchPolicy), names, accepts_function=True
        )
        self._resolver = MismatchResolver(
            self.original_source, self.converted_source, self.destination, self.options, mismatch_policies, self.report
        )
        self._selected_names: Collection[str] = ()
        self.report.notes += self.matching.notes

    def collect_values(self, selection: Selection) -> None:
        """Add each selected tensor to `values`, to `missing_names`, or to the report's `skipped`."""
        tensors = self.destination.tensors
        ties = self.destination.get_ties([*selection.selected, *selection.excluded])
        selection.validate_no_split_ties(ties)
        self._selected_names = selection.selected
        has_quantized = bool(self.destination.quantized or self.source.roles.quantized)
        handled_names: set[str] = set()
        for name in selection.selected:
            if name not in tensors or name in handled_names:
                continue
            if name in ties:
                group = ties[name]
                handled_names.update(group)
                source_name = self._find_tie_source(group, selection)
            else:
                group = [name]
                source_name = self.matching.sources.get(name)
            if source_name is None:
                self.missing_names += [alias for alias in group if alias in selection.selected]
            else:
                self._collect_value(name, group, source_name, has_quantized)
        self._resolver.finish_adaptation(self.values, self.matching.sources)

    def _collect_value(self, name: str, group: Sequence[str], source_name: str, has_quantized: bool) -> None:
        """Add the value of `source_name` for `name` and its tie `group`. `has_quantized` enables slower checks."""
        target = self.destination.tensors[name]
        data = self._get_codes_or_values(name, source_name) if has_quantized else self.source.tensors[source_name].data
        if self.align_rows and (data.shape == target.shape or not self._resolver.requires_stored_rows(group)):
            data = self.align_rows(self, group[0], source_name, data)
        value: LazyTensor | None = data
        if data.shape != target.shape and not (has_quantized and is_quant_state(name)):
            value = self._resolver.adapt_shape(group, source_name, data, self.destination.accepts_any_shape(name))
        elif self._resolver.may_adapt_equal_shapes and self._resolver.needs_adaptation(group, source_name, data):
            value = self._resolver.adapt_shape(group, source_name, data, any_shape=False)
        if value is None:
            return
        if value.dtype is not target.dtype:
            validate_cast_dtypes(value.dtype, target.dtype, name)
        self.values[group[0]] = value
        self.used_source_names.add(source_name)
        self.report.written += group

    def _get_codes_or_values(self, name: str, source_name: str) -> LazyTensor:
        """Return the source tensor for `name`. Codes are dequantized unless they can be copied with their scales."""
        data = self.source.tensors[source_name].data
        target = self.destination.tensors[name]
        source_weight = self.source.roles.quantized.get(source_name)
        if source_weight and source_name == source_weight.codes:
            can_copy_codes = data.dtype is target.dtype and self._matched_source_names.issuperset(source_weight.scales)
            if not can_copy_codes:
                data = dequantize_weight(self.source, source_name)
                self.used_source_names.update(source_weight.names)
        weight = self.destination.quantized.get(name)
        if weight is None:
            return data
        has_wrong_dtype = name == weight.codes and data.dtype is not target.dtype
        has_wrong_shape = data.shape != target.shape and not is_quant_state(name)
        if has_wrong_dtype or has_wrong_shape:
            raise SurgeryError(
                f"{escape_control_characters(name)} in {self.destination.names.label} is quantized as {weight.kind}, "
                f"but {self.source.label} stores it as {data.dtype} {data.shape}, not {target.dtype} {target.shape}.",
                "Load the values into the unquantized model, then quantize it.",
            )
        return data

    @cached_property
    def _matched_source_names(self) -> set[str]:
        return set(self.matching.sources.values())

    def _find_tie_source(self, group: Sequence[str], selection: Selection) -> str | None:
        """Return the source name that fills the tie `group`, if any. Raises if the source has two different values."""
        sources = self.matching.sources
        candidates = [sources[name] for name in group if name in sources and name in selection.selected]
        if not candidates:
            candidates = [sources[name] for name in group if name in sources]
        if not candidates:
            return None
        first_name, *alias_names = candidates
        first = self.source.tensors[first_name]
        for alias_name in alias_names:
            alias = self.source.tensors[alias_name]
            if first.identity is not alias.identity and not has_same_bytes(first.data, alias.data):
                raise SurgeryError(
                    f"{format_name_list(group)} are tied in {self.destination.names.label}, "
                    f"but {self.source.label} has "
                    f"different values in {escape_control_characters(first_name)} and "
                    f"{escape_control_characters(alias_name)}.",
                    "Drop one of these two tensors from the source, "
                    f"or use {format_option('exclude', suggest_selector(group, self.destination.tensors))}.",
                )
        self.used_source_names.update(alias_names)
        return first_name

    def finalize_report(self) -> None:
        """Apply `on_missing` to the remaining missing tensors, warn of likely mistakes, and complete the report."""
        used_names = self.converted_source.get_source_names(self.used_source_names)
        self.report.unused = [name for name in self.original_source.tensors if name not in used_names]
        self.report.notes += self.converted_source.build_notes(self.used_source_names)
        optional_reasons = {name: self.destination.get_skip_reason(name) for name in self.missing_names}
        required_names = [name for name, reason in optional_reasons.items() if reason is None]
        self._validate_missing_names(required_names)
        for name, reason in optional_reasons.items():
            self.report.skipped[name] = (
                reason or self.converted_source.get_conversion_error_message(name) or "not in the source"
            )
        if not self.report.written:
            reason = next(iter(self.report.skipped.values()), "no tensor is selected")
            skipped = f"{format_name_list(self.report.skipped)} skipped ({reason})" if self.report.skipped else reason
            raise SurgeryError(f"Nothing would be written to {self.destination.names.label}: {skipped}.")
        unmatched_shapes = self.get_unmatched_shapes()
        if any("lora_A." in name for name in unmatched_shapes) and any(
            "base_layer." in name for name in self.used_source_names
        ):
            self._add_warning(
                f"In {self.source.label}, the LoRA matrices are unused, so the loaded weights omit its fine-tuning. "
                "Merge it first."
            )
        self._warn_of_possible_rename(required_names, unmatched_shapes)

    def _validate_missing_names(self, names: Sequence[str]) -> None:
        """Raise unless all missing `names` may be skipped."""
        for name in names:
            weight = self.destination.quantized.get(name)
            if weight is None:
                continue
            # Skipping a scale would combine new codes with the old scale, and vice versa.
            group = (weight.codes, *weight.scales)
            if name in group and any(member in self.values for member in group):
                raise self._build_missing_error([name], may_skip=False)
        unskippable = [name for name in names if self._missing_policies[name] == "error" or not self.report.written]
        if unskippable:
            raise self._build_missing_error(unskippable, may_skip=True)

    def _warn_of_possible_rename(self, skipped_names: Sequence[str], unmatched_shapes: Mapping[str, Shape]) -> None:
        """Warn if one of the missing `skipped_names` has one of the source's `unmatched_shapes`."""
        tensors = self.destination.tensors
        unmatched_by_shape = defaultdict(list)
        for name, shape in unmatched_shapes.items():
            unmatched_by_shape[shape].append(name)
        shape_matches = [name for name in skipped_names if tensors[name].shape in unmatched_by_shape]
        if not shape_matches:
            return
        name = shape_matches[0]
        candidate = find_similar_names(name, unmatched_by_shape[tensors[name].shape], 1)[0]
        suggestion = self._suggest_renames(shape_matches)
        rules = suggestion.argument if suggestion else format_renames([(candidate, name)])
        self._add_warning(f"{name} is skipped, but the unused {candidate} has the same shape. Did you mean {rules}?")

    def _add_warning(self, message: str) -> None:
        self.report.notes.append(message)
        issue_warning(message)

    def get_unmatched_shapes(self) -> dict[str, Shape]:
        """Return the shapes of the unused source tensors that match no tensor of the destination, selected or not."""
        if not self.report.unused:
            return {}
        accounted_names = self.used_source_names.union(self.matching.sources.values())
        return {name: shape for name, shape in self.source.shapes.items() if name not in accounted_names}

    @cached_property
    def _rename_advice(self) -> RenameAdvice:
        user_rules = self.options.user_rules if self.options else None
        return RenameAdvice(self.original_source, self.destination, self._selected_names, user_rules or {})

    def _suggest_renames(self, names: Collection[str]) -> RenameSuggestion | None:
        """Return rename rules that match at least one of `names` to a source tensor, or None."""
        # The rules apply to the source's own names, not to the names that a conversion produced.
        origins = self.converted_source.origins
        sources = {
            name: origins.get(source_name, [source_name])[0] for name, source_name in self.matching.sources.items()
        }
        suggestion = self._rename_advice.suggest_rules(replace(self.matching, sources=sources))
        return suggestion if suggestion and any(name in suggestion.matched for name in names) else None

    def _build_missing_error(self, names: Sequence[str], *, may_skip: bool) -> SurgeryError:
        advice = MissingAdvice(
            names,
            self.converted_source,
            self.destination,
            self.matching.swap,
            self.get_unmatched_shapes(),
            describe_renames=self._describe_renames if self.options else None,
            has_written_tensors=bool(self.report.written),
            may_skip=may_skip,
        )
        return advice.build_error()

    def _describe_renames(self, names: Collection[str]) -> str | None:
        if self.doubts:
            return "\n".join([f"{format_auto_rename()} leaves these doubts:", *format_doubts(self.doubts)])
        suggestion = self._suggest_renames(names)
        return self._rename_advice.describe_suggestion(suggestion) if suggestion else None

    def convert_value_dtypes(self) -> dict[str, LazyTensor]:
        """Return `values`, each converted to the dtype of its destination tensor."""
        return {
            name: cast_lazy_tensor(data, self.destination.tensors[name].dtype, name)
            for name, data in self.values.items()
        }
