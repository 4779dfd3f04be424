"""Parses selector text into patterns, which match the leading segments of a name."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from ckptsurgeon.errors import SurgeryError

_MAX_ALTERNATIVES = 10_000
_RANGE = re.compile(r"\{(-?[0-9]{1,18})\.\.(-?[0-9]{1,18})\}")
_RANGE_ITEM = re.compile(r"(?<=,)\s*-?[0-9]+\.\.-?[0-9]+\s*(?=[,}])|(?<=\{)\s*-?[0-9]+\.\.-?[0-9]+\s*(?=,)")
# A segment that counts from the end: `-1`, `{-3..-1}` or `{2..-1}`.
_NEGATIVE_INDEX_SEGMENT = re.compile(
    r"(?:^|(?<=\.))(?:(-[1-9][0-9]{0,17})|\{((?:-[0-9]{1,18}\.\.-?|[0-9]{1,18}\.\.-)[0-9]{1,18})\})(?=\.|$)"
)
_TOKEN = re.compile(r"(\*+|\{[^{}]*\})")
_SEGMENT = re.compile(r"[^.]+")
_BOUNDARY = r"(?=\.|\Z)"

SiblingLookup = Callable[[str], Mapping[str, int]]
"""A function that maps each numbered child of a prefix to its negative index: -1 for the last."""


@dataclass(slots=True)
class PatternMatch:
    """A pattern's match at the start of a name."""

    end: int  # the index in the name at which the match ends
    captures: Mapping[str, str]  # the text matched by `{i}` under "i", and by the wildcards under "_0", "_1", ...


def _build_syntax_error(selector: str, cause: str) -> SurgeryError:
    return SurgeryError(f"{selector!r} is not a valid selector: {cause}.", "For other patterns, use re:REGEX.")


def compile_regex(selector: str) -> re.Pattern[str]:
    try:
        return re.compile(selector.removeprefix("re:"))
    except (re.error, OverflowError, RecursionError) as error:
        raise SurgeryError(f"{selector!r} is not a valid regular expression: {error}.") from error


def expand_braces(text: str, *, with_ranges: bool = False) -> list[tuple[str, tuple[str, ...]]]:
    """Expand `{a,b}` in `text` as a shell does, and also `{0..3}` if `with_ranges` is true.

    Returns:
        Each expansion, with the item that it uses from each brace group.
    """
    expansions: list[tuple[str, tuple[str, ...]]] = []
    pending: list[tuple[str, tuple[str, ...]]] = [(_expand_ranges(text) if with_ranges else text, ())]
    while pending:
        current, choices = pending.pop()
        delimiters = _find_first_comma_group(current, text)
        if delimiters is None:
            expansions.append((current, choices))
            continue
        prefix = current[: delimiters[0]]
        suffix = current[delimiters[-1] + 1 :]
        for left, right in reversed(list(pairwise(delimiters))):
            choice = current[left + 1 : right].strip()
            in_braces = "{" + choice + "}"
            replacement = in_braces if _RANGE.fullmatch(in_braces) else choice
            pending.append((prefix + replacement + suffix, (*choices, choice)))
        if len(expansions) + len(pending) > _MAX_ALTERNATIVES:
            raise _build_syntax_error(text, f"it has more than {_MAX_ALTERNATIVES:,} alternatives")
    return expansions


def _expand_ranges(selector: str) -> str:
    """Replace each range, including one that is an item of a list, by the list of its numbers."""
    text = _RANGE_ITEM.sub(lambda item: "{" + item[0].strip() + "}", selector)
    return _RANGE.sub(lambda range_match: _format_range_as_list(range_match, selector), text)


def _format_range_as_list(range_match: re.Match[str], selector: str) -> str:
    first, last = map(int, range_match.groups())
    if min(first, last) < 0:
        raise _build_syntax_error(selector, "a range of parts must have non-negative bounds, as in {0..7}")
    if abs(last - first) >= _MAX_ALTERNATIVES:
        raise _build_syntax_error(selector, f"it has more than {_MAX_ALTERNATIVES:,} alternatives")
    if first == last:
        return str(first)
    step = 1 if first < last else -1
    return "{" + ",".join(map(str, range(first, last + step, step))) + "}"


def _find_first_comma_group(text: str, selector: str) -> list[int] | None:
    """Return the indices of the braces and commas of the first outermost group in `text` that has a comma."""
    depth = 0
    delimiters: list[int] = []
    for delimiter in re.finditer(r"[{,}]", text):
        if delimiter[0] == "{":
            depth += 1
        if depth == 1:
            delimiters.append(delimiter.start())
        if delimiter[0] == "}":
            depth -= 1
            if depth < 0:
                break
            if depth == 0:
                if len(delimiters) > 2:
                    return delimiters
                delimiters = []
    if depth:
        raise _build_syntax_error(selector, "its braces are unbalanced")
    return None


class Pattern:
    """One alternative of a selector, compiled for matching.

    Segments with a negative index, such as `-1`, depend on which siblings exist, so no regular expression can match
    them. They split the pattern into stages, and each stage is a regular expression.
    """

    def __init__(self, text: str) -> None:
        self.text = text.removesuffix(".")
        # The split yields a stage, a single index, a range, the next stage, and so on.
        fields = _NEGATIVE_INDEX_SEGMENT.split(self.text)
        self._stages = fields[::3]
        self._ranges = [
            _parse_range_bounds(index_text or range_text)
            for index_text, range_text in zip(fields[1::3], fields[2::3], strict=True)
        ]
        self.literal_prefix = _TOKEN.split(self._stages[0])[0]
        self._is_literal = self.literal_prefix == self.text
        self.placeholders: list[str] = []
        self.wildcard_count = 0
        self._regexes = [] if self._is_literal else [self._compile_stage(index) for index in range(len(self._stages))]

    @cached_property
    def has_literal_end(self) -> bool:
        """Whether the last segment has literal text, as in `*.running_*`, and not only wildcards, as in `bn.*`."""
        return bool(_TOKEN.sub("", self.text).rpartition(".")[2])

    def _compile_stage(self, stage_index: int) -> re.Pattern[str]:
        stage = self._stages[stage_index]
        regex = ""
        if stage_index == 0 and stage.startswith("*."):  # a leading `*.` also matches no segment at all
            stage = stage.removeprefix("*.")
            regex = r"(?:(?P<_0>.*?)\.)??"
            self.wildcard_count = 1
        stage_placeholders: set[str] = set()
        for token in _TOKEN.split(stage):
            regex += self._translate_token(token, stage_placeholders)
        if stage_index == len(self._ranges):
            regex += _BOUNDARY
        return re.compile(regex, re.DOTALL)

    def _translate_token(self, token: str, stage_placeholders: set[str]) -> str:
        """Return the regular expression for `token`, and register the wildcard or the placeholder that it is."""
        if token.startswith("*"):
            self.wildcard_count += 1
            return f"(?P<_{self.wildcard_count - 1}>.*?)"
        range_match = _RANGE.fullmatch(token)
        if range_match:
            low, high = sorted(map(int, range_match.groups()))
            if low < 0:
                raise _build_syntax_error(self.text, "a negative range must be a whole segment")
            return f"(?:{_build_range_regex(str(low), str(high))})"
        if re.fullmatch(r"\{[A-Za-z]\w*\}", token, re.ASCII):
            placeholder = token[1:-1]
            self.placeholders.append(placeholder)
            if placeholder in stage_placeholders:
                return f"(?P={placeholder})"
            stage_placeholders.add(placeholder)
            return f"(?P<{placeholder}>[^.]+)"
        if "{" in token or "}" in token:
            raise _build_syntax_error(self.text, f"{token} is not of the form {{a,b}}, {{0..3}} or {{i}}")
        return re.escape(token)

    def match(self, name: str, siblings: SiblingLookup, start: int = 0) -> PatternMatch | None:
        """Match whole segments of `name`, beginning at the index `start`. More segments may follow the match."""
        if not self._is_literal:
            return self._match_stage(0, name, start, siblings)
        end = start + len(self.text)
        ends_at_boundary = not self.text or name[end : end + 1] in ("", ".")
        return PatternMatch(end, {}) if ends_at_boundary and name.startswith(self.text, start) else None

    def _match_stage(self, stage_index: int, name: str, start: int, siblings: SiblingLookup) -> PatternMatch | None:
        regex = self._regexes[stage_index]
        if stage_index == len(self._ranges):
            match = regex.match(name, start)
            return PatternMatch(match.end(), match.groupdict("")) if match else None
        for segment in _SEGMENT.finditer(name, start):
            match = regex.fullmatch(name, start, segment.start())
            if match is None:
                continue
            negative_index = siblings(name[: segment.start()]).get(segment[0])
            if negative_index is None or not _is_segment_in_range(
                segment[0], negative_index, self._ranges[stage_index]
            ):
                continue
            remainder = self._match_stage(stage_index + 1, name, segment.end(), siblings)
            if remainder:
                return PatternMatch(remainder.end, {**match.groupdict(""), **remainder.captures})
        return None


def _parse_range_bounds(text: str) -> tuple[int, int]:
    """Parse a range such as `-3..-1`, or one index such as `-1`. Two negative bounds are put in ascending order."""
    bounds = text.split("..")
    low = int(bounds[0])
    high = int(bounds[-1])
    return (high, low) if high < low < 0 else (low, high)


def _is_segment_in_range(segment: str, negative_index: int, bounds: tuple[int, int]) -> bool:
    """Compare a negative bound with `negative_index`, and any other bound with the number in `segment`."""
    low, high = bounds
    number = int(segment) if segment.isdigit() else negative_index
    is_above_low = low <= (negative_index if low < 0 else number)
    is_below_high = high >= (negative_index if high < 0 else number)
    return is_above_low and is_below_high


def _build_range_regex(low: str, high: str) -> str:
    """Return a regular expression for the numbers `low` to `high`. Its size depends only on their digit count."""
    if len(low) < len(high):
        return f"{_build_range_regex(low, '9' * len(low))}|{_build_range_regex('1' + '0' * len(low), high)}"
    if low == high:
        return low
    trailing_digit_count = len(low) - 1
    zeros = "0" * trailing_digit_count
    nines = "9" * trailing_digit_count
    if low[1:] == zeros and high[1:] == nines:
        return f"[{low[0]}-{high[0]}][0-9]{{{trailing_digit_count}}}"
    if low[0] == high[0]:
        return f"{low[0]}(?:{_build_range_regex(low[1:], high[1:])})"
    subranges = [(low, low[0] + nines), (high[0] + zeros, high)]
    if int(high[0]) - int(low[0]) > 1:
        subranges.append((f"{int(low[0]) + 1}{zeros}", f"{int(high[0]) - 1}{nines}"))
    return "|".join(_build_range_regex(*subrange) for subrange in subranges)


def validate_selector_syntax(selector: str) -> None:
    if selector.startswith("re:"):
        compile_regex(selector)
    else:
        for text, _ in expand_braces(selector.removeprefix("type:")):
            Pattern(text)
