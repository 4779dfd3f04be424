"""The patch grid of a position embedding. The row count does not determine it: 18x32 and 24x24 both have 576."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckptsurgeon.tensors.lazy import Shape


class PatchGrid(NamedTuple):
    size: tuple[int, int]  # height and width, in patches
    antialias: bool  # whether its library resizes the table with antialiasing, as timm does


def convert_to_size_pair(value: object) -> tuple[int, int] | None:
    """Convert one or two positive integers to (height, width). Return None for any other `value`."""
    sizes = value if isinstance(value, (list, tuple)) else (value, value)
    is_valid = len(sizes) == 2 and all(type(size) is int and size > 0 for size in sizes)
    return (sizes[0], sizes[1]) if is_valid else None


def compute_grid_size(image_size: object, patch_size: object) -> tuple[int, int] | None:
    image = convert_to_size_pair(image_size)
    patch = convert_to_size_pair(patch_size)
    return convert_to_size_pair((image[0] // patch[0], image[1] // patch[1])) if image and patch else None


def find_config_grids(config: Mapping[str, Any] | None, shapes: Mapping[str, Shape]) -> Iterator[PatchGrid]:
    """Yield the grids that a `config.json` of transformers or timm declares."""
    if not config:
        return
    for section in (config, _get_config_section(config, "vision_config")):
        size = compute_grid_size(section.get("image_size"), section.get("patch_size"))
        if size:
            yield PatchGrid(size, antialias=False)
    input_size = _get_config_section(config, "pretrained_cfg").get("input_size")
    default_image_size = input_size[1:] if isinstance(input_size, list) else None
    image_size = _get_config_section(config, "model_args").get("img_size", default_image_size)
    size = compute_grid_size(image_size, shapes.get("patch_embed.proj.weight", ())[2:])
    if size:
        yield PatchGrid(size, antialias=True)


def _get_config_section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    section = config.get(key)
    return section if isinstance(section, Mapping) else {}
