"""Finds mirrors whose names contain the names of the weights, with another prefix, separator or suffix."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain

from ckptsurgeon.contents.container_lookup import find_container_prefix
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.mirrors.mirror import Mirror, NamePattern
from ckptsurgeon.names.segments import NUMBER_SEGMENT, get_common_path, is_number, iter_prefixes
from ckptsurgeon.tensors.lazy import Shape

_SEPARATORS = (".", "", "_", "/", "__", "-")
_WITHOUT_SEPARATORS = str.maketrans("", "", "._/-")
_WORD = re.compile(r"[^._/-]+")
_DIGITS = re.compile("[0-9]+")
_MAX_SUFFIX_WORDS = 4  # as in `.max_exp_avg_sq`
_MAX_SOURCES_PER_KEY = 8  # one is enough to find a mirror, and the bound keeps the search linear

type _SourceTable = Mapping[tuple[Shape, str], Sequence[tuple[str, str]]]
"""Maps (shape, relative name without separators) to the prefix and relative name of each matching source."""


class NamedMirrorSearch:
    """Finds the named mirrors among `names`.

    Tensors that differ only in their layer numbers form a group. One member per group is tested, which rejects most.
    """

    def __init__(self, index: Index, names: Collection[str]) -> None:
        self._index = index
        self._has_omitted_sources = False
        self._groups: dict[tuple[str, Shape], list[str]] = defaultdict(list)
        has_containers = index.layout is not None and len(index.layout.containers) > 1
        for name in names:
            if index.shapes[name]:
                container = find_container_prefix(index, name) if has_containers else ""
                template = container + NUMBER_SEGMENT.sub("#", name.removeprefix(container))
                self._groups[template, index.shapes[name]].append(name)
        self._leaves = tuple(
            {group[0].rpartition(".")[2].translate(_WITHOUT_SEPARATORS) for group in self._groups.values()}
        )

    def find_mirrors(self, sources: Collection[str]) -> list[Mirror]:
        """Find the mirrors that include at least one of `sources`, which is a set or a dict."""
        mirrors = self._all_mirrors
        if self._has_omitted_sources:  # search again, with these sources first
            groups = sorted(self._groups.values(), key=lambda group: not any(name in sources for name in group))
            mirrors = self._find_mirrors_of_source_groups(groups)
        return [mirror for mirror in mirrors if any(source in sources for source in mirror.pairs)]

    @cached_property
    def _all_mirrors(self) -> list[Mirror]:
        return self._find_mirrors_of_source_groups(list(self._groups.values()))

    def _find_mirrors_of_source_groups(self, groups: Sequence[Sequence[str]]) -> list[Mirror]:
        matches = self._match_names_to_sources([group[0] for group in groups], groups)
        # With a number in the mirror's prefix, as in `averages.0.fc`, each group member is in a separate mirror.
        numbered = {name for name in matches if any(NUMBER_SEGMENT.search(match[1].prefix) for match in matches[name])}
        matches |= self._match_names_to_sources(
            [name for group in groups if group[0] in numbered for name in group], groups
        )
        if not matches:
            return []
        sorted_names = sorted(self._index.tensors)
        distinct_matches = dict.fromkeys(chain.from_iterable(matches.values()))
        mirrors = [_build_mirror(self._index, sorted_names, prefix, pattern) for prefix, pattern in distinct_matches]
        return mirrors + _find_sibling_entries(self._index, mirrors)

    def _match_names_to_sources(
        self, candidates: Sequence[str], groups: Sequence[Sequence[str]]
    ) -> dict[str, list[tuple[str, NamePattern]]]:
        """Map each of `candidates` that matches a source in `groups` to the source prefixes and name patterns."""
        index = self._index
        shapes = {index.shapes[name] for name in candidates}
        numbers = {number for name in candidates for number in _DIGITS.findall(name)}
        sources = []
        for group in groups:
            if index.shapes[group[0]] in shapes:
                sources += [group[0], *(name for name in group[1:] if numbers.issuperset(_DIGITS.findall(name)))]
        table = _build_source_table(index, sources)
        self._has_omitted_sources |= any(len(rows) == _MAX_SOURCES_PER_KEY for rows in table.values())
        matches = defaultdict(list)
        for name in candidates:
            for source, prefix, pattern in _iter_matching_sources(name, index.shapes[name], table, self._leaves):
                if not _is_repeated_module(index, source, name, prefix, pattern):
                    matches[name].append((prefix, pattern))
        return matches


def _is_repeated_module(index: Index, source: str, name: str, prefix: str, pattern: NamePattern) -> bool:
    """Whether `source` and `name` likely belong to one model: both are vectors, or `name` is in a numbered layer."""
    container = find_container_prefix(index, name)
    if container != find_container_prefix(index, source):
        return False
    is_in_layer = NUMBER_SEGMENT.search(pattern.prefix.removeprefix(container)) is not None
    return len(index.shapes[name]) < 2 or (is_in_layer and "." not in source.removeprefix(prefix))


def list_names_below(sorted_names: Sequence[str], prefix: str) -> Sequence[str]:
    start = bisect_left(sorted_names, prefix)
    stop = bisect_left(sorted_names, prefix + chr(0x10FFFF), start)
    return sorted_names[start:stop]


def iter_model_prefixes(index: Index, name: str) -> Iterator[str]:
    """Yield the prefixes of `name` that may be a model's root. Numbered layers are not mirrors of each other."""
    container = find_container_prefix(index, name)
    prefix = ""
    yield prefix
    for segment in name.split(".")[:-1]:
        prefix += segment + "."
        if is_number(segment) and len(prefix) > len(container):
            return
        yield prefix


def _build_source_table(index: Index, sources: Collection[str]) -> _SourceTable:
    table: dict[tuple[Shape, str], list[tuple[str, str]]] = defaultdict(list)
    for name in sources:
        shape = index.shapes[name]
        for prefix in iter_model_prefixes(index, name):
            relative_name = name.removeprefix(prefix)
            if is_number(relative_name):  # an item of a list
                continue
            rows = table[shape, relative_name.translate(_WITHOUT_SEPARATORS)]
            if len(rows) < _MAX_SOURCES_PER_KEY:
                rows.append((prefix, relative_name))
    return table


def _iter_matching_sources(
    name: str, shape: Shape, table: _SourceTable, leaves: tuple[str, ...]
) -> Iterator[tuple[str, str, NamePattern]]:
    """Yield each source in `table` whose relative name occurs in `name`, with its prefix and longest pattern."""
    matched_sources = {name}
    matched_prefixes: set[str] = set()
    for key in _iter_word_sequences(name, leaves):
        # `state.fc2.bias` mirrors `model.fc2.bias`, so it does not also mirror `model.fc1.bias` as `bias`.
        outer_prefixes = tuple(matched_prefixes)
        for prefix, relative_name in table.get((shape, key), ()):
            source = prefix + relative_name
            if source in matched_sources or prefix[:-1].startswith(outer_prefixes):
                continue
            pattern = _derive_name_pattern(name, relative_name)
            if pattern is not None:
                matched_sources.add(source)
                matched_prefixes.add(prefix)
                yield source, prefix, pattern


def _iter_word_sequences(name: str, leaves: tuple[str, ...]) -> Iterator[str]:
    """Yield the word sequences in `name` that end in one of `leaves`, longest first and without separators."""
    words = _WORD.findall(name)
    joined = "".join(words)
    offsets = [0, *accumulate(map(len, words))]
    for stop in range(len(words), max(0, len(words) - _MAX_SUFFIX_WORDS - 1), -1):
        if joined.endswith(leaves, 0, offsets[stop]):
            for start in range(stop):
                yield joined[offsets[start] : offsets[stop]]


def _derive_name_pattern(name: str, relative_name: str) -> NamePattern | None:
    for separator in _SEPARATORS:
        prefix, match, suffix = name.rpartition(relative_name.replace(".", separator))
        if match and "." not in suffix[1:]:
            return NamePattern(prefix, separator, suffix)
    return None


def _build_mirror(index: Index, sorted_names: Sequence[str], prefix: str, pattern: NamePattern) -> Mirror:
    """Build the mirror of all tensors below `prefix` for which `pattern` matches a tensor of the same shape."""
    pairs = {}
    for source in list_names_below(sorted_names, prefix):
        name = pattern.format_name(source.removeprefix(prefix))
        if index.shapes.get(name) == index.shapes[source]:
            pairs[source] = name
    # If the sources are in a container of their own, renaming that container is no edit of the model.
    common_path = get_common_path(source.split(".")[:-1] for source in pairs)
    container = find_container_prefix(index, f"{common_path}.")
    if len(container) <= len(prefix):
        return Mirror(prefix, pairs, pattern)
    extension = container.removeprefix(prefix).replace(".", pattern.separator)
    return Mirror(container, pairs, pattern._replace(prefix=pattern.prefix + extension))


def _find_sibling_entries(index: Index, mirrors: Sequence[Mirror]) -> list[Mirror]:
    """Find the other entries, such as step counts, of the per-weight dicts that contain `mirrors`."""
    owners: dict[str, tuple[Mirror, NamePattern, str]] = {}
    for mirror in mirrors:
        if mirror.pattern and mirror.pattern.suffix.startswith("."):
            for source, name in mirror.pairs.items():
                owners.setdefault(name[: name.rfind(".") + 1], (mirror, mirror.pattern, source))
    if not owners:
        return []
    sibling_pairs: dict[tuple[Mirror, NamePattern], dict[str, str]] = defaultdict(dict)
    for name in index.entries:
        owner = next((prefix for prefix in iter_prefixes(name) if prefix in owners), None)
        if owner is None:
            continue
        mirror, pattern, source = owners[owner]
        if index.shapes.get(name) != index.shapes[source]:
            sibling_pairs[mirror, pattern._replace(suffix=name[len(owner) - 1 :])][source] = name
    return [
        Mirror(mirror.source_prefix, pairs, pattern, parent_mirror=mirror)
        for (mirror, pattern), pairs in sibling_pairs.items()
    ]
