"""The grid of image patches that a live model declares for its position table."""

from collections.abc import Iterator, Mapping
from itertools import chain

from torch import nn

from ckptsurgeon.libraries.class_names import inherits_from_package
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.names.patch_grid import PatchGrid, compute_grid_size, convert_to_size_pair
from ckptsurgeon.names.segments import iter_prefixes


def find_patch_grids(modules: Mapping[str, nn.Module], table_name: str) -> Iterator[PatchGrid]:
    """Yield the grids that the ancestors of `table_name` in `modules` or their children declare, innermost first."""
    for prefix in iter_prefixes(table_name):
        if prefix not in modules:
            continue
        for module in chain([modules[prefix]], modules[prefix].children()):
            attributes = vars(module)
            image_size = attributes.get("image_size", attributes.get("img_size"))
            size = convert_to_size_pair(attributes.get("grid_size")) or compute_grid_size(
                image_size, attributes.get("patch_size")
            )
            if size:
                yield PatchGrid(size, antialias=inherits_from_package("timm", type(module), "PatchEmbed"))


def find_source_grids(source: object, table_name: str) -> Iterator[PatchGrid]:
    """Yield the `find_patch_grids` of `table_name` in the `source` of a load, if that is a model."""
    if isinstance(source, nn.Module):
        yield from find_patch_grids(ModelView(source).modules, table_name)
