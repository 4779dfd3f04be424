"""A checkpoint's tensors as a tree that fits a screen.

Siblings of the same structure share one row, and deep or small branches are collapsed when there are too many rows.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

from ckptsurgeon.names.folding import format_brace_group
from ckptsurgeon.names.segments import get_natural_sort_key, is_number

_MAX_DEPTH = 40
_MAX_LABEL_LENGTH = 32
_MAX_UNFOLDED_SIBLINGS = 6  # more siblings than this share a row, however long its label is

type DTypeAndShape = tuple[str, tuple[int, ...]]


@dataclass(eq=False)
class TreeRow:
    """A line of the tree: a tensor, a module, or several siblings of the same structure."""

    label: str
    names: list[str]  # the names of all tensors in this row and its descendants
    depth: int
    spec: DTypeAndShape | None = None  # None for a module
    children: list[TreeRow] = field(default_factory=list)
    is_expanded: bool = False

    @property
    def is_small_module(self) -> bool:
        """Whether its children are all tensors, and at most two of them, or five for a batch norm."""
        leaves = [child.label for child in self.children if child.spec is not None and "." not in child.label]
        return 0 < len(leaves) == len(self.children) <= (5 if "running_mean" in leaves else 2)


@dataclass(eq=False)
class _NameTreeNode:
    """A module or a tensor in the tree of names, before siblings are folded."""

    spec: DTypeAndShape | None = None
    name: str = ""
    children: dict[str, _NameTreeNode] = field(default_factory=dict)

    @cached_property
    def structure_hash(self) -> int:
        """A hash that is equal for nodes with the same names, dtypes and shapes below them."""
        return hash((self.spec, frozenset((key, child.structure_hash) for key, child in self.children.items())))


def build_tree_rows(
    specs: Mapping[str, DTypeAndShape], sizes: Mapping[str, int], max_rows: int, *, tensor_rows: bool
) -> list[TreeRow]:
    """Return the visible rows, in display order.

    Args:
        specs: The dtype name and shape of each tensor.
        sizes: The size of each tensor in bytes.
        max_rows: Branches are expanded while the row count does not exceed this.
        tensor_rows: Show a row for each tensor, even in a module that contains only a few tensors.
    """
    root = TreeRow("", [], -1, children=_build_child_rows([_build_name_tree(specs)], 0, tensor_rows))
    remaining_rows = max_rows
    tie_breaker = count()
    queue = [(0, 0, next(tie_breaker), root)]
    while queue:  # expand the shallowest rows first, and at equal depth the largest
        *_, row = heapq.heappop(queue)
        if row is root or (len(row.children) <= remaining_rows and not row.is_small_module):
            row.is_expanded = True
            remaining_rows -= len(row.children)
            for child in row.children:
                nbytes = sum(sizes[name] for name in child.names)
                heapq.heappush(queue, (child.depth, -nbytes, next(tie_breaker), child))
    return list(_iter_visible_rows(root))


def _build_name_tree(specs: Mapping[str, DTypeAndShape]) -> _NameTreeNode:
    """Build the tree of names. A module's key ends in a dot, so that it cannot collide with a tensor's key."""
    root = _NameTreeNode()
    for name, spec in specs.items():
        node = root
        *module_segments, leaf = name.split(".", _MAX_DEPTH)
        for segment in module_segments:
            key = segment + "."
            if key not in node.children:
                node.children[key] = _NameTreeNode()
            node = node.children[key]
        node.children[leaf] = _NameTreeNode(spec, name)
    return root


def _build_child_rows(nodes: list[_NameTreeNode], depth: int, tensor_rows: bool) -> list[TreeRow]:
    """Build the rows below `nodes`, which all have the same structure and share one row."""
    rows = []
    for keys in _group_sibling_keys(nodes[0]):
        label = _format_label(keys)
        members = [node.children[key] for node in nodes for key in keys]
        if members[0].spec is not None:
            rows.append(TreeRow(label, [member.name for member in members], depth, members[0].spec))
        else:
            rows += _build_module_rows(label, members, depth, tensor_rows)
    return rows


def _build_module_rows(label: str, modules: list[_NameTreeNode], depth: int, tensor_rows: bool) -> list[TreeRow]:
    """Return one row for `modules`, or their children's rows with `label` as a prefix, if that is more compact."""
    children = _build_child_rows(modules, depth + 1, tensor_rows)
    row = TreeRow(label, [name for child in children for name in child.names], depth, None, children)
    if row.is_small_module:
        is_flattened = tensor_rows
    else:
        is_flattened = len(children) == 1 and len(label + children[0].label) < _MAX_LABEL_LENGTH
    return [_promote_row(child, f"{label}.") for child in children] if is_flattened else [row]


def _group_sibling_keys(node: _NameTreeNode) -> list[list[str]]:
    """Group the keys of the children of `node` that share a row."""
    keys_by_structure = defaultdict(list)
    for key in sorted(node.children, key=get_natural_sort_key):
        child = node.children[key]
        is_numbered = is_number(key.rstrip("."))
        # Tensors fold only if they are numbered: a norm's weight and bias have the same shape, but are unrelated.
        needs_own_row = child.spec is not None and not is_numbered
        keys_by_structure[child.structure_hash, is_numbered, key if needs_own_row else None].append(key)
    groups = []
    for keys in keys_by_structure.values():
        if len(keys) > _MAX_UNFOLDED_SIBLINGS or len(_format_label(keys)) <= _MAX_LABEL_LENGTH:
            groups.append(keys)
        else:
            groups += [[key] for key in keys]
    return groups


def _promote_row(row: TreeRow, label_prefix: str) -> TreeRow:
    """Return a copy of `row` and its descendants one level higher, with `label_prefix` prepended to its label."""
    children = [_promote_row(child, "") for child in row.children]
    return TreeRow(label_prefix + row.label, row.names, row.depth - 1, row.spec, children)


def _format_label(keys: list[str]) -> str:
    """Format one label for several siblings, such as `{q,k,v}_proj`. Their common suffix is outside the braces."""
    token_lists = [key.removesuffix(".").split("_") for key in keys]
    suffix_tokens: list[str] = []
    while len(token_lists) > 1 and all(len(words) > 1 and words[-1] == token_lists[0][-1] for words in token_lists):
        suffix_tokens.insert(0, token_lists[0][-1])
        token_lists = [words[:-1] for words in token_lists]
    return "_".join([format_brace_group(["_".join(words) for words in token_lists]), *suffix_tokens])


def _iter_visible_rows(row: TreeRow) -> Iterator[TreeRow]:
    if row.is_expanded:
        for child in row.children:
            yield child
            yield from _iter_visible_rows(child)
