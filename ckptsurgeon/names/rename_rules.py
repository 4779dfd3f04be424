"""Rename rules, which replace the matched leading segments of a name and preserve the remaining ones."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import count

from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.names.patterns import Pattern, PatternMatch, compile_regex, expand_braces
from ckptsurgeon.names.segments import is_number
from ckptsurgeon.names.selectors import Names

_FIELD = re.compile(r"\*+|\{([A-Za-z]\w*)\s*(?:([-+])\s*([0-9]{1,18}))?\}", re.ASCII)


class Rename:
    """One rule, such as `Rename("layers.{i}.mlp", "blocks.{i-1}.ffn")`. `new` may use the `{i}` and `*` of `old`."""

    def __init__(self, old: str, new: str) -> None:
        if not isinstance(old, str) or not isinstance(new, str) or old.startswith(("type:", "is:")):
            raise SurgeryError(f"Cannot rename {old!r} to {new!r}: expected a name or a pattern on both sides.")
        self.old = old
        self.new = new
        self._regex = compile_regex(old) if old.startswith("re:") else None
        self._patterns = [] if self._regex else [Pattern(text) for text, _ in expand_braces(old)]
        if self._regex:
            try:
                self._regex.sub(new, "")
            except (re.error, IndexError) as error:
                raise SurgeryError(f"{new!r} is not a valid replacement for {old!r}: {error}.") from error
        for pattern in self._patterns:
            self._validate_replacement(pattern)

    def _validate_replacement(self, pattern: Pattern) -> None:
        fields = list(_FIELD.finditer(self.new))
        unknown = [field[0] for field in fields if field[1] and field[1] not in pattern.placeholders]
        wildcard_count = sum(field[0].startswith("*") for field in fields)
        if unknown or wildcard_count > pattern.wildcard_count:
            raise SurgeryError(
                f"{self.new!r} uses {unknown[0] if unknown else 'a *'} that {self.old!r} does not have.",
                "Use it on both sides, as in 'layers.{i}' to 'blocks.{i-1}'.",
            )
        if set("{}") & set(_FIELD.sub("", self.new)):
            raise SurgeryError(
                f"{self.new!r} is not a valid new name: its braces can only contain {{i}}, {{i+1}} or {{i-1}}."
            )

    def iter_renames(self, names: Names) -> Iterator[tuple[str, str]]:
        """Yield the old and the new name of each name that the rule matches."""
        if self._regex:
            yield from ((name, self._regex.sub(self.new, name)) for name in names.all if self._regex.search(name))
        for pattern in self._patterns:
            yield from (
                (name, self._build_new_name(name, match)) for name, _, match in names.iter_pattern_matches(pattern)
            )

    def _build_new_name(self, name: str, match: PatternMatch) -> str:
        wildcard_indices = count()

        def substitute_field(field: re.Match[str]) -> str:
            placeholder, sign, offset = field.groups()
            text = match.captures[placeholder or f"_{next(wildcard_indices)}"]
            if not sign:
                return text
            number = int(text) + int(sign + offset) if is_number(text) else None
            if number is None or number < 0:
                raise SurgeryError(
                    f"{field[0]} produces no layer number for {escape_control_characters(name)}, "
                    f"where {{{placeholder}}} is {text!r}. The value and the result must be non-negative integers.",
                    "Drop those layers first, or rename only the other layers.",
                )
            return str(number)

        new_prefix = _FIELD.sub(substitute_field, self.new).strip(".")
        suffix = name[match.end + 1 :] if match.end else name
        if new_prefix and suffix:
            return f"{new_prefix}.{suffix}"
        return new_prefix or suffix


def plan_renames(
    names: Names, rules: Iterable[tuple[str, str]], allowed_names: Collection[str] | None = None
) -> dict[str, str]:
    """Map each old name to its new name, by the first rule that matches it. Only `allowed_names` may match.

    Raises if a rule matches nothing, or if two names would be renamed to the same name.
    """
    moves: dict[str, str] = {}
    for old, new in rules:
        rule_moves = list(Rename(old, new).iter_renames(restrict_names(names, allowed_names)))
        if not rule_moves:
            if allowed_names is None:
                raise names.build_no_match_error(old)
            raise SurgeryError(f"{old!r} matches none of the selected names.")
        for name, target in rule_moves:
            if not target:
                raise SurgeryError(
                    f"Renaming {old!r} to {new!r} produces an empty name for {escape_control_characters(name)}."
                )
            moves.setdefault(name, target)
    validate_unique_new_names(moves)
    return moves


def restrict_names(names: Names, allowed_names: Collection[str] | None) -> Names:
    """Restrict `names` to `allowed_names`. Negative indices such as `-1` still count all of `names`."""
    if allowed_names is None:
        return names
    subset = Names(allowed_names, names.label)
    subset.paths = names.paths
    subset.negative_indices = names.negative_indices
    return subset


def validate_unique_new_names(moves: Mapping[str, str]) -> None:
    old_names: dict[str, str] = {}
    for old, new in moves.items():
        if old_names.setdefault(new, old) != old:
            raise SurgeryError(
                f"{escape_control_characters(old_names[new])} and {escape_control_characters(old)} would both be "
                f"named {escape_control_characters(new)}.",
                "Make the rule more specific, or drop one of them first.",
            )
