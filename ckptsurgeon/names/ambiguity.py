"""Detects ambiguous name matches, and builds errors that show how to select one alternative."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_step, is_command_line
from ckptsurgeon.names.conventions import canonicalize_name
from ckptsurgeon.names.prefix_matcher import MatchAttempt, PrefixMatcher
from ckptsurgeon.names.prefix_swaps import PrefixSwap


class AmbiguousPrefixError(SurgeryError):
    """Two prefix swaps match equally well."""

    matched_count = 0  # the number of selected destination names that either swap matches


def build_alias_conflict_error(first: str, second: str, name: str, label: str) -> SurgeryError:
    """Return the error for two names in the source `label` that are both aliases of the destination's `name`."""
    return SurgeryError(
        f"{escape_control_characters(first)} and {escape_control_characters(second)} in {label} are both aliases of "
        f"{escape_control_characters(name)}.",
        f"Remove one of them first, as with {format_step('drop', escape_control_characters(second))}.",
    )


@dataclass
class AmbiguityValidator:
    """Validates that an attempt of `matcher` is the only plausible match."""

    matcher: PrefixMatcher
    offers_rename: bool  # whether the caller has a `rename` argument that errors can suggest

    def validate_unique_aliases(self, attempt: MatchAttempt) -> None:
        for name, source_names in attempt.matches.items():
            if len(source_names) > 1 and name in self.matcher.selected:
                first, second = (self.matcher.original_names[source_name] for source_name in source_names[:2])
                raise build_alias_conflict_error(first, second, name, self.matcher.source.label)

    def validate_unique_source_prefix(self, attempt: MatchAttempt) -> None:
        """Raise if an unused source prefix has the same names and shapes as the matched one, but other tensors.

        For example, raw and EMA weights both match, and only the user can choose between them.
        """
        names = self._select_names_to_compare(attempt)
        if not names:
            return
        unused_names = self._find_unused_source_names(attempt)
        target_prefix = attempt.swap.target
        suffixes_by_name = {name: self._get_alias_suffixes(name, target_prefix) for name in names}
        first_suffixes = suffixes_by_name[names[0]]
        for prefix in _find_prefixes_for_suffixes(first_suffixes, unused_names):
            alternative = self._try_unused_prefix(attempt, prefix, suffixes_by_name, unused_names)
            if alternative is None or self.matcher.has_same_tensors(attempt, alternative, names):
                continue
            # `prefix` may be that of an alias. The error shows the prefix as it is named in the source.
            source_name = alternative.matches[names[0]][0]
            suffix = next(filter(source_name.endswith, first_suffixes), None)
            source_prefix = source_name.removesuffix(suffix) if suffix else prefix
            raise self.build_ambiguity_error(attempt, PrefixSwap(source_prefix, target_prefix))

    def _select_names_to_compare(self, attempt: MatchAttempt) -> list[str]:
        """Return the destination names that a second source prefix must also match to make `attempt` ambiguous."""
        names = [name for name in attempt.swapped_names if name in self.matcher.selected]
        names = [name for name in names if self.matcher.destination.is_parameter(name)] or names
        if all(attempt.matches[name][0] in self.matcher.renamed_names for name in names):
            return []
        # Omit tied names: an averaged copy, such as an EMA, stores a tie under its first name only.
        ties = self.matcher.destination.get_ties(names)
        return [name for name in names if name not in ties] or names[:1]

    def _find_unused_source_names(self, attempt: MatchAttempt) -> dict[str, str]:
        """Map each source name that `attempt` does not use, and its alias, to that source name."""
        used_names = attempt.get_used_source_names()
        unused_names = {name: name for name in self.matcher.original_names if name not in used_names}
        for alias, names in self.matcher.source_names_by_alias.items():
            if names[0] in unused_names:
                unused_names.setdefault(alias, names[0])
        return unused_names

    def _get_alias_suffixes(self, name: str, prefix: str) -> list[str]:
        return [alias[len(prefix) :] for alias in self.matcher.destination_aliases[name] if alias.startswith(prefix)]

    def _try_unused_prefix(
        self,
        attempt: MatchAttempt,
        prefix: str,
        suffixes_by_name: Mapping[str, Sequence[str]],
        unused_names: Mapping[str, str],
    ) -> MatchAttempt | None:
        """Match each name below the source's `prefix`. Return None if one is missing or differs in shape."""
        alternative = MatchAttempt(PrefixSwap(prefix, attempt.swap.target), {}, set(), [])
        for name, suffixes in suffixes_by_name.items():
            source_names = [unused_names[prefix + suffix] for suffix in suffixes if prefix + suffix in unused_names]
            if not source_names:
                return None
            alternative.matches[name] = source_names
            expected_shape = self.matcher.get_source_tensor(attempt, name).data.shape
            if self.matcher.get_source_tensor(alternative, name).data.shape != expected_shape:
                return None
        return alternative

    def validate_no_unused_exact_name(self, attempt: MatchAttempt) -> None:
        """Raise if `attempt` does not use a source tensor that has a selected parameter's exact name.

        For example, a deep decoder may match more of an encoder's names than a shallow encoder does, but it is still
        the wrong submodule.
        """
        if attempt.swap == PrefixSwap():
            return
        parameter_names = {
            name
            for name in attempt.swapped_names
            if name in self.matcher.selected
            and attempt.matches[name][0] not in self.matcher.renamed_names
            and self.matcher.destination.is_parameter(name)
        }
        if not parameter_names:
            return
        used_names = attempt.get_used_source_names()
        for source_name in self.matcher.original_names:
            if source_name not in used_names:
                self._validate_unused_name(attempt, source_name, parameter_names)

    def _validate_unused_name(self, attempt: MatchAttempt, source_name: str, parameter_names: set[str]) -> None:
        # If the swap adds a prefix, the parameter's name may also occur below any prefix of the source.
        adds_prefix = bool(attempt.swap.target)
        segments = canonicalize_name(source_name).split(".")
        start_indices = range(len(segments) if adds_prefix else 1)
        for name in parameter_names.intersection(".".join(segments[start:]) for start in start_indices):
            unused_tensor = self.matcher.source.tensors[self.matcher.original_names[source_name]]
            matched_tensor = self.matcher.get_source_tensor(attempt, name)
            if unused_tensor.identity is matched_tensor.identity:
                continue
            if adds_prefix or unused_tensor.data.shape == matched_tensor.data.shape:
                unused_name = escape_control_characters(self.matcher.original_names[source_name])
                matched_name = escape_control_characters(self.matcher.original_names[attempt.matches[name][0]])
                matched_prefix = attempt.swap.source.rstrip(".") or matched_name.partition(".")[0]
                raise SurgeryError(
                    f"Two parts of {self.matcher.source.label} match {escape_control_characters(name)}: "
                    f"{unused_name} has its name, but more of "
                    f"the other names match under the prefix of {matched_name}.",
                    f"Select the second with {self._format_swap(attempt.swap)}, or the first "
                    f"with {format_step('drop', matched_prefix)} on the source.",
                )

    def _format_swap(self, swap: PrefixSwap) -> str:
        """Format the argument or the step with which the user can request `swap`."""
        old, new = (prefix.rstrip(".") for prefix in swap)
        if self.offers_rename:
            return format_renames([(old, new)])
        step = format_step("rename", old, new) if new else format_step("extract", old)
        return f"{step} on {self.matcher.source.label} first"

    def _format_source_choice(self, swap: PrefixSwap, other: PrefixSwap) -> str:
        """Format the argument or the step with which the user can choose `swap` over `other`."""
        if swap.source:
            return self._format_swap(swap)
        return f"{format_step('drop', other.source.rstrip('.'))} on the source"

    def build_ambiguity_error(self, attempt: MatchAttempt, other: PrefixSwap) -> AmbiguousPrefixError:
        swap = attempt.swap
        destination_label = self.matcher.destination.names.label
        if swap.source == other.source:
            prefixes = f"{_describe_prefix(swap.target)} and {_describe_prefix(other.target)}"
            message = f"{self.matcher.source.label} matches both {prefixes} in {destination_label}."
            choices = f"{self._format_swap(swap)} or {self._format_swap(other)}"
        else:
            prefixes = f"{_describe_prefix(swap.source)} and {_describe_prefix(other.source)}"
            message = f"Two parts of {self.matcher.source.label} match {destination_label}: {prefixes}."
            choices = f"{self._format_source_choice(swap, other)} or {self._format_source_choice(other, swap)}"
        error = AmbiguousPrefixError(message, f"Select one with {choices}.")
        error.matched_count = sum(name in self.matcher.selected for name in attempt.matches)
        return error


def _find_prefixes_for_suffixes(suffixes: Sequence[str], names: Iterable[str]) -> list[str]:
    """Return the distinct prefixes that form one of `names` together with one of `suffixes`."""
    prefixes: dict[str, None] = {}
    for name in names:
        for suffix in suffixes:
            if name == suffix or name.endswith("." + suffix):
                prefixes[name[: -len(suffix)]] = None
    return list(prefixes)


def _describe_prefix(prefix: str) -> str:
    return f'"{prefix}"' if prefix else "the names without a prefix"


def format_renames(rules: Sequence[tuple[str, str]]) -> str:
    """Format `rules` for the caller's interface: `--rename old new` in the shell, `rename={...}` in Python."""
    if is_command_line.get():
        return " ".join(format_step("--rename", old, new).strip("`") for old, new in rules)
    return f"rename={dict(rules)!r}"
