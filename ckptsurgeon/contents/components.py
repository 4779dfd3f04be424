"""Access to each model (component) of a directory, such as a diffusers pipeline, as an `Index` of its own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckptsurgeon import limits
from ckptsurgeon.contents.directory import Component
from ckptsurgeon.contents.index import Index


def list_components(index: Index) -> Sequence[Component]:
    """Return the components of a directory. Any other source has a single component."""
    return index.directory.components if index.directory else [Component()]


def get_component_index(index: Index, prefix: str) -> Index:
    """Return the component whose names start with `prefix`, with that prefix removed and with its own config.

    The component with an empty prefix contains all names and config keys that belong to no other component.
    """
    component_prefixes = tuple(component.prefix for component in list_components(index) if component.prefix)
    if not prefix and not component_prefixes:
        return index
    config = index.config or {}
    if prefix:
        section = config.get(prefix[:-1])
    else:
        section = {key: value for key, value in config.items() if f"{key}." not in component_prefixes}
    return Index(
        _select_component_items(index.entries, prefix, component_prefixes),
        f"{prefix[:-1]} of {index.label}" if prefix else index.label,
        module_versions=_select_component_items(index.module_versions, prefix, component_prefixes),
        metadata=index.metadata,
        config=section if section and isinstance(section, Mapping) else None,
    )


def _select_component_items(items: Mapping[str, Any], prefix: str, all_prefixes: tuple[str, ...]) -> dict[str, Any]:
    if prefix:
        return {name[len(prefix) :]: value for name, value in items.items() if name.startswith(prefix)}
    return {name: value for name, value in items.items() if not name.startswith(all_prefixes)}


def with_component_config(index: Index, prefix: str, config: Mapping[str, Any]) -> Index:
    """Return `index` with the config of the component at `prefix` replaced by `config`."""
    full_config = index.config or {}
    if prefix:
        return replace(index, config={**full_config, prefix[:-1]: config})
    component_keys = {component.prefix[:-1] for component in list_components(index) if component.prefix}
    component_configs = {key: value for key, value in full_config.items() if key in component_keys}
    return replace(index, config={**config, **component_configs})


def iter_config_sections(config: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield `config` and each dict nested in it, as (dotted prefix of its keys, dict)."""
    limits.validate_limit(path.count("."), limits.MAX_NESTING_DEPTH, "levels of nesting", "The config")
    yield path, config
    for key, value in config.items():
        if isinstance(value, dict):
            yield from iter_config_sections(value, f"{path}{key.replace('.', '_')}.")
