"""Functions on the segments of dotted names: numbers, prefixes and sort order."""

import re
from collections.abc import Iterable, Iterator

NUMBER_SEGMENT = re.compile(r"(?<![^.])[0-9]+(?![^.])")
_DIGITS = re.compile(r"([0-9]{1,18})")


def is_number(segment: str) -> bool:
    """Whether `segment` is a number in the format of `nn.Sequential`: decimal digits, without leading zeros."""
    return segment.isdigit() and segment.isascii() and len(segment) < 19 and (segment[0] != "0" or segment == "0")


def is_plain_name(name: object) -> bool:
    """Whether `name` is one dotted name, and not a pattern."""
    return isinstance(name, str) and all(name.split(".")) and not set(name) & set("*{}")


def iter_prefixes(name: str) -> Iterator[str]:
    """Yield the prefixes of `name`, longest first. For `a.b.c`, these are `a.b.`, `a.` and the empty prefix."""
    dot_index = len(name)
    while dot_index >= 0:
        dot_index = name.rfind(".", 0, dot_index)
        yield name[: dot_index + 1]


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key that orders `layers.2` before `layers.10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(_DIGITS.split(name))]


def get_common_path(paths: Iterable[list[str]]) -> str:
    """Return the leading segments that all `paths` have in common, joined by dots."""
    common_segments = []
    for segments in zip(*paths, strict=False):
        if len(set(segments)) != 1:
            break
        common_segments.append(segments[0])
    return ".".join(common_segments)


def with_ancestors(names: Iterable[str]) -> dict[str, None]:
    """Return `names` and the paths of all their ancestor modules, as an ordered set."""
    paths: dict[str, None] = {}
    for name in names:
        while name and name not in paths:
            paths[name] = None
            name = name.rpartition(".")[0]
    return paths
