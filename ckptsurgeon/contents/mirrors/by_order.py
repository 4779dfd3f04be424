"""Finds mirrors that are lists with the model's sequence of shapes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from ckptsurgeon.contents.container_lookup import find_container_prefix
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.mirrors.by_name import iter_model_prefixes
from ckptsurgeon.contents.mirrors.mirror import Mirror
from ckptsurgeon.contents.roles import Role
from ckptsurgeon.names.segments import get_natural_sort_key, is_number
from ckptsurgeon.tensors.lazy import Shape


def find_list_mirrors(
    index: Index, lists: Sequence[Sequence[str]], sources: Collection[str], names: Collection[str]
) -> list[Mirror]:
    """Find the `lists` that match a model containing one of `sources`. `names` are all tensors, in saved order."""
    if not lists:
        return []
    listed = {name for items in lists for name in items if _has_numbered_leaf(name)}
    model_prefixes = {prefix for name in sources if name not in listed for prefix in iter_model_prefixes(index, name)}
    models: dict[str, list[str]] = defaultdict(list)
    for name in names:
        for prefix in model_prefixes.intersection(iter_model_prefixes(index, name)):
            models[prefix].append(name)
    return [mirror for items in lists for mirror in _match_list_to_models(index, items, models)]


def _has_numbered_leaf(name: str) -> bool:
    return is_number(name.rpartition(".")[2])


def find_tensor_lists(index: Index, names: Collection[str]) -> list[list[str]]:
    """Group `names` into lists of tensors. A list of dicts produces one list per dict key."""
    lists: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in names:
        if name.endswith((".weight", ".bias")):
            continue
        parent, _, leaf = name.rpartition(".")
        grandparent, _, key = parent.rpartition(".")
        if is_number(leaf):
            lists[parent, ""].append(name)
        elif is_number(key) and _may_be_state_entry(index, name):
            lists[grandparent, leaf].append(name)
    return [sorted(items, key=get_natural_sort_key) for items in lists.values()]


def _may_be_state_entry(index: Index, name: str) -> bool:
    """Whether a name such as `state.3.momentum` may be in a list of dicts, and not in a list of layers."""
    parent = name.rpartition(".")[0]
    if index.roles[name] is Role.BUFFER:
        return False
    return index.layout is None or find_container_prefix(index, name) == f"{parent}."


def _match_list_to_models(index: Index, items: Sequence[str], models: Mapping[str, Sequence[str]]) -> list[Mirror]:
    """Return a mirror for each innermost model in `models` whose shapes match `items`."""
    mirrors: list[Mirror] = []
    list_prefix = items[0].rsplit(".", 1 if _has_numbered_leaf(items[0]) else 2)[0] + "."
    for prefix in sorted(models, key=len, reverse=True):
        if prefix.startswith(list_prefix) or any(mirror.source_prefix.startswith(prefix) for mirror in mirrors):
            continue
        tensors = [name for name in models[prefix] if not name.startswith(list_prefix)]
        weights = [name for name in tensors if index.roles[name] is not Role.BUFFER]
        mirror = _align_items_with_sources(index, prefix, weights, items) or _align_items_with_sources(
            index, prefix, tensors, items
        )
        if mirror is not None:
            mirrors.append(mirror)
    return mirrors


def _align_items_with_sources(index: Index, prefix: str, sources: Sequence[str], items: Sequence[str]) -> Mirror | None:
    """Pair `items` with `sources`, skipping frozen sources. Returns None if the shapes do not match."""
    item_shapes = [index.shapes[name] for name in items]
    source_shapes = [index.shapes[name] for name in sources]
    source_counts = Counter(source_shapes)
    if not Counter(item_shapes) <= source_counts or not _has_significant_match(index, sources, items):
        return None
    if index.has_saved_order:
        earliest = _find_subsequence(item_shapes, source_shapes)
        latest = [len(sources) - 1 - offset for offset in _find_subsequence(item_shapes[::-1], source_shapes[::-1])]
        if earliest and earliest == latest[::-1]:
            return Mirror(prefix, {sources[offset]: item for offset, item in zip(earliest, items, strict=True)})
    pairs = _pair_items_by_shape(index, sources, items)
    return Mirror(prefix, pairs, is_aligned=all(source_counts[shape] == 1 for shape in item_shapes))


def _pair_items_by_shape(index: Index, sources: Sequence[str], items: Sequence[str]) -> dict[str, str]:
    """Map `sources` to `items` of equal shape, from the end, since frozen weights are usually first.

    Each remaining source is mapped to the last item of its shape.
    """
    sources_by_shape = defaultdict(list)
    for name in sources:
        sources_by_shape[index.shapes[name]].append(name)
    pairs = {sources_by_shape[index.shapes[item]].pop(): item for item in reversed(items)}
    item_by_shape = {index.shapes[item]: item for item in items}
    return pairs | {name: item for shape, item in item_by_shape.items() for name in sources_by_shape[shape]}


def _has_significant_match(index: Index, sources: Sequence[str], items: Sequence[str]) -> bool:
    """Whether `items` are unlikely to match `sources` by chance, as a model's own `ParameterList` might."""
    item_matrix_count = sum(len(index.shapes[name]) > 1 for name in items)
    source_matrix_count = sum(len(index.shapes[name]) > 1 for name in sources)
    if find_container_prefix(index, items[0]) == find_container_prefix(index, sources[0]):
        return len(items) > 1 and item_matrix_count == source_matrix_count > 0
    item_vector_count = sum(len(index.shapes[name]) == 1 for name in items)
    source_vector_count = sum(len(index.shapes[name]) == 1 for name in sources)
    return item_matrix_count > 0 or (item_vector_count > 1 and 2 * item_vector_count >= source_vector_count)


def _find_subsequence(needle: Sequence[Shape], haystack: Sequence[Shape]) -> list[int]:
    """Return the earliest indices of `needle` as a subsequence of `haystack`, or an empty list."""
    indices: list[int] = []
    for offset, shape in enumerate(haystack):
        if len(indices) < len(needle) and shape == needle[len(indices)]:
            indices.append(offset)
    return indices if len(indices) == len(needle) else []
