"""Builds the error for destination tensors that have no value in the source, with the likely cause and a remedy."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from ckptsurgeon.contents.entries import DISTRIBUTED_KIND, ValueEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.edits.conversions.matching import ConvertedSource
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option, is_command_line
from ckptsurgeon.names.ambiguity import format_renames
from ckptsurgeon.names.destination import Destination
from ckptsurgeon.names.folding import format_name_list, suggest_selector
from ckptsurgeon.names.prefix_swaps import PrefixSwap
from ckptsurgeon.names.suggestions.typos import find_similar_names
from ckptsurgeon.tensors.lazy import Shape
from ckptsurgeon.text import format_count


@dataclass
class MissingAdvice:
    names: Sequence[str]  # the missing tensors of the destination
    converted_source: ConvertedSource
    destination: Destination
    prefix_swap: PrefixSwap  # the swap that name matching applied
    unmatched_shapes: Mapping[str, Shape]  # the source tensors that match no tensor of the destination
    # Returns advice on rename rules that fill some of the names. None if the caller has no options to suggest.
    describe_renames: Callable[[Collection[str]], str | None] | None
    has_written_tensors: bool  # whether any other tensor has a value
    may_skip: bool  # false for a part of a quantized weight

    @property
    def _source(self) -> Index:
        return self.converted_source.index

    def build_error(self) -> SurgeryError:
        summary = (
            f"{self._source.label} has no value for {format_count(len(self.names), 'tensor')} of "
            f"{self.destination.names.label}: {format_name_list(self.names)}."
        )
        for name in self.names:
            known_cause = self.converted_source.get_conversion_error_message(
                name
            ) or self.destination.get_missing_tensor_advice(name)
            if known_cause:
                return SurgeryError(summary, known_cause)

        value = self._find_non_tensor_entry()
        cause = self._describe_non_tensor_entry(value) if value else self._describe_other_encoding()
        if value and value.tensor_kind == DISTRIBUTED_KIND:
            advice = "The file contains only one rank's shard. Pass the directory with the files of all ranks."
            return SurgeryError(summary, cause, advice)

        renames = self.describe_renames(self.names) if self.describe_renames and not cause else None
        if renames:
            return SurgeryError(summary, renames, self._suggest_missing_tensor_fix(has_rename_advice=True))
        cause = cause or self._describe_nearest_names()
        return SurgeryError(
            summary, cause, self._describe_prefix_swap(), self._suggest_missing_tensor_fix(has_rename_advice=False)
        )

    def _find_non_tensor_entry(self) -> ValueEntry | None:
        """Return the source's first entry whose name ends with the first missing name, unless it is a plain tensor."""
        missing_name = self.names[0]
        for name, entry in self._source.entries.items():
            if name == missing_name or name.endswith(f".{missing_name}"):
                return entry if isinstance(entry, ValueEntry) else None
        return None

    def _describe_non_tensor_entry(self, value: ValueEntry) -> str:
        kind = f"a {value.tensor_kind} tensor" if value.tensor_kind else "not a tensor"
        name = escape_control_characters(self.names[0])
        return f"The source's {name} is {kind}, which cannot be copied into a plain tensor."

    def _describe_other_encoding(self) -> str:
        """Describe an unmatched source weight that is packed or reparametrized. Returns "" if there is none."""
        for weight in self._source.roles.quantized.weights:
            if weight.codes in self.unmatched_shapes and not weight.is_scaled:
                return f"The source is quantized as {weight.kind}, as in {escape_control_characters(weight.codes)}."
        for name in self.unmatched_shapes:
            if f".{name}".endswith(f".{self.names[0]}_orig"):
                return (
                    f"The source's {escape_control_characters(name)} is not the weight: "
                    "the layer is reparametrized by pruning or spectral normalization. "
                    "Remove the reparametrization before saving, as prune.remove does, "
                    "or apply the same reparametrization to the destination's layer."
                )
        return ""

    def _describe_nearest_names(self) -> str:
        nearest_names = find_similar_names(self.names[0], self.unmatched_shapes or self._source.tensors)
        return (
            f"The source's nearest names are {', '.join(map(escape_control_characters, nearest_names))}."
            if nearest_names
            else ""
        )

    def _describe_prefix_swap(self) -> str:
        old_prefix, new_prefix = self.prefix_swap
        if not new_prefix or self.names[0].startswith(new_prefix):
            return ""
        rule = format_renames([(old_prefix.rstrip("."), "PREFIX")])
        return (
            f'The source was matched to "{escape_control_characters(new_prefix)}". To match another prefix, use {rule}.'
        )

    def _suggest_missing_tensor_fix(self, *, has_rename_advice: bool) -> str:
        offers_options = self.describe_renames is not None
        if not self.may_skip:
            name = escape_control_characters(self.names[0])
            return f"{name} is a part of a quantized weight, whose codes and scales must be loaded together."
        if self.has_written_tensors:
            options = [format_option("exclude", suggest_selector(set(self.names), self.destination.tensors))]
            if offers_options:
                options.append(format_option("on_missing", "skip"))
            return f"Keep the current values with {' or '.join(options)}."
        if offers_options and not has_rename_advice:
            command = "`ckptsurgeon match SOURCE FILE`" if is_command_line.get() else "cs.open(source).match(model)"
            return f"No selected name matches a source name. {command} compares the two naming schemes."
        return ""
