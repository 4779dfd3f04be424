"""Infers ties from bit-identical weights, for formats that do not record ties.

`load_state_dict` and `dcp.load` write all names of a tie into one tensor, which reverts an edit of a single name. Equal
bytes alone do not imply a tie: constants, repeated layers and a newly cloned network are equal too.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from functools import cached_property

from ckptsurgeon.contents.entries import TieMarker
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.roles import Role
from ckptsurgeon.contents.saved_optimizers import find_optimizers
from ckptsurgeon.names.segments import NUMBER_SEGMENT, iter_prefixes
from ckptsurgeon.tensors.lazy import LazyTensor, Shape
from ckptsurgeon.tensors.threads import map_chunks

_SAMPLE_ELEMENTS = 256


def mark_inferred_ties(index: Index) -> None:
    """Mark the likely ties of a newly read `index`, so that an edit of one name changes all of them.

    To keep opening fast, this samples only the weights outside repeated layers, and the trained weights that
    may be tied to untrained ones. Validation at a save checks the remaining weights, if they are edited.
    """
    finder = TieFinder(index, includes_ambiguous=False)
    template_counts = Counter(map(_mask_layer_numbers, finder.weight_names))
    untied_names = {name for name in finder.weight_names if index.tensors[name].tie is None}
    unique_names = {name for name in untied_names if template_counts[_mask_layer_numbers(name)] == 1}
    groups = finder.find_tie_groups(unique_names, unique_names)
    groups += finder.find_tie_groups(untied_names & finder.trained_names, untied_names - finder.trained_names)
    for names in groups:
        tie = TieMarker([index.tensors[name].data for name in names])  # compares all bytes once an edit needs it
        for name in names:
            index.tensors[name].tie = tie


class TieFinder:
    """Finds likely ties among the weights of `index` by dtype, shape and a sample. The caller compares all bytes.

    `includes_ambiguous` selects whether to report equal weights in two networks of one structure whose other weights
    differ. They may be a shared embedding, or a frozen weight and its moving average.
    """

    def __init__(self, index: Index, *, includes_ambiguous: bool) -> None:
        self._index = index
        self._includes_ambiguous = includes_ambiguous
        self._samples: dict[str, bytes] = {}
        self._structures: dict[str, frozenset[tuple[str, Shape]]] = {}
        self.weight_names = {
            name for name, entry in index.tensors.items() if entry.data.size > 1 and index.roles[name] is Role.WEIGHT
        }

    @cached_property
    def trained_names(self) -> set[str]:
        """The weights that an optimizer lists by name. It lists a tied parameter once."""
        keys = {key for optimizer in find_optimizers(self._index.entries) for key in optimizer.state}
        locations = self._index.layout.locations if self._index.layout else {}
        return {name for name in self.weight_names if name in locations and locations[name][1] in keys}

    def find_tie_groups(self, first_names: Collection[str], second_names: Collection[str]) -> list[list[str]]:
        """Return the groups of likely tied weights that have a name in `first_names` and one in `second_names`."""

        def select_groups(groups: Iterable[list[str]]) -> list[list[str]]:
            return [
                names
                for names in groups
                if len(names) > 1
                and any(name in first_names for name in names)
                and any(name in second_names for name in names)
            ]

        names_by_type: dict[Hashable, list[str]] = defaultdict(list)
        for name in sorted(self.weight_names.intersection([*first_names, *second_names])):
            names_by_type[self._get_dtype_and_shape(name)].append(name)
        candidates = [name for names in select_groups(names_by_type.values()) for name in names]
        self._read_samples(candidates)
        names_by_sample: dict[Hashable, list[str]] = defaultdict(list)
        for name in candidates:
            if not self._has_constant_sample(name):
                names_by_sample[self._get_dtype_and_shape(name), self._samples[name]].append(name)
        equal_groups = select_groups(names_by_sample.values())
        return select_groups(group for names in equal_groups for group in self._split_independent_weights(names))

    def _get_dtype_and_shape(self, name: str) -> Hashable:
        data = self._index.tensors[name].data
        return data.dtype, data.shape

    def _read_samples(self, names: Iterable[str]) -> None:
        unread_names = [name for name in names if name not in self._samples]
        tails = [_slice_tail(self._index.tensors[name].data) for name in unread_names]
        chunks = map_chunks([[tail] for tail in tails], lambda index, start, stop: tails[index].read(start, stop))
        for name, [chunk] in zip(unread_names, chunks, strict=True):
            self._samples[name] = chunk.tobytes()

    def _has_constant_sample(self, name: str) -> bool:
        """Whether the sample of `name` repeats one element, as a newly initialized norm or bias does."""
        sample = self._samples[name]
        itemsize = self._index.tensors[name].data.dtype.itemsize
        return sample[itemsize:] == sample[:-itemsize]

    def _split_independent_weights(self, names: list[str]) -> list[list[str]]:
        """Partition the equal tensors `names` into groups whose equality only a tie can explain."""
        groups: list[list[str]] = []
        for name in names:
            for group in groups:
                if not any(self._are_independent_weights(name, member) for member in group):
                    group.append(name)
                    break
            else:
                groups.append([name])
        return groups

    def _are_independent_weights(self, first: str, second: str) -> bool:
        trained_count = len(self.trained_names & {first, second})
        if trained_count == 2:
            return True
        containers = self._index.layout.containers if self._index.layout else {}
        for first_prefix, second_prefix in _pair_prefixes(first, second):
            structure = self._get_relative_weight_shapes(first_prefix)
            if structure != self._get_relative_weight_shapes(second_prefix):
                continue
            if first_prefix in containers and second_prefix in containers:
                return True  # two state_dicts of one architecture
            if _mask_layer_numbers(first_prefix) == _mask_layer_numbers(second_prefix):
                return trained_count == 0  # layers of a stack, unless an optimizer shows that they are one module
            if len(structure) > 1 and (
                not self._includes_ambiguous or self._are_cloned_modules(first_prefix, second_prefix)
            ):
                return True
        return False

    def _are_cloned_modules(self, first_prefix: str, second_prefix: str) -> bool:
        """Whether the modules at `first_prefix` and `second_prefix` have equal weights, at least two non-constant."""
        pairs = [
            (first_prefix + name, second_prefix + name) for name, _ in self._get_relative_weight_shapes(first_prefix)
        ]
        self._read_samples(name for pair in pairs for name in pair)
        if any(self._samples[first] != self._samples[second] for first, second in pairs):
            return False
        return sum(not self._has_constant_sample(first) for first, _ in pairs) > 1

    def _get_relative_weight_shapes(self, prefix: str) -> frozenset[tuple[str, Shape]]:
        """Return the relative names and the shapes of the weights below `prefix`."""
        if prefix not in self._structures:
            self._structures[prefix] = frozenset(
                (name.removeprefix(prefix), self._index.shapes[name]) for name in self._names_by_prefix[prefix]
            )
        return self._structures[prefix]

    @cached_property
    def _names_by_prefix(self) -> dict[str, list[str]]:
        names_by_prefix = defaultdict(list)
        for name in self.weight_names:
            for prefix in iter_prefixes(name):
                names_by_prefix[prefix].append(name)
        return names_by_prefix


def _pair_prefixes(first: str, second: str) -> Iterator[tuple[str, str]]:
    """Yield the pairs of prefixes of `first` and `second` that precede a common suffix, longest first."""
    for first_prefix, second_prefix in zip(iter_prefixes(first), iter_prefixes(second), strict=False):
        if first.removeprefix(first_prefix) != second.removeprefix(second_prefix):
            return
        yield first_prefix, second_prefix


def _mask_layer_numbers(name: str) -> str:
    return NUMBER_SEGMENT.sub("#", name)


def _slice_tail(data: LazyTensor) -> LazyTensor:
    """Return the last elements of `data` as its sample, since an embedding begins with its padding row."""
    element_count = min(_SAMPLE_ELEMENTS, data.size)
    return data.slice_flat(data.size - element_count, (element_count,))
