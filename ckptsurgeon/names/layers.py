"""The numbered layers in tensor names."""

import re
from collections import defaultdict
from collections.abc import Iterable

type Layer = tuple[str, int]
"""The prefix of a list of layers, such as `model.layers.`, and a number in that list."""


def parse_layer(name: str) -> Layer | None:
    """Return the outermost numbered layer in `name`."""
    match = re.match(r"((?:[^.]*\.)*?)(0|[1-9][0-9]{0,8})\.", name)
    return match and (match[1], int(match[2]))


def strip_layer_prefix(name: str) -> str:
    """Return `name` relative to its outermost numbered layer."""
    layer = parse_layer(name)
    return name.removeprefix(f"{layer[0]}{layer[1]}.") if layer else name


def find_layer_numbers(names: Iterable[str]) -> dict[str, set[int]]:
    """Map the prefix of each outermost list of layers in `names` to its layer numbers."""
    numbers_by_prefix = defaultdict(set)
    for prefix, number in filter(None, map(parse_layer, names)):
        numbers_by_prefix[prefix].add(number)
    return numbers_by_prefix


def mask_numbers(name: str) -> str:
    """Replace each number that ends a segment of `name` with `#`, so that all layers and experts have one name."""
    return re.sub(r"(?<![^._])[0-9]+(?![^.])", "#", name)
