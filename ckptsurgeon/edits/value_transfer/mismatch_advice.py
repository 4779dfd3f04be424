"""Builds one error for all tensors whose shapes differ, with a suitable remedy for each."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ckptsurgeon.edits.value_transfer.options import Policy
from ckptsurgeon.edits.value_transfer.shape_adaptation import MAX_IMAGE_CHANNELS
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option, format_step, is_command_line
from ckptsurgeon.names.folding import format_name_list, suggest_selector
from ckptsurgeon.tensors.lazy import Shape
from ckptsurgeon.text import format_count

_MAX_SHOWN_COUNT = 6
_FUSED_PROJECTION = re.compile(r"qkv|query_key_value|in_proj|c_attn|gate_up|weight_[ih]h|bias_[ih]h")
_FUNCTION_PLACEHOLDER = "FUNCTION"  # stands for the caller's own function in a suggested dict
_OVERLAP_CONDITION = "the leading rows correspond in both tensors, as with added tokens or classes"


@dataclass(frozen=True)
class ShapeMismatch:
    """A tensor whose shape differs between source and destination, and the result of its `on_mismatch` policy."""

    names: Sequence[str]  # the names in the destination; several for a tie
    source_name: str | None  # None if a step on the source cannot select the tensor, as after a conversion
    source_shape: Shape
    destination_shape: Shape
    policy: Policy
    failure: str | None = None  # why `policy` does not apply
    applicable_policy: str | None = None  # "interpolate" or "inflate", if one of them applies
    mixes_fused_parts: bool = False  # whether "overlap" would mix the parts of a fused tensor

    @property
    def is_unresolved(self) -> bool:
        return self.policy == "error" or self.failure is not None

    @property
    def differing_dims(self) -> list[int] | None:
        """The dimensions whose sizes differ, or None if the shapes have different numbers of dimensions."""
        if len(self.source_shape) != len(self.destination_shape):
            return None
        return [dim for dim, size in enumerate(self.source_shape) if size != self.destination_shape[dim]]

    @property
    def is_transposed(self) -> bool:
        is_matrix = len(self.source_shape) == 2 and 1 not in self.source_shape
        return is_matrix and self.source_shape[::-1] == self.destination_shape

    @property
    def differs_in_unit_dims(self) -> bool:
        """Whether the shapes differ only by dimensions of size 1, as a linear layer and a 1x1 convolution do."""
        source_sizes = [size for size in self.source_shape if size != 1]
        return source_sizes == [size for size in self.destination_shape if size != 1]

    @property
    def differs_in_image_channels(self) -> bool:
        is_convolution = len(self.source_shape) > 2 and self.differing_dims == [1] and self.names[0].endswith("weight")
        return is_convolution and 0 < min(self.source_shape[1], self.destination_shape[1]) <= MAX_IMAGE_CHANNELS


@dataclass
class MismatchAdvice:
    """Builds the error for the unresolved `mismatches`.

    `mismatches` also includes the resolved ones, since a suggested `on_mismatch` replaces the caller's argument.
    """

    mismatches: Sequence[ShapeMismatch]
    squares: Sequence[ShapeMismatch]  # the square matrices, which may be transposed although their shapes match
    source_label: str
    source_names: Collection[str]
    destination_label: str
    destination_names: Collection[str]
    offers_policies: bool  # whether the caller has an `on_mismatch` argument

    def build_error(self) -> SurgeryError:
        unresolved = [mismatch for mismatch in self.mismatches if mismatch.is_unresolved]
        lines = list(self._describe_mismatches(unresolved))
        if self.offers_policies:
            lines.append(self._suggest_reshaping(unresolved))
        if self.offers_policies and self.squares and self._may_be_transposed():
            lines += self._suggest_transposition()
            lines.append(f"{self._suggest_exclusion(unresolved)}." if unresolved else "")
        else:
            lines.append(self._suggest_options(unresolved))
        return SurgeryError(*lines)

    def _describe_mismatches(self, unresolved: Sequence[ShapeMismatch]) -> Iterator[str]:
        groups: dict[tuple[Shape, Shape, str], list[str]] = defaultdict(list)
        for mismatch in unresolved:
            policy = "the on_mismatch function" if callable(mismatch.policy) else f'"{mismatch.policy}"'
            cause = f", and {policy} does not apply: {mismatch.failure}" if mismatch.failure else ""
            groups[mismatch.source_shape, mismatch.destination_shape, cause].append(mismatch.names[0])
        for (source_shape, destination_shape, cause), names in list(groups.items())[:_MAX_SHOWN_COUNT]:
            shapes = f"{source_shape} in {self.source_label} but {destination_shape} in {self.destination_label}"
            yield f"{format_name_list(names, 2)} is {shapes}{cause}."
        hidden_count = sum(map(len, list(groups.values())[_MAX_SHOWN_COUNT:]))
        if hidden_count:
            yield f"The shapes also differ for {format_count(hidden_count, 'other tensor')}."

    def _suggest_reshaping(self, unresolved: Sequence[ShapeMismatch]) -> str:
        """Suggest edits of the source, for the `unresolved` tensors that differ only by dimensions of size 1."""
        names_by_shape = defaultdict(list)
        for mismatch in unresolved:
            if mismatch.source_name and mismatch.differs_in_unit_dims and not mismatch.applicable_policy:
                names_by_shape[mismatch.destination_shape].append(mismatch.source_name)
        if not names_by_shape:
            return ""
        steps = [
            format_step("reshape", suggest_selector(names, self.source_names), ",".join(map(str, shape)))
            for shape, names in names_by_shape.items()
        ]
        return f"Where shapes differ by dimensions of size 1, apply {' and '.join(steps)} to the source first."

    def _may_be_transposed(self) -> bool:
        """Whether a shape or a policy suggests that the source stores matrices transposed."""
        has_transposed_shape = any(mismatch.is_transposed for mismatch in self.mismatches)
        return has_transposed_shape or any(square.policy == "transpose" for square in self.squares)

    def _suggest_transposition(self) -> Iterator[str]:
        """Suggest one remedy that transposes `squares` and one that does not, since only the user can tell."""
        transposed = [mismatch for mismatch in self.mismatches if mismatch.is_transposed]
        square_names = [square.names[0] for square in self.squares]
        others = [mismatch for mismatch in transposed if mismatch.names[0] not in square_names]
        yield (
            "The shapes do not show whether the source stores these square matrices transposed: "
            f"{format_name_list(square_names)}."
        )
        yield f"If it does, {self._format_transposition([*others, *self.squares])}."
        yield f"If it does not, {self._format_transposition(others)}."

    def _format_transposition(self, transposed: Sequence[ShapeMismatch]) -> str:
        """Format the remedy that transposes exactly `transposed`. Only Python has a policy for each selector."""
        if not transposed:
            return 'omit the policy "transpose"'
        if is_command_line.get():
            source_names = [mismatch.source_name or mismatch.names[0] for mismatch in transposed]
            step = format_step("permute", suggest_selector(source_names, self.source_names), "1,0")
            return f'apply {step} to the source first, in place of the policy "transpose"'
        policies = self._choose_policies()
        policies |= {mismatch.names[0]: "skip" for mismatch in self._find_overlap_candidates(policies)}
        groups = self._group_by_policy(policies) | {"transpose": list(transposed)}
        return f"use {self._format_policy_dict(groups)}"

    def _suggest_exclusion(self, unresolved: Sequence[ShapeMismatch]) -> str:
        return f"Keep the current values with {format_option('exclude', self._build_layer_selector(unresolved))}"

    def _suggest_options(self, unresolved: Sequence[ShapeMismatch]) -> str:
        keep_advice = self._suggest_exclusion(unresolved)
        if not self.offers_policies:
            return f"{keep_advice}."
        policies = self._choose_policies()
        suggested = {policies[mismatch.names[0]] for mismatch in unresolved if mismatch.names[0] in policies}
        if not suggested - {"skip"}:
            return f"{keep_advice}."
        if suggested == {"overlap"}:
            option = self._format_policies(policies)
            return f"{keep_advice}, or copy the common rows with {option} if {_OVERLAP_CONDITION}."
        resized = self._find_overlap_candidates(policies)
        policies |= {mismatch.names[0]: "skip" for mismatch in resized}
        advice = f"{keep_advice}, or adapt the source tensors with {self._format_policies(policies)}."
        if resized:
            selector = escape_control_characters(self._build_selector(resized))
            advice += f' For {selector}, "overlap" is valid if {_OVERLAP_CONDITION}.'
        return advice

    def _find_overlap_candidates(self, policies: Mapping[str, str]) -> list[ShapeMismatch]:
        """Return the mismatches for which "overlap" is suggested. It needs a condition, so a remedy must skip them."""
        return [
            mismatch
            for mismatch in self.mismatches
            if mismatch.is_unresolved and policies.get(mismatch.names[0]) == "overlap"
        ]

    def _choose_policies(self) -> dict[str, str]:
        """Return the policy for each mismatch that no step resolves, by its first name."""
        # A size that also differs in a later dimension is a width of the network, not a count of tokens or classes.
        widths = {
            (mismatch.source_shape[dim], mismatch.destination_shape[dim])
            for mismatch in self.mismatches
            for dim in mismatch.differing_dims or ()
            if dim > 0
        }
        policies = {}
        for mismatch in self.mismatches:
            name = mismatch.names[0]
            if not mismatch.is_unresolved:
                policies[name] = _FUNCTION_PLACEHOLDER if callable(mismatch.policy) else mismatch.policy
            elif mismatch.applicable_policy:
                policies[name] = mismatch.applicable_policy
            elif mismatch.source_name and mismatch.differs_in_unit_dims:
                continue
            elif mismatch.is_transposed:
                policies[name] = "transpose"
            elif mismatch.differs_in_image_channels:
                policies[name] = "channels"
            else:
                policies[name] = "overlap" if _should_suggest_overlap_policy(mismatch, widths) else "skip"
        return policies

    def _group_by_policy(self, policies: Mapping[str, str]) -> dict[str, list[ShapeMismatch]]:
        groups = defaultdict(list)
        for mismatch in self.mismatches:
            if mismatch.names[0] in policies:
                groups[policies[mismatch.names[0]]].append(mismatch)
        return dict(groups)

    def _format_policies(self, policies: Mapping[str, str]) -> str:
        groups = self._group_by_policy(policies)
        if len(groups) == 1:
            return format_option("on_mismatch", next(iter(groups)))
        return self._format_shell_policies(groups) if is_command_line.get() else self._format_policy_dict(groups)

    def _format_policy_dict(self, mismatches_by_policy: Mapping[str, Sequence[ShapeMismatch]]) -> str:
        rules = {self._build_selector(group): policy for policy, group in mismatches_by_policy.items()}
        text = json.dumps(rules, ensure_ascii=False)
        return "on_mismatch=" + text.replace(f': "{_FUNCTION_PLACEHOLDER}"', f": {_FUNCTION_PLACEHOLDER}")

    def _format_shell_policies(self, mismatches_by_policy: Mapping[str, Sequence[ShapeMismatch]]) -> str:
        """Format `mismatches_by_policy` as command-line options, with one `copy` command per policy."""
        first, *later_policies = sorted(mismatches_by_policy.keys() - {"skip"})
        excluded = [mismatch for policy, group in mismatches_by_policy.items() if policy != first for mismatch in group]
        options = [f"{format_option('on_mismatch', first)} {format_option('exclude', self._build_selector(excluded))}"]
        for policy in later_policies:
            only = format_option("only", self._build_selector(mismatches_by_policy[policy]))
            options.append(f"{format_option('on_mismatch', policy)} {only}")
        return ", then a further copy with ".join(options)

    def _build_layer_selector(self, mismatches: Sequence[ShapeMismatch]) -> str:
        """Return a selector for the names in `mismatches`, and for the bias of each mismatched weight."""
        names: dict[str, None] = {}
        for mismatch in mismatches:
            names.update(dict.fromkeys(mismatch.names))
            layer, _, attribute = mismatch.names[0].rpartition(".")
            if len(mismatch.names) == 1 and attribute == "weight" and f"{layer}.bias" in self.destination_names:
                names[f"{layer}.bias"] = None
        return suggest_selector(names, self.destination_names)

    def _build_selector(self, mismatches: Sequence[ShapeMismatch]) -> str:
        names = dict.fromkeys(name for mismatch in mismatches for name in mismatch.names)
        return suggest_selector(names, self.destination_names)


def _should_suggest_overlap_policy(mismatch: ShapeMismatch, widths: Collection[tuple[int, int]]) -> bool:
    has_fused_rows = len(mismatch.source_shape) < 3 and _FUSED_PROJECTION.search(mismatch.names[0])
    return (
        mismatch.differing_dims == [0]
        and (mismatch.source_shape[0], mismatch.destination_shape[0]) not in widths
        and not mismatch.mixes_fused_parts
        and not has_fused_rows
    )
