"""The mirrors of one opened checkpoint, with their relations."""

from collections.abc import Collection, Sequence
from functools import cached_property

from ckptsurgeon.contents.container_lookup import find_container_prefix
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.mirrors.by_name import NamedMirrorSearch
from ckptsurgeon.contents.mirrors.by_order import find_list_mirrors, find_tensor_lists
from ckptsurgeon.contents.mirrors.flat import find_flat_copies, find_flat_mirrors, find_possible_bucket_vectors
from ckptsurgeon.contents.mirrors.mirror import FlatMirror, Mirror, Relation, is_sibling_module
from ckptsurgeon.contents.roles import TRAINING_ROLES
from ckptsurgeon.names.segments import iter_prefixes
lazy from ckptsurgeon.contents.mirrors.classifier import MirrorClassifier


class MirrorSearch:
    """Finds and classifies mirrors. Use `index.get_analysis(MirrorSearch)`, so that all edits share the samples."""

    def __init__(self, opened: Index) -> None:
        self.index = opened
        # The state of torch's optimizers is propagated by `propagation.optimizer`.
        training_state = opened.roles.find_names(*TRAINING_ROLES)
        self.names = dict.fromkeys(name for name in opened.tensors if name not in training_state)

    @cached_property
    def may_have_mirrors(self) -> bool:
        """Whether any mirror candidate exists. It is false for most weights files, whose edits skip the analysis."""
        return bool(self._lists or self._named_search.find_mirrors(self.names))

    @cached_property
    def may_have_flat_mirrors(self) -> bool:
        return bool(find_possible_bucket_vectors(self.index, self.names))

    def find_mirrors(self, sources: Collection[str]) -> list[Mirror]:
        """Find the mirrors of `sources`, regardless of their relation."""
        sources = dict.fromkeys(name for name in sources if name in self.names)
        if not sources:
            return []
        named = self._named_search.find_mirrors(sources)
        return named + find_list_mirrors(self.index, self._lists, sources, self.names)

    @cached_property
    def _lists(self) -> list[list[str]]:
        return find_tensor_lists(self.index, self.names)

    @cached_property
    def classifier(self) -> MirrorClassifier:
        return MirrorClassifier(self.index)

    @cached_property
    def _named_search(self) -> NamedMirrorSearch:
        return NamedMirrorSearch(self.index, self.names)

    def find_flat_mirrors(self, sources: Sequence[str]) -> list[FlatMirror]:
        sources = [name for name in sources if name in self.names]
        source_set = set(sources)
        by_size = [mirror for mirror in self._flat_mirrors if not source_set.isdisjoint(mirror.sources)]
        return by_size or find_flat_copies(self.index, sources, self.names)

    def classify_mirror(self, mirror: Mirror) -> Relation:
        if all(source in self.state_names for source in mirror.pairs):
            return Relation.INDEPENDENT  # nothing depends on state
        relation = self.classifier.classify_mirror(mirror)
        if relation is Relation.PROBABLE_STATE and next(iter(mirror.pairs.values())) in self.state_names:
            relation = Relation.STATE
        if relation is Relation.STATE and self._matches_independent_model(mirror):
            return Relation.UNDECIDED
        return relation

    @cached_property
    def state_names(self) -> Collection[str]:
        """The tensors that are optimizer-like state or master weights, by their structure and values."""
        names = {name for mirror in self._flat_mirrors for name in mirror.names}
        certain = [
            mirror for mirror, relation in self._relations.items() if self._is_optimizer_state_mirror(mirror, relation)
        ]
        # A first moment may resemble weights, but shares a container with a second moment, which does not.
        optimizers = set(map(self._get_outer_container, certain)) - {""}
        neighbors = [
            mirror
            for mirror, relation in self._relations.items()
            if relation is Relation.PROBABLE_STATE and self._get_outer_container(mirror) in optimizers
        ]
        for mirror in certain + neighbors:
            names.update(mirror.pairs.values())
        return names

    def find_enclosing_optimizer(self, name: str) -> list[str]:
        """List the entries of the outermost container of `name` whose tensors are all state or scalars."""
        prefix = next(
            (prefix for prefix in reversed(list(iter_prefixes(name))) if prefix in self._optimizer_prefixes), None
        )
        return [] if prefix is None else [name for name in self.index.entries if name.startswith(prefix)]

    def list_optimizer_entries(self) -> set[str]:
        """Return `state_names` and the counters and settings in the same containers."""
        optimizer_prefixes = self._optimizer_prefixes
        entries = self.index.entries if optimizer_prefixes else ()
        return {
            *self.state_names,
            *(name for name in entries if not optimizer_prefixes.isdisjoint(iter_prefixes(name))),
        }

    @cached_property
    def _optimizer_prefixes(self) -> set[str]:
        if not self.state_names or self.index.layout is None:
            return set()
        non_state_names = [name for name, shape in self.index.shapes.items() if shape and name not in self.state_names]
        shared_prefixes = {prefix for name in non_state_names for prefix in iter_prefixes(name)}
        state_prefixes = {prefix for name in self.state_names for prefix in iter_prefixes(name)}
        return (state_prefixes - shared_prefixes) & self.index.layout.containers.keys()

    @cached_property
    def probable_state(self) -> list[Mirror]:
        return [
            mirror
            for mirror, relation in self._relations.items()
            if relation is Relation.PROBABLE_STATE
            and not any(name in self.state_names for pair in mirror.pairs.items() for name in pair)
        ]

    @cached_property
    def _is_one_configured_model(self) -> bool:
        directory = self.index.directory
        return (
            self.index.config is not None
            and directory is not None
            and directory.is_pretrained
            and len(directory.components) == 1
        )

    @cached_property
    def _flat_mirrors(self) -> list[FlatMirror]:
        return [] if self._is_one_configured_model else find_flat_mirrors(self.index, self.names)

    @cached_property
    def _relations(self) -> dict[Mirror, Relation]:
        """The relation of each mirror in the checkpoint. It is empty if a config declares a single model."""
        if self._is_one_configured_model:
            return {}
        mirrors = self.find_mirrors(self.names)
        return {
            mirror: self.classifier.classify_mirror(mirror)
            for mirror in mirrors
            if not is_sibling_module(self.index, mirror)
            and any(len(self.index.shapes[source]) > 1 for source in mirror.pairs)
        }

    def _is_optimizer_state_mirror(self, mirror: Mirror, relation: Relation) -> bool:
        if relation is Relation.MASTER:  # this also applies to a model saved with a half-precision copy of itself
            return self.classifier.has_state_structure(mirror)
        return relation is Relation.STATE

    def _get_outer_container(self, mirror: Mirror) -> str:
        """Return the prefix of the parent of the container of the first tensor in `mirror`."""
        container = find_container_prefix(self.index, next(iter(mirror.pairs.values())))
        return find_container_prefix(self.index, container[:-1])

    def _matches_independent_model(self, mirror: Mirror) -> bool:
        """Whether `mirror` also matches a model independent of its source, as an actor's state matches the critic."""
        names = set(mirror.pairs.values())
        other_sources = {
            source
            for other in self._relations
            for source, name in other.pairs.items()
            if name in names and source not in mirror.pairs and source not in self.state_names
        }
        return any(
            relation not in (Relation.COPY, Relation.MASTER)
            and any(source in mirror.pairs and name in other_sources for source, name in other.pairs.items())
            and not is_sibling_module(self.index, other)
            for other, relation in self._relations.items()
        )
