"""Reorders routers together with their experts. A router is a sibling of a list with one slice for each item."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.mirrors.by_name import list_names_below
from ckptsurgeon.contents.report import Report
from ckptsurgeon.contents.roles import TRAINING_ROLES
from ckptsurgeon.edits.shapes.pick_permute_reshape import pick_slices
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.segments import is_number, with_ancestors
from ckptsurgeon.tensors.lazy import LazyTensor


class StaleRouter(NamedTuple):
    name: str
    list_prefix: str
    order: tuple[int, ...]  # the old number of each output item
    dim: int | None  # the dimension with the slices; None if that is not certain


class _ReorderedList(NamedTuple):
    prefix: str
    order: tuple[int, ...]
    old_count: int


def propagate_to_routers(index: Index) -> Index:
    routers = [
        router
        for router in find_stale_routers(index)
        if router.dim is not None and router.name not in index.roles.quantized
    ]
    if not routers:
        return index
    # Equal edits share one step, so that optimizer propagation need not distinguish their weights.
    shared_steps = {
        (router.order, router.dim): partial(_reorder_router_slices, router.order, router.dim or 0) for router in routers
    }
    steps = {router.name: shared_steps[router.order, router.dim] for router in routers}
    values = {name: step(name, [index.tensors[name].data]) for name, step in steps.items()}
    return index.with_data(values, steps).with_report(
        Report(notes=[f"{format_name_list(values)} was reordered with the experts"])
    )


def find_stale_routers(index: Index) -> Iterator[StaleRouter]:
    reordered_lists = list(_find_reordered_lists(index))
    if not reordered_lists:
        return
    sorted_names = sorted(name for name in index.tensors if index.roles[name] not in TRAINING_ROLES)
    for prefix, order, old_count in reordered_lists:
        items = list_names_below(sorted_names, prefix)
        # A size that the items have too, such as the hidden size, is no evidence by itself.
        is_distinct_size = not any(old_count in index.shapes[name] for name in items)
        is_experts = _is_list_of_experts(prefix)
        if not is_distinct_size and not is_experts:
            continue
        parent = prefix[: prefix[:-1].rfind(".") + 1]
        for name in _iter_possible_router_tensors(index, list_names_below(sorted_names, parent), parent, old_count):
            shape = index.shapes[name]
            is_certain = is_experts and shape.count(old_count) == 1 and is_distinct_size
            yield StaleRouter(name, prefix, order, shape.index(old_count) if is_certain else None)


def _iter_possible_router_tensors(index: Index, names: Sequence[str], parent: str, item_count: int) -> Iterator[str]:
    """Yield the vectors and matrices in `names` that have a dimension of `item_count` and were not reshaped."""
    independent_names = index.independent_names
    for name in names:
        lineage = index.lineages[name]
        shape = index.shapes[name]
        is_in_list = any(map(is_number, name.removeprefix(parent).split(".")))
        is_handled = (
            lineage.original_name in independent_names
            or lineage.original_name is None
            or any(map(callable, lineage.steps))
        )
        if not is_in_list and not is_handled and item_count in shape and len(shape) <= 2:
            yield name


def _is_list_of_experts(prefix: str) -> bool:
    return "expert" in prefix[:-1].rpartition(".")[2].lower()


def _reorder_router_slices(order: Sequence[int], dim: int, name: str, inputs: Sequence[LazyTensor]) -> LazyTensor:
    return pick_slices(name, inputs[0], [range(number, number + 1) for number in order], dim)


def _find_reordered_lists(index: Index) -> Iterator[_ReorderedList]:
    """Yield the expert lists and nested lists of `index` whose items were moved, removed or repeated."""
    old_numbers = _find_numbered_children(index.original)
    for prefix, items_by_number in _map_source_items(index).items():
        old_items = [item for number in sorted(items_by_number) for item in items_by_number[number]]
        old_prefixes = {old_prefix for old_prefix, _ in old_items}
        if len(old_prefixes) > 1 or sorted(items_by_number) != list(range(len(old_items))):
            continue
        old_order = sorted(old_numbers[old_prefixes.pop()])
        order = tuple(number for _, number in old_items)
        if len(old_order) > 1 and old_order == list(range(len(old_order))) and list(order) != old_order:
            yield _ReorderedList(prefix, order, len(old_order))


def _map_source_items(index: Index) -> dict[str, dict[int, set[tuple[str, int]]]]:
    """Map the prefix and number of each expert or nested list item to its source prefixes and numbers."""
    source_items: dict[str, dict[int, set[tuple[str, int]]]] = defaultdict(lambda: defaultdict(set))
    for name in index.tensors:
        original_name = index.lineages[name].original_name
        if original_name is None or index.roles[name] in TRAINING_ROLES:
            continue
        items = _split_name_at_numbers(name)
        old_items = _split_name_at_numbers(original_name)
        if len(items) != len(old_items):
            continue
        for depth, (prefix, number) in enumerate(items):
            if depth > 0 or _is_list_of_experts(prefix):
                source_items[prefix][number].add(old_items[depth])
    return source_items


def _find_numbered_children(index: Index) -> Mapping[str, set[int]]:
    children = defaultdict(set)
    for path in with_ancestors(index.tensors):
        parent, dot, segment = path.rpartition(".")
        if is_number(segment):
            children[parent + dot].add(int(segment))
    return children


def _split_name_at_numbers(name: str) -> list[tuple[str, int]]:
    """Return the prefix and the number of each numbered module in `name`."""
    items = []
    prefix = ""
    for segment in name.split(".")[:-1]:
        if is_number(segment):
            items.append((prefix, int(segment)))
        prefix += segment + "."
    return items
