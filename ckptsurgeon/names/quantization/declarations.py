"""Reads a checkpoint's quantization settings from its config, metadata, JSON files and marker tensors.

A declaration with an unknown key may describe rotated weights or swizzled scales, so it prevents decoding.
"""

import json
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ckptsurgeon.tensors.byte_sources import ByteSource
from ckptsurgeon.tensors.lazy import LazyTensor, Shape

CONFIG_KEYS = ("quantization_config", "compression_config")
LAYER_METADATA_KEY = "_quantization_metadata"  # ComfyUI's declaration of each layer's format
LAYER_MARKER = "comfy_quant"  # the same declaration as a tensor of JSON bytes, in the layer's module
MODEL_MARKER = "scaled_fp8"  # the presence of this tensor declares the model under its prefix to be scaled FP8

_DECLARATION_FILE = re.compile(r"\w*quant\w*\.json")
_MAX_DECLARATION_BYTES = 1 << 24
_MODELOPT_PER_ROW = "FP8_PER_CHANNEL_PER_TOKEN"
_LAYER_KEYS = {"format", "full_precision_matrix_mult", "num_experts"}
_LAYER_FORMATS = ("float8_e4m3fn", "float8_e5m2")

# The keys of a quantization config that select the quantized modules, configure activations or name the producer,
# and the keys that `Declaration` interprets.
_KNOWN_KEYS = {
    "activation_scale_ub", "activation_scheme", "act_per_tensor", "config_groups", "dequantize", "exclude_modules",
    "expert_dtype", "fmt", "format", "global_compression_ratio", "group_size", "ignore", "ignored_layers",
    "is_checkpoint_fp8_serialized", "kv_cache_quant_algo", "kv_cache_scheme", "modules_to_convert",
    "modules_to_not_convert", "producer", "quant_algo", "quant_method", "quantization_status", "run_compressed",
    "scale_fmt", "sparsity_config", "transform_config", "use_optimized_inference", "version", "weight_block_size",
    "weight_per_tensor",
}  # fmt: skip
_KNOWN_GROUP_KEYS = {"format", "input_activations", "output_activations", "targets", "weights"}
_KNOWN_WEIGHT_KEYS = {
    "actorder", "block_structure", "dynamic", "group_size", "num_bits", "observer", "observer_kwargs", "scale_dtype",
    "strategy", "symmetric", "type", "zp_dtype",
}  # fmt: skip
_KNOWN_VALUES = {
    "quant_method": ("fp8", "mxfp8", "fbgemm_fp8", "compressed-tensors", "modelopt"),
    "quant_algo": ("FP8", _MODELOPT_PER_ROW, "FP8_PB_WO"),
    "format": ("float-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision", "dense"),
}
_KNOWN_PACKED_VALUES = {"format": ("pack-quantized", "mxfp4-pack-quantized", "mixed-precision")}


class Declaration(NamedTuple):
    """The declared scale layout of one FP8 weight."""

    unknown: str | None = None  # the first key or value that is not supported, with its location
    block: Shape | None = None  # the rows and columns that share a scale
    is_per_row: bool = False
    method: str | None = None


@dataclass
class Declarations:
    """The declarations of one checkpoint. Files are read only if a quantized weight needs them."""

    config: Mapping[str, Any]
    metadata: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, Callable[[], ByteSource]] = field(default_factory=dict)

    def get_settings(self, name: str) -> Mapping[str, Any] | None:
        """Return the quantization config that applies to the tensor `name`."""
        component = self.config.get(name.partition(".")[0])
        return _get_section_settings(component) or self._root_settings

    def describe_weight(self, name: str, marker: LazyTensor | None) -> Declaration:
        """Combine the declarations for the FP8 weight `name`, whose module has the `LAYER_MARKER` tensor `marker`."""
        unknown: list[str] = []
        merged_settings: dict[str, Any] = {}
        for origin, settings in self._get_settings_by_origin(name).items():
            unknown += [f"{key} in {origin}" for key in _find_unknown_settings(settings, _KNOWN_VALUES)]
            merged_settings.update(settings)
        unknown += self._unknown_metadata
        module = name.rpartition(".")[0]
        layer = find_declared_layer(module, self._layers)
        if layer is not None:
            unknown += [f"{key} in {LAYER_METADATA_KEY}" for key in _find_unknown_layer_keys(self._layers[layer])]
        if marker is not None:
            unknown += [f"{key} in its {LAYER_MARKER}" for key in _find_unknown_layer_keys(read_json_tensor(marker))]
        if unknown:
            return Declaration(unknown[0])
        return _convert_settings_to_declaration(merged_settings)

    def find_unknown_packed_setting(self, name: str, method: str) -> str | None:
        """Return the first setting, with its location, that prevents decoding the weight `name` as `method`."""
        unknown: list[str] = []
        for origin, settings in self._get_settings_by_origin(name).items():
            if settings.get("quant_method", method) != method:
                unknown.append(f"quant_method {settings['quant_method']!r} in {origin}")
            if method == "compressed-tensors":  # the tensors of the other methods do not depend on their config
                unknown += [f"{key} in {origin}" for key in _find_unknown_settings(settings, _KNOWN_PACKED_VALUES)]
        return next(iter([*unknown, *self._unknown_metadata]), None)

    def get_weight_schemes(self, name: str) -> list[Mapping[str, Any]]:
        """Return compressed-tensors' weight schemes for the model that has the tensor `name`."""
        return _get_weight_schemes(self.get_settings(name) or {})

    def _get_settings_by_origin(self, name: str) -> dict[str, Mapping[str, Any]]:
        settings_by_origin = {"the config": self.get_settings(name) or {}}
        for path, settings in self._file_settings.items():
            if name.startswith(get_file_prefix(path)):
                settings_by_origin[path] = settings
        return settings_by_origin

    @cached_property
    def _root_settings(self) -> Mapping[str, Any] | None:
        sections = [section for key, section in self.config.items() if key.endswith("_config")]
        return next(filter(None, map(_get_section_settings, [self.config, *sections])), None)

    @cached_property
    def _file_settings(self) -> dict[str, Mapping[str, Any]]:
        return {path: _read_settings(opener()) for path, opener in self.files.items() if is_declaration_file(path)}

    @cached_property
    def _layers(self) -> Mapping[str, Any]:
        return parse_declared_layers(self.metadata) or {}

    @cached_property
    def _unknown_metadata(self) -> list[str]:
        """The metadata keys whose JSON object may describe a layout. Plain text, such as a tool's name, does not."""
        keys = [key for key, text in self.metadata.items() if is_declaration_key(key) and text.startswith("{")]
        if parse_declared_layers(self.metadata) is not None and LAYER_METADATA_KEY in keys:
            keys.remove(LAYER_METADATA_KEY)
        return [f"{key} in the metadata" for key in keys]


def is_declaration_file(path: str) -> bool:
    return _DECLARATION_FILE.fullmatch(posixpath.basename(path)) is not None


def is_declaration_key(metadata_key: str) -> bool:
    return "quant" in metadata_key.lower()


def get_file_prefix(path: str) -> str:
    """Return the prefix of the tensors that the declaration file at `path` describes."""
    return path[: path.rfind("/") + 1].replace("/", ".")


def parse_declared_layers(metadata: Mapping[str, str]) -> Mapping[str, Any] | None:
    """Return each module's format from `LAYER_METADATA_KEY`, or None if that is absent or has another structure."""
    declaration = _parse_json_object(metadata.get(LAYER_METADATA_KEY, ""))
    if declaration is None or declaration.keys() - {"layers", "format_version"}:
        return None
    layers = declaration.get("layers")
    return layers if isinstance(layers, dict) else None


def find_declared_layer(module: str, layers: Mapping[str, Any]) -> str | None:
    """Return the key of `layers` for `module`. The keys may lack the model's prefix."""
    while module and module not in layers:
        module = module.partition(".")[2]
    return module or None


def _get_section_settings(section: object) -> Mapping[str, Any] | None:
    if not isinstance(section, Mapping):
        return None
    return next((section[key] for key in CONFIG_KEYS if isinstance(section.get(key), Mapping)), None)


def _parse_json_object(content: str | bytes) -> dict[str, Any] | None:
    try:
        parsed = json.loads(content)
    except ValueError, RecursionError:
        return None
    return parsed if isinstance(parsed, dict) else None


def read_json_tensor(data: LazyTensor) -> dict[str, Any] | None:
    """Return the JSON object whose bytes `data` stores, or None if it stores anything else."""
    if data.nbytes > _MAX_DECLARATION_BYTES or getattr(data.tensor, "is_meta", False):
        return None
    return _parse_json_object(data.to_array().tobytes())


def _read_settings(file: ByteSource) -> Mapping[str, Any]:
    settings = _parse_json_object(file.read(0, _MAX_DECLARATION_BYTES))
    if settings is None:
        return {"malformed JSON": True}
    if isinstance(settings.get("quantization"), dict):  # ModelOpt nests its settings
        settings |= settings.pop("quantization")
    return settings


def _find_unknown_keys(section: object, known_keys: set[str]) -> list[str]:
    """Return the keys outside `known_keys`, except keys with an empty value, which declare nothing."""
    if not isinstance(section, Mapping):
        return [repr(section)] if section else []
    return [key for key, value in section.items() if value and key not in known_keys]


def _find_unknown_layer_keys(layer: object) -> list[str]:
    if not isinstance(layer, Mapping):
        return ["malformed JSON"]
    if layer.get("format", _LAYER_FORMATS[0]) not in _LAYER_FORMATS:
        return [f"format {layer['format']!r}"]
    return _find_unknown_keys(layer, _LAYER_KEYS)


def _find_unknown_settings(settings: Mapping[str, Any], values_by_key: Mapping[str, tuple[str, ...]]) -> Iterator[str]:
    for key, known_values in values_by_key.items():
        if settings.get(key) and settings[key] not in known_values:
            yield f"{key} {settings[key]!r}"
    yield from _find_unknown_keys(settings, _KNOWN_KEYS)
    if _has_sparse_storage(settings.get("sparsity_config")):
        yield "sparsity_config"
    if _has_activation_rotation(settings.get("transform_config")):
        yield "the rotation of activations by transform_config"
    for group in _get_config_groups(settings):
        yield from _find_unknown_keys(group, _KNOWN_GROUP_KEYS)
        yield from _find_unknown_keys(group.get("weights"), _KNOWN_WEIGHT_KEYS)


def _has_sparse_storage(sparsity: object) -> bool:
    """Whether compressed-tensors' `sparsity` changes the stored tensors. In the format "dense", it is a statistic."""
    return bool(sparsity) and not (isinstance(sparsity, Mapping) and sparsity.get("format") == "dense")


def _has_activation_rotation(transforms: Any) -> bool:
    """Whether compressed-tensors' `transforms` apply at run time. Then no plain layer can use the weights."""
    if not transforms:
        return False
    try:
        locations = {step["location"] for scheme in transforms["config_groups"].values() for step in scheme["apply"]}
    except AttributeError, KeyError, TypeError:
        return True
    return not locations <= {"weight_input", "weight_output"}


def _get_config_groups(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return compressed-tensors' config groups, each of which applies to some of the modules."""
    groups = settings.get("config_groups")
    return [group for group in groups.values() if isinstance(group, Mapping)] if isinstance(groups, Mapping) else []


def _get_weight_schemes(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [group["weights"] for group in _get_config_groups(settings) if group.get("weights")]


def _convert_settings_to_declaration(settings: Mapping[str, Any]) -> Declaration:
    schemes = _get_weight_schemes(settings)
    sizes: list[Any] = [settings.get("weight_block_size")]
    for scheme in schemes:
        if scheme.get("type") == "float" and scheme.get("num_bits") == 8:
            sizes.append(scheme.get("block_structure") or [1, scheme.get("group_size")])
    blocks = {tuple(size) for size in sizes if _is_block_size(size)}
    is_per_row = settings.get("quant_algo") == _MODELOPT_PER_ROW
    is_per_row |= any(scheme.get("strategy") == "channel" for scheme in schemes)
    block = blocks.pop() if len(blocks) == 1 else None
    return Declaration(None, block, is_per_row, settings.get("quant_method"))


def _is_block_size(size: Any) -> bool:
    return isinstance(size, list | tuple) and len(size) == 2 and all(type(side) is int and side > 0 for side in size)
