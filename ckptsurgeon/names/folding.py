"""Folds many names into a few selectors for reports and messages, such as `layers.{0..11}.mlp.{weight,bias}`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from ckptsurgeon.errors import escape_control_characters
from ckptsurgeon.names.segments import is_number, with_ancestors
from ckptsurgeon.text import truncate_middle

_MAX_SELECTOR_LENGTH = 160
_MAX_LISTED_MODULES = 4
_MAX_DISTINCTIVE_SEGMENTS = 6
_LAST_SEGMENT = -1

type _Segments = tuple[str, ...]


def format_brace_group(segments: Sequence[str]) -> str:
    """Return the selector that matches any of `segments`: `{0..11}`, `{0,2,5..9}` or `{weight,bias}`."""
    if len(segments) == 1:
        return segments[0]
    if not all(map(is_number, segments)):
        return "{" + ",".join(segments) + "}"
    ranges: list[list[int]] = []
    for number in sorted(map(int, segments)):
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    return "{" + ",".join(str(first) if first == last else f"{first}..{last}" for first, last in ranges) + "}"


def fold_names(names: Iterable[str]) -> list[str]:
    """Return selectors that match exactly `names`, with repeated layers folded: `layers.{0..11}.mlp.{weight,bias}`."""
    paths = [tuple(name.split(".")) for name in names]
    numeric_indices = {index for path in paths for index, segment in enumerate(path) if is_number(segment)}
    for index in [*sorted(numeric_indices, reverse=True), _LAST_SEGMENT]:
        paths = _fold_segment(paths, index)
    return [escape_control_characters(".".join(path)) for path in paths]


def _fold_segment(paths: Iterable[_Segments], index: int) -> list[_Segments]:
    """Merge the paths that differ only in the number at `index`, or only in their `_LAST_SEGMENT`."""
    # The key is (prefix, suffix). A path that cannot be folded has the key (path, None).
    groups: dict[tuple[_Segments, _Segments | None], list[str]] = defaultdict(list)
    for path in paths:
        if index == _LAST_SEGMENT and len(path) > 1 and not path[-1].startswith("{"):
            groups[path[:-1], ()].append(path[-1])
        elif 0 <= index < len(path) and is_number(path[index]):
            groups[path[:index], path[index + 1 :]].append(path[index])
        else:
            groups[path, None] = []
    return [
        prefix if suffix is None else (*prefix, format_brace_group(segments), *suffix)
        for (prefix, suffix), segments in groups.items()
    ]


def format_name_list(names: Iterable[str], max_count: int = 4) -> str:
    """Fold `names`, and join the first `max_count` selectors for a message. The remainder is only counted."""
    selectors = fold_names(names)
    text = ", ".join(truncate_middle(selector, _MAX_SELECTOR_LENGTH) for selector in selectors[:max_count])
    if len(selectors) > max_count:
        text += f" and {len(selectors) - max_count:,} more"
    return text


def suggest_selector(names: Collection[str], all_names: Collection[str]) -> str:
    """Return a short selector that matches `names` and no other name in `all_names`, to suggest in a message."""
    unselected_paths = with_ancestors(name for name in all_names if name not in names)
    root_paths = dict.fromkeys(_find_root_path(name, unselected_paths) for name in names)
    if len(root_paths) > _MAX_LISTED_MODULES:
        # Scattered names often share a segment that no other name has, such as an adapter's name.
        segments = _find_distinctive_segments(root_paths, unselected_paths)
        if segments and len(segments) <= _MAX_DISTINCTIVE_SEGMENTS:
            return "*." + _join_alternatives(segments)
    return _join_alternatives(fold_names(root_paths))


def _find_root_path(name: str, unselected_paths: Collection[str]) -> str:
    """Return the outermost ancestor of `name` that is not in `unselected_paths`, or else `name`."""
    parent = name.rpartition(".")[0]
    while parent and parent not in unselected_paths:
        name = parent
        parent = name.rpartition(".")[0]
    return name


def _find_distinctive_segments(paths: Iterable[str], unselected_paths: Iterable[str]) -> list[str] | None:
    """Return each path's first non-numeric segment that is absent from `unselected_paths`, or None if one lacks it."""
    unselected_segments = {segment for path in unselected_paths for segment in path.split(".")}
    distinctive_segments: dict[str, None] = {}
    for path in paths:
        for segment in path.split("."):
            if segment not in unselected_segments and not is_number(segment):
                distinctive_segments[segment] = None
                break
        else:
            return None
    return list(distinctive_segments)


def _join_alternatives(selectors: Sequence[str]) -> str:
    return selectors[0] if len(selectors) == 1 else "{" + ",".join(selectors) + "}"
