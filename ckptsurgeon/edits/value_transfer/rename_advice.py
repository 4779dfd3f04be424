"""Suggests rename rules when names do not match. Each suggestion is first tested on the source."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ckptsurgeon.contents.index import Index
from ckptsurgeon.edits.conversions.matching import match_converted_names
from ckptsurgeon.edits.value_transfer.auto_rename import AutoRenamer, format_auto_rename, has_definition_order
from ckptsurgeon.errors import SurgeryError, format_option, is_command_line
from ckptsurgeon.names.ambiguity import format_renames
from ckptsurgeon.names.destination import Destination
from ckptsurgeon.names.folding import suggest_selector
from ckptsurgeon.names.matching import NameMatching
from ckptsurgeon.names.prefix_swaps import PrefixSwap
from ckptsurgeon.names.suggestions.likely_renames import describe_unconfirmed_pairs, infer_renames

_MAX_SHOWN_RULE_COUNT = 32


class RenameSuggestion(NamedTuple):
    rule_count: int
    argument: str  # the rules as the caller would pass them, including the caller's own
    matched: Collection[str]  # the selected names that have a source under these rules
    missing: Collection[str]  # the required names that have no source under these rules
    unconfirmed: Mapping[str, str]  # the pairs that these rules make by a guess


@dataclass
class RenameAdvice:
    source: Index
    destination: Destination
    selected: Collection[str]
    user_rules: Mapping[str, str]  # the caller's `rename`

    def suggest_rules(self, matching: NameMatching | None) -> RenameSuggestion | None:
        """Return the rules that match the most names, if more than `matching` (None if matching failed)."""
        matched = {source_name: name for name, source_name in matching.sources.items()} if matching else {}
        candidates = [self._infer_and_test_rules(matched, self.user_rules)]
        if matching and matching.swap != PrefixSwap():
            # A prefix swap may have matched one part by chance, and further rules would then undo it.
            renamed = {source_name: name for source_name, name in matched.items() if source_name in matching.moves}
            candidates.append(self._infer_and_test_rules(renamed, self.user_rules))
        best = max(filter(None, candidates), key=lambda candidate: len(candidate.matched), default=None)
        matched_count = sum(name in self.selected for name in matched.values())
        if not best or len(best.matched) <= matched_count:
            return None
        if any(self._auto_sources.get(name, source_name) != source_name for source_name, name in matched.items()):
            # In a renumbered Sequential, equal names denote different layers.
            best = self._infer_and_test_rules({}, {}) or best
        return self._abbreviate_rules(best)

    @cached_property
    def _auto_sources(self) -> Mapping[str, str]:
        """The source of each name under rename="auto". Empty if that has doubts, or would replace `user_rules`."""
        if self.user_rules:
            return {}
        try:
            converted, matching, _ = AutoRenamer(self.source, self.destination, self.selected).match_names()
        except SurgeryError:
            return {}
        return {name: converted.origins.get(source, [source])[0] for name, source in matching.sources.items()}

    def _abbreviate_rules(self, suggestion: RenameSuggestion) -> RenameSuggestion:
        """Replace a long rule list in `suggestion` with "auto" or a call of `match`, if it matches as many names."""
        if suggestion.rule_count <= _MAX_SHOWN_RULE_COUNT:
            return suggestion
        if self._auto_sources.keys() >= set(suggestion.matched):
            return suggestion._replace(argument=format_auto_rename(), unconfirmed={})
        from_match = self._infer_and_test_rules({}, {})
        if from_match is None or len(from_match.matched) < len(suggestion.matched):
            return suggestion
        if is_command_line.get():
            return from_match._replace(argument="the renames from `ckptsurgeon match SOURCE FILE`")
        return from_match._replace(argument="rename=dict(cs.open(source).match(model).rules)")

    def describe_suggestion(self, suggestion: RenameSuggestion) -> str:
        text = f"The tensors appear to have been renamed. Try {suggestion.argument}"
        if suggestion.missing:
            exclude = format_option("exclude", suggest_selector(suggestion.missing, self.destination.tensors))
            text += f", with {exclude} for the tensors that then have no value."
        if suggestion.unconfirmed:
            text += f"\nCheck these rules first: {describe_unconfirmed_pairs(suggestion.unconfirmed)}."
        return text

    def _infer_and_test_rules(
        self, fixed_matches: Mapping[str, str], user_rules: Mapping[str, str]
    ) -> RenameSuggestion | None:
        """Infer rename rules, combine them with `user_rules`, and return what they match, or None on failure.

        `fixed_matches` maps the source names that need no new rule to their names in the destination.
        """
        fixed_names = set(fixed_matches.values())
        tensors = self.destination.tensors
        source_shapes = {name: shape for name, shape in self.source.shapes.items() if name not in fixed_matches}
        destination_shapes = {name: data.shape for name, data in tensors.items() if name not in fixed_names}
        if not source_shapes:
            return None
        is_ordered = has_definition_order(self.source, self.destination)
        try:
            inferred = infer_renames(source_shapes, destination_shapes, fixed_matches, has_definition_order=is_ordered)
            if not inferred.rules:
                return None
            rules = {**dict(inferred.rules), **user_rules}
            _, matching = match_converted_names(self.source, self.destination, self.selected, rules)
        except SurgeryError:
            return None
        ties = self.destination.get_ties()
        selected = [name for name in self.selected if name in tensors]
        missing = [
            name
            for name in selected
            if matching.sources.keys().isdisjoint(ties.get_group(name))
            and self.destination.get_skip_reason(name) is None
        ]
        matched = {name for name in selected if name in matching.sources}
        return RenameSuggestion(len(rules), format_renames(list(rules.items())), matched, missing, inferred.unconfirmed)
