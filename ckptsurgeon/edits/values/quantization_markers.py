"""Updates the markers that declare a quantization. A marker is removed with the last weight that it describes."""

import copy
import json
from collections.abc import Collection, Iterable
from dataclasses import replace

from ckptsurgeon.contents.components import iter_config_sections, list_components
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.names.quantization.declarations import (
    CONFIG_KEYS,
    LAYER_METADATA_KEY,
    MODEL_MARKER,
    find_declared_layer,
    get_file_prefix,
    is_declaration_file,
    is_declaration_key,
    parse_declared_layers,
)
from ckptsurgeon.names.quantization.weights import QuantizedWeight


def is_model_quantization_marker(name: str) -> bool:
    return name.rpartition(".")[2] == MODEL_MARKER


def list_obsolete_quantization_tensors(index: Index, decoded: Collection[QuantizedWeight]) -> dict[str, None]:
    """Return the scales and markers that are obsolete once the weights `decoded` are dequantized."""
    consumed = dict.fromkeys(name for weight in decoded for name in weight.names[1:])
    decoded_names = {weight.codes for weight in decoded}
    remaining = [weight.codes for weight in index.roles.quantized.weights if weight.codes not in decoded_names]
    for name in filter(is_model_quantization_marker, index.tensors):
        prefix = name.removesuffix(MODEL_MARKER)
        if _has_name_with_prefix(prefix, decoded_names) and not _has_name_with_prefix(prefix, remaining):
            consumed[name] = None
    return consumed


def list_dequantized_names(index: Index) -> list[str]:
    """Return the current names of the weights that were quantized originally and no longer are."""
    original = index.original
    decodable = {
        weight.codes: original.tensors[weight.codes].data
        for weight in original.roles.quantized.weights
        if weight.is_scaled or weight.packing
    }
    names = []
    for name, entry in index.tensors.items():
        data = entry.data
        # bitsandbytes can store its codes in a float dtype, so the dtype alone does not identify values.
        if data.dtype.kind == "float" and data.dtype.bits > 8 and name not in index.roles.quantized:
            origins = index.lineages[name].original_names
            if any(origin in decodable and decodable[origin] is not data for origin in origins):
                names.append(name)
    return names


def propagate_quantization_markers(index: Index) -> Index:
    """Update the config, the metadata and the files of `index` for the edits of its quantized weights."""
    dequantized = list_dequantized_names(index)
    remaining = [weight.codes for weight in index.roles.quantized.weights]
    index = _propagate_layer_metadata(index)
    if dequantized and not remaining:
        index = _remove_metadata_keys(index)

    def is_obsolete(prefix: str) -> bool:
        return _has_name_with_prefix(prefix, dequantized) and not _has_name_with_prefix(prefix, remaining)

    if index.directory:
        paths = [
            path for path in index.directory.files if is_declaration_file(path) and is_obsolete(get_file_prefix(path))
        ]
        index = replace(index, directory=index.directory.without_files(paths))
    for component in list_components(index):
        if is_obsolete(component.prefix):
            index = _remove_config_keys(index, component.prefix)
    return index


def list_config_markers(index: Index, prefix: str) -> list[str]:
    """Return the dotted keys that declare a quantization in the config of the model under `prefix`."""
    return [
        path + key
        for path, section in iter_config_sections(index.config or {})
        for key in CONFIG_KEYS
        if path.startswith(prefix) and key in section
    ]


def _has_name_with_prefix(prefix: str, names: Iterable[str]) -> bool:
    return any(name.startswith(prefix) for name in names)


def _remove_metadata_keys(index: Index) -> Index:
    metadata = {key: text for key, text in index.metadata.items() if not is_declaration_key(key)}
    notes = [f"the metadata's {key} is removed" for key in index.metadata if key not in metadata]
    return replace(index, metadata=metadata).with_report(Report(notes=notes))


def _remove_config_keys(index: Index, prefix: str) -> Index:
    markers = list_config_markers(index, prefix)
    if index.config is None or not markers:
        return index
    config = copy.deepcopy(dict(index.config))
    for path, section in list(iter_config_sections(config)):
        for key in CONFIG_KEYS:
            if path + key in markers:
                del section[key]
    return replace(index, config=config).with_report(
        Report(notes=[f"the config's {key} is removed" for key in markers])
    )


def _propagate_layer_metadata(index: Index) -> Index:
    """Rename, copy or remove each layer's entry in `LAYER_METADATA_KEY` with its weight."""
    layers = parse_declared_layers(index.original.metadata)
    if layers is None or LAYER_METADATA_KEY not in index.metadata:
        return index
    opened_modules = [weight.codes.rpartition(".")[0] for weight in index.original.roles.quantized.weights]
    keys_by_module = {module: find_declared_layer(module, layers) for module in opened_modules}
    described = set(keys_by_module.values())
    updated = {key: layer for key, layer in layers.items() if key not in described}
    for weight in index.roles.quantized.weights:
        old_module = (index.lineages[weight.codes].original_name or "").rpartition(".")[0]
        old_key = keys_by_module.get(old_module)
        if old_key:
            omitted_prefix = old_module.removesuffix(old_key)
            updated[weight.codes.rpartition(".")[0].removeprefix(omitted_prefix)] = layers[old_key]
    if updated == layers:
        return index
    metadata = dict(index.metadata)
    declaration = json.loads(metadata.pop(LAYER_METADATA_KEY))
    if updated:
        metadata[LAYER_METADATA_KEY] = json.dumps({**declaration, "layers": updated})
    note = f"the metadata's {LAYER_METADATA_KEY} is {'updated' if updated else 'removed'}"
    return replace(index, metadata=metadata).with_report(Report(notes=[note]))
