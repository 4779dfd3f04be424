"""The description of one mirror."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from ckptsurgeon.contents.container_lookup import find_container_prefix
from ckptsurgeon.contents.index import Index


class Relation(Enum):
    """How a mirror's values relate to those of its source tensors."""

    COPY = auto()  # strongly correlated, as an EMA or a target network is
    MASTER = auto()  # the source is this copy, rounded to a narrower dtype
    STATE = auto()  # not weights: moments, masks or accumulated gradients
    PROBABLE_STATE = auto()  # resembles state, but could be a model
    UNDECIDED = auto()
    INDEPENDENT = auto()  # another model with the same shapes


PROPAGATED_RELATIONS = (Relation.COPY, Relation.MASTER, Relation.STATE)


class NamePattern(NamedTuple):
    """Converts a source's relative name to its mirror's name, such as `fc.weight` to `state.fc.weight.momentum`."""

    prefix: str
    separator: str = "."  # replaces the dots, which torch does not allow in the name of a buffer
    suffix: str = ""

    def format_name(self, relative_name: str) -> str:
        return self.prefix + relative_name.replace(".", self.separator) + self.suffix


@dataclass(eq=False)
class Mirror:
    """A group of entries that correspond one-to-one to source tensors. All names are those of the opened checkpoint."""

    source_prefix: str
    pairs: Mapping[str, str]  # source name -> mirror name
    pattern: NamePattern | None = None  # None for a list, whose items correspond by order
    is_aligned: bool = True  # false if a list's items match the sources in more than one way
    parent_mirror: Mirror | None = None  # for entries such as `step`: the mirror whose per-weight dicts they are in


class FlatMirror(NamedTuple):
    """One-dimensional tensors that contain the elements of many weights, in an unknown order."""

    names: list[str]
    sources: list[str]


def shares_container(index: Index, mirror: Mirror) -> bool:
    source, name = next(iter(mirror.pairs.items()))
    return find_container_prefix(index, source) == find_container_prefix(index, name)


def is_sibling_module(index: Index, mirror: Mirror) -> bool:
    """Whether `mirror` is a single module in its source's container, such as a head equal to the embedding."""
    if mirror.pattern is None or not shares_container(index, mirror):
        return False
    is_single_module = len({source.rpartition(".")[0] for source in mirror.pairs}) == 1
    return is_single_module or mirror.pattern.prefix == mirror.source_prefix
