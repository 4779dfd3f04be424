"""`rename="auto"`: applies the rules that `match` infers, unless a pairing that they make is in doubt."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.roles import TRAINING_ROLES
from ckptsurgeon.edits.conversions.matching import ConvertedSource, match_converted_names
from ckptsurgeon.errors import SurgeryError, is_command_line
from ckptsurgeon.names.ambiguity import AmbiguousPrefixError
from ckptsurgeon.names.destination import Destination
from ckptsurgeon.names.matching import NameMatching
from ckptsurgeon.names.suggestions.likely_renames import RenameRule, Renames, infer_renames
from ckptsurgeon.names.ties import Ties
from ckptsurgeon.tensors.lazy import Shape
from ckptsurgeon.text import format_count

_MAX_SHOWN_DOUBT_COUNT = 8
_MAX_SHOWN_RULE_COUNT = 4


class AutoMatch(NamedTuple):
    converted_source: ConvertedSource
    matching: NameMatching
    doubts: Sequence[str] = ()  # the names that stay unpaired, none of which competes with a renamed one


def has_definition_order(source: Index, destination: Destination) -> bool:
    """Whether both list their tensors in their models' order, which a safetensors file does not record."""
    return source.has_saved_order and (not isinstance(destination.file, Index) or destination.file.has_saved_order)


def format_auto_rename() -> str:
    return "--auto-rename" if is_command_line.get() else 'rename="auto"'


def format_doubts(doubts: Sequence[str]) -> list[str]:
    lines = [f"  {doubt}" for doubt in doubts[:_MAX_SHOWN_DOUBT_COUNT]]
    hidden_count = len(doubts) - len(lines)
    return [*lines, f"  ... and {hidden_count:,} more"] if hidden_count else lines


@dataclass
class AutoRenamer:
    """Matches the names of `source` to `destination`, with inferred rules if a `selected` name needs them."""

    source: Index
    destination: Destination
    selected: Collection[str]

    def match_names(self) -> AutoMatch:
        """Return the match, in which some selected names may have no source. Raises if a pairing is in doubt."""
        plain_match = self._try_plain_match()
        if plain_match and self._is_complete(plain_match.matching):
            return plain_match
        plain_sources = plain_match.matching.sources if plain_match else {}
        source_shapes, destination_shapes = self._get_unconverted_shapes(plain_match)
        # Equal names are paired anew: once a Sequential is renumbered, they denote different layers.
        renames = infer_renames(
            source_shapes, destination_shapes, has_definition_order=has_definition_order(self.source, self.destination)
        )
        new_pairs = {
            old: new for old, new in renames.pairs.items() if new in self.selected and plain_sources.get(new) != old
        }
        self._validate_no_ambiguity(renames, plain_sources, source_shapes, destination_shapes)
        if plain_match and not new_pairs:
            return plain_match._replace(doubts=renames.doubts)

        self._validate_pairs(new_pairs, renames, source_shapes, destination_shapes)
        converted, matching = match_converted_names(self.source, self.destination, self.selected, dict(renames.rules))
        # A prefix swap or a conversion runs after the rules, and must not undo them.
        for old, new in new_pairs.items():
            if converted.get_source_names([matching.sources.get(new, "")]) != {old}:
                raise self._build_doubt_error(
                    [f"a prefix or a conversion conflicts with the pairing of {old} and {new}"]
                )
        matching.notes.append(_describe_rules(renames.rules))
        return AutoMatch(converted, matching, renames.doubts)

    def _try_plain_match(self) -> AutoMatch | None:
        """Match without rules. Returns None if two prefixes fit equally well, which may be a coincidence."""
        try:
            return AutoMatch(*match_converted_names(self.source, self.destination, self.selected))
        except AmbiguousPrefixError:
            return None

    @cached_property
    def _ties(self) -> Ties:
        return self.destination.get_ties()

    def _is_complete(self, matching: NameMatching) -> bool:
        return all(
            not matching.sources.keys().isdisjoint(self._ties.get_group(name)) or self.destination.get_skip_reason(name)
            for name in self.selected
            if name in self.destination.tensors
        )

    def _get_unconverted_shapes(self, plain_match: AutoMatch | None) -> tuple[dict[str, Shape], dict[str, Shape]]:
        """Return the shapes on both sides, without training state and what transformers' conversions already match."""
        converted_sources = {}
        consumed_names = set(self.source.roles.find_names(*TRAINING_ROLES))
        if plain_match:
            converted, matching, _ = plain_match
            converted_sources = {
                name: source_name
                for name, source_name in matching.sources.items()
                if converted.get_source_names([source_name]) != {source_name}
            }
            consumed_names |= converted.get_source_names(converted_sources.values())
        source_shapes = {name: shape for name, shape in self.source.shapes.items() if name not in consumed_names}
        tensors = self.destination.tensors
        return source_shapes, {name: data.shape for name, data in tensors.items() if name not in converted_sources}

    def _validate_no_ambiguity(
        self,
        renames: Renames,
        plain_sources: Mapping[str, str],
        source_shapes: Mapping[str, Shape],
        destination_shapes: Mapping[str, Shape],
    ) -> None:
        """Raise if a selected tensor is unpaired although the source has a candidate, so that it is never skipped."""
        paired_sources = {*renames.pairs, *plain_sources.values()}
        paired_targets = {*renames.pairs.values(), *plain_sources}
        selected_shapes = {name: shape for name, shape in destination_shapes.items() if name in self.selected}
        missing_shapes = _find_unpaired_shapes(selected_shapes, paired_targets, self._ties)
        if missing_shapes & _find_unpaired_shapes(source_shapes, paired_sources, self.source.find_ties()):
            raise self._build_doubt_error(renames.doubts)

    def _validate_pairs(
        self,
        new_pairs: Mapping[str, str],
        renames: Renames,
        source_shapes: Mapping[str, Shape],
        destination_shapes: Mapping[str, Shape],
    ) -> None:
        """Raise if an unpaired tensor, or one of another pair, could take the place of a tensor in `new_pairs`."""
        unpaired_shapes = _find_unpaired_shapes(source_shapes, renames.pairs, self.source.find_ties())
        unpaired_shapes |= _find_unpaired_shapes(destination_shapes, set(renames.pairs.values()), self._ties)
        if any(source_shapes[old] in unpaired_shapes for old in new_pairs):
            raise self._build_doubt_error(renames.doubts)
        if not renames.unconfirmed.keys().isdisjoint(new_pairs):
            raise self._build_doubt_error(renames.doubts)

    def _build_doubt_error(self, doubts: Sequence[str]) -> SurgeryError:
        if is_command_line.get():
            advice = "`ckptsurgeon match SOURCE FILE` prints the likely rules. Check and complete them for --rename."
        else:
            advice = (
                "cs.open(source).match(model) gives the likely rules. Check and complete them for rename. "
                "If the source is a module, example_inputs matches by activations instead."
            )
        return SurgeryError(
            f"{format_auto_rename()} cannot pair the tensors of {self.source.label} with those of "
            f"{self.destination.names.label}. The doubts are:",
            *format_doubts(doubts),
            advice,
        )


def _describe_rules(rules: Sequence[RenameRule]) -> str:
    """Describe the most general `rules`, which are the last ones."""
    shown_rules = rules[-_MAX_SHOWN_RULE_COUNT:]
    descriptions = ", ".join(f"{old!r} -> {new!r}" for old, new in shown_rules)
    connector = ", such as" if len(shown_rules) < len(rules) else ":"
    return f"{format_count(len(rules), 'rename rule')} inferred{connector} {descriptions}"


def _find_unpaired_shapes(shapes: Mapping[str, Shape], paired_names: Collection[str], ties: Ties) -> set[Shape]:
    """Return the shapes of the tensors that are not paired under any of their names. Scalars are optional counters."""
    return {
        shape
        for name, shape in shapes.items()
        if shape and not any(alias in paired_names for alias in ties.get_group(name))
    }
