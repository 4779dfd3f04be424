"""Matches an optimizer's parameters to the weights: by name if it saves names, otherwise by order and shape."""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, permutations, takewhile

from ckptsurgeon.contents.saved_optimizers import SavedOptimizer
from ckptsurgeon.errors import escape_control_characters
from ckptsurgeon.names.conventions import canonicalize_name, remove_wrapper_segments
from ckptsurgeon.propagation.optimizer.errors import OptimizerPropagationError
from ckptsurgeon.propagation.optimizer.model_copies import find_model_copies
from ckptsurgeon.propagation.optimizer.parameter_state import infer_weight_shape
from ckptsurgeon.propagation.optimizer.parameters import Parameter, ParameterList
from ckptsurgeon.propagation.optimizer.shape_alignment import Cluster, align_parameters_by_shape
from ckptsurgeon.tensors.lazy import Shape

_MAX_PERMUTED_CONTAINERS = 4
_GENERIC_WORDS = {"optimizer", "optimiser", "optim", "opt", "state", "states", "dict", "model", "net", "pt", "bin"}


@dataclass
class ParameterAlignment:
    """One possible assignment of an optimizer's parameters to the weights."""

    clusters: Sequence[Cluster]
    method: str  # for the report, such as "by name"

    @property
    def weight_indices(self) -> list[int]:
        """Indices of the weights that the optimizer may train."""
        return [index for cluster in self.clusters for index in cluster.weight_indices]


def find_alignments(
    optimizer: SavedOptimizer, optimizer_name: str, parameters: ParameterList, removed_indices: Collection[int] = ()
) -> list[ParameterAlignment]:
    """Return an alignment for each model in the checkpoint that `optimizer` may belong to. Raises if there is none.

    If several match, they are filtered by three preferences, in this order: a model whose name resembles
    `optimizer_name`, a model with weights outside `removed_indices`, and a model that is not a copy of another.
    """
    group_shapes = [[infer_weight_shape(optimizer.state[key]) for key in group.keys] for group in optimizer.groups]
    copy_paths = find_model_copies(parameters.items)
    has_names = all(group.names is not None or not group.keys for group in optimizer.groups)
    if has_names and any(group_shapes):
        alignments = _align_parameters_by_name(optimizer, group_shapes, parameters.items)
    else:
        alignments = _align_parameters_by_order(group_shapes, parameters, copy_paths)

    words = _find_distinctive_words(optimizer_name)
    is_name_usable = words or optimizer_name.endswith(".bin")  # accelerate's `optimizer.bin` is for its first model
    preferences: list[Callable[[int], object]] = [
        lambda index: is_name_usable and _find_distinctive_words(parameters.items[index].container) == words,
        lambda index: index not in removed_indices,
        lambda index: index not in copy_paths,
    ]
    for is_preferred in preferences:
        preferred = [alignment for alignment in alignments if any(map(is_preferred, alignment.weight_indices))]
        alignments = preferred or alignments
    return alignments


def _find_distinctive_words(name: str) -> set[str]:
    """Return the words that identify a model or an optimizer: `actor` for `actor_optimizer_state_dict`."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return set(words) - _GENERIC_WORDS


def _align_parameters_by_order(
    group_shapes: Sequence[Sequence[Shape | None]], parameters: ParameterList, copy_paths: Mapping[int, str]
) -> list[ParameterAlignment]:
    """Try each state_dict alone, then all but the model copies together, then all together."""
    items = parameters.items
    all_indices = range(len(items))
    alignments = []
    for indices in _group_indices(all_indices, lambda index: (items[index].container, copy_paths.get(index))):
        alignments += _align_parameter_subset(group_shapes, parameters, indices, parameters.order_source is not None)
    if not alignments:
        non_copy_indices = [index for index in all_indices if index not in copy_paths]
        alignments = _align_parameters_across_containers(group_shapes, parameters, non_copy_indices)
    if not alignments:
        alignments = _align_parameters_across_containers(group_shapes, parameters, all_indices)
    if not alignments:
        raise OptimizerPropagationError(
            "the optimizer stores no parameter names, and its state shapes do not match the weights"
        )
    return alignments


def _align_parameters_across_containers(
    group_shapes: Sequence[Sequence[Shape | None]], parameters: ParameterList, indices: Iterable[int]
) -> list[ParameterAlignment]:
    """Align with the weights at `indices`. Their state_dicts have no relative order, so each permutation is tried."""
    containers = _group_indices(indices, lambda index: parameters.items[index].container)
    if parameters.order_source is None or len(containers) > _MAX_PERMUTED_CONTAINERS:
        return _align_parameter_subset(group_shapes, parameters, list(chain(*containers)), is_ordered=False)
    alignments = []
    for permutation in permutations(containers):
        alignments += _align_parameter_subset(group_shapes, parameters, list(chain(*permutation)), is_ordered=True)
    return alignments


def _align_parameter_subset(
    group_shapes: Sequence[Sequence[Shape | None]], parameters: ParameterList, indices: Sequence[int], is_ordered: bool
) -> list[ParameterAlignment]:
    """Return the alignment with the weights at `indices` as a list of one item, or an empty list."""
    subset = [parameters.items[index] for index in indices]
    unordered_names = None if is_ordered else [parameter.name for parameter in subset]
    subset_clusters = align_parameters_by_shape(
        group_shapes, [parameter.shape for parameter in subset], unordered_names
    )
    if subset_clusters is None:
        return []
    clusters = [
        cluster._replace(weight_indices=[indices[subset_index] for subset_index in cluster.weight_indices])
        for cluster in subset_clusters
    ]
    method = f"by shape, in the order of {parameters.order_source}" if is_ordered else "by shape"
    return [ParameterAlignment(clusters, method)]


def _group_indices(indices: Iterable[int], get_key: Callable[[int], Hashable]) -> list[list[int]]:
    indices_by_key = defaultdict(list)
    for index in indices:
        indices_by_key[get_key(index)].append(index)
    return list(indices_by_key.values())


def _align_parameters_by_name(
    optimizer: SavedOptimizer, group_shapes: Sequence[Sequence[Shape | None]], parameters: Sequence[Parameter]
) -> list[ParameterAlignment]:
    """Return an alignment for each prefix below which the checkpoint has all of the optimizer's names and shapes."""
    names_by_ref = {
        (group_index, index): _normalize_name(name)
        for group_index, group in enumerate(optimizer.groups)
        for index, name in enumerate(group.names or ())
    }
    indices_by_name = _map_normalized_names(parameters)

    def match_names_below(prefix: str) -> tuple[int, ...] | None:
        weight_indices = []
        for (group_index, index), name in names_by_ref.items():
            weight_index = indices_by_name.get(prefix + name)
            if weight_index is None or group_shapes[group_index][index] not in (None, parameters[weight_index].shape):
                return None
            weight_indices.append(weight_index)
        return tuple(weight_indices)

    first_name = next(iter(names_by_ref.values()))
    prefixes = [name.removesuffix(first_name) for name in indices_by_name if f".{name}".endswith(f".{first_name}")]
    alignments = []
    for match in dict.fromkeys(filter(None, map(match_names_below, prefixes))):
        clusters = [Cluster([weight_index], [ref]) for ref, weight_index in zip(names_by_ref, match, strict=True)]
        alignments.append(ParameterAlignment(clusters, "by name"))
    if not alignments:
        raise OptimizerPropagationError(
            "no saved model matches the names and shapes of all the optimizer's parameters, "
            f"such as {escape_control_characters(first_name)}"
        )
    return alignments


def _map_normalized_names(parameters: Sequence[Parameter]) -> dict[str, int]:
    indices_by_name = {}
    for index, parameter in enumerate(parameters):
        aliases = parameter.stored_names if parameter.conversion_index is None else ()
        for name in (*aliases, parameter.name):
            indices_by_name[_normalize_name(name)] = index
    return indices_by_name


def _normalize_name(name: str) -> str:
    """Strip the segments of wrappers and of peft's default adapter from `name`, since saving may remove them."""
    return canonicalize_name(re.sub(r"(?<=\.)default\.|\.default$", "", name))


def derive_optimizer_name(saved_name: str, source: Parameter, output: Parameter) -> str:
    """Derive the optimizer's name for `output` from `saved_name`, its name for `source`.

    Renaming the model's container does not change the name.
    """
    old_name = source.name.removeprefix(source.container)
    new_name = output.name.removeprefix(output.container)
    if old_name == new_name:
        return saved_name
    if saved_name.endswith(old_name):  # the optimizer's names have a prefix that the weights lack
        return saved_name.removesuffix(old_name) + new_name

    unwrapped_name = remove_wrapper_segments(saved_name)
    if old_name.endswith(unwrapped_name):  # the weights have a prefix that the optimizer's names lack
        weight_prefix = old_name.removesuffix(unwrapped_name)
        if new_name.startswith(weight_prefix):
            return saved_name.removesuffix(unwrapped_name) + new_name.removeprefix(weight_prefix)
        if unwrapped_name == saved_name:
            return new_name

    suffix_length = sum(takewhile(bool, map(operator.eq, reversed(old_name), reversed(new_name), strict=False)))
    old_prefix = old_name[: len(old_name) - suffix_length]
    if saved_name.startswith(old_prefix):  # the optimizer's name has another suffix, such as peft's adapter name
        return new_name[: len(new_name) - suffix_length] + saved_name.removeprefix(old_prefix)
    raise OptimizerPropagationError(
        f"the optimizer's name for {escape_control_characters(output.name)} cannot be derived from "
        f"{escape_control_characters(saved_name)}, its name for {escape_control_characters(source.name)}"
    )
