"""Assigns an init scheme to each selected tensor."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option
from ckptsurgeon.init.schemes import RESET_PARAMETERS, Scheme, parse_scheme
from ckptsurgeon.names.destination import Destination
from ckptsurgeon.names.folding import format_name_list, suggest_selector
from ckptsurgeon.names.selectors import MatchKind, Selection, Selector
from ckptsurgeon.names.ties import Ties

type _Rule = Scheme | str | None  # the only string is `RESET_PARAMETERS`


@dataclass
class Assignment:
    """The scheme for each selected tensor, or the reason why it is skipped."""

    schemes: dict[str, Scheme | None]  # by the first name of each tie; None where the model's own code decides
    explicit_names: set[str]  # tensors that a selector matches by their own name, not through an ancestor module
    skipped: dict[str, str]
    method_only_names: set[str] = field(default_factory=set)  # tensors whose rule is `RESET_PARAMETERS`

    def get_constructor_names(self) -> list[str]:
        """Return the names of the tensors that receive the constructor's values."""
        return [name for name, scheme in self.schemes.items() if scheme is None and name not in self.method_only_names]


def assign_schemes(destination: Destination, only: Selector | None, exclude: Selector | None, init: Any) -> Assignment:
    """Choose a scheme for each tensor that `only` and `exclude` select.

    `init` is a scheme, `RESET_PARAMETERS`, None for the constructor's values, or a mapping of selector to one of these.
    """
    selection = destination.names.select_names(only, exclude)
    rules, named = _match_rules(destination, selection, init)
    destination.quantized.validate_unquantized_names(rules, destination.names.label)
    ties = destination.get_ties(rules)
    _validate_ties(ties, rules, destination.tensors)

    assignment = Assignment({}, set(map(ties.get_first_name, named)), {})
    if only is not None and isinstance(init, Mapping):
        for name in selection.selected:
            if name not in rules and name in destination.tensors:
                assignment.skipped[name] = "no rule matches it"
    for name, rule in rules.items():
        _assign_tensor_scheme(assignment, destination, name, ties.get_first_name(name), rule)
    if not assignment.schemes:
        raise build_empty_selection_error(assignment.skipped)
    return assignment


def _match_rules(destination: Destination, selection: Selection, init: Any) -> tuple[dict[str, _Rule], list[str]]:
    """Return the rule of each selected tensor that has one, and the names that a selector matches explicitly."""
    names = [name for name in selection.selected if name in destination.tensors]
    if not isinstance(init, Mapping):
        explicit_names = [name for name in names if selection.selected[name] is MatchKind.NAMED]
        return dict.fromkeys(names, _parse_rule(init)), explicit_names
    if not init:
        raise SurgeryError("init is an empty dict of rules.", "Omit init to use the model's own scheme.")
    matches = destination.names.match_rules((selector, _parse_rule(value)) for selector, value in init.items())
    rules = {name: matches[name][0] for name in names if name in matches}
    explicit_names = [name for name in rules if MatchKind.NAMED in (matches[name][1], selection.selected[name])]
    return rules, explicit_names


def _assign_tensor_scheme(
    assignment: Assignment, destination: Destination, name: str, first_name: str, rule: _Rule
) -> None:
    """Add the tensor `name` to the schemes under `first_name`, the first name of its tie, or record it as skipped."""
    is_explicit = first_name in assignment.explicit_names
    if first_name in destination.non_persistent and not is_explicit and destination.has_values(first_name):
        return  # a non-persistent buffer is computed by the constructor, not trained, so it needs no reset
    if rule is None:
        assignment.schemes[first_name] = None
    elif isinstance(rule, str):
        assignment.schemes[first_name] = None
        assignment.method_only_names.add(first_name)
    elif not is_explicit and not destination.is_parameter(name):
        assignment.skipped[name] = "a buffer that no rule matches by name"
    elif rule.needs_matrix and len(destination.tensors[name].shape) < 2:
        assignment.skipped[name] = f"{rule.text} needs at least 2 dimensions"
    else:
        assignment.schemes[first_name] = rule


def _parse_rule(value: object) -> _Rule:
    if isinstance(value, str) and value == RESET_PARAMETERS:
        return RESET_PARAMETERS
    return None if value is None else parse_scheme(value)


def build_empty_selection_error(skipped: Mapping[str, str]) -> SurgeryError:
    if not skipped:
        return SurgeryError("Nothing would be reinitialised: the selection contains no tensor that a rule matches.")
    first_reason = next(iter(skipped.values()))
    return SurgeryError(f"Nothing would be reinitialised: {format_name_list(skipped)} skipped ({first_reason}).")


def _validate_ties(ties: Ties, rules: Mapping[str, _Rule], all_names: Collection[str]) -> None:
    """Raise if only some names of a tie are selected, or if its names have different `rules`."""
    for name, group in ties.items():
        if name not in rules:
            continue
        unselected_names = [alias for alias in group if alias not in rules]
        if unselected_names:
            exclude = format_option("exclude", suggest_selector(group, all_names))
            raise SurgeryError(
                f"{escape_control_characters(name)} is tied to {format_name_list(unselected_names)}: "
                "they are one tensor, but only some of its names are selected.",
                f"Select all its names, or exclude it with {exclude}.",
            )
        if not _is_same_rule(rules[name], rules[group[0]]):
            raise SurgeryError(
                f"{format_name_list(group)} are tied, but the init rules assign different schemes to them.",
                "Use one rule for all of these names.",
            )


def _is_same_rule(first: _Rule, second: _Rule) -> bool:
    if isinstance(first, Scheme) and isinstance(second, Scheme):
        return first.text == second.text
    return first == second
