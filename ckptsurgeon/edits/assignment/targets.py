"""Expands the name or pattern that is passed to `set` into the names to assign."""

import re

from ckptsurgeon.edits.selection import find_matched_paths
from ckptsurgeon.names.selectors import Names

PATTERN_SYNTAX = re.compile(r"^re:|[*{}]|(?:^|\.)-[0-9]+(?:\.|$)")


def expand_selector(selector: str, names: Names, new: bool) -> list[str]:
    """Return the names to set: `selector` itself if it is a plain name, or else its matches in `names`.

    With `new`, a pattern's last segment need not exist yet. It is added below each match of the preceding segments.
    """
    if not PATTERN_SYNTAX.search(selector) or selector in names.paths:
        return [selector]
    if selector.startswith("re:"):
        return list(names.find_matches(selector))
    parent, _, key = selector.rpartition(".")
    if new and not PATTERN_SYNTAX.search(key):
        return [f"{path}.{key}" for path in find_matched_paths(names, parent)]
    return find_matched_paths(names, selector)
