"""Groups the tensors that together store one quantized weight, by the layouts that the libraries save."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_step
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.tensors.byte_sources import ByteSource
from ckptsurgeon.tensors.dtypes import DTYPES_BY_NAME
from ckptsurgeon.tensors.lazy import LazyTensor, Shape
from ckptsurgeon.text import truncate_middle
lazy from ckptsurgeon.names.quantization.declarations import LAYER_MARKER, Declarations
lazy from ckptsurgeon.names.quantization.inference import find_unmatched_layer_tensors, infer_quantized_tensor_groups
lazy from ckptsurgeon.names.quantization.packing import PackedFormat, Packing, with_declarations
lazy from ckptsurgeon.names.quantization.scale_blocks import UnknownBlockLayoutError, find_block_shape

CODE_DTYPES = frozenset(
    dtype
    for dtype in DTYPES_BY_NAME.values()
    if (dtype.kind in ("int", "opaque") or dtype.bits == 8) and dtype.name not in ("bool", "int64")
)
"""The dtypes in which quantized codes are stored."""

_FP8 = "FP8"
_FP8_ACROSS_SHARDS = "FP8, with a part in another shard"
_QUANT_STATE_INFIX = ".quant_state.bitsandbytes__"
_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # appended to the name of the codes
_SCALE_LEAVES = ("scale_weight", "qscale_weight", "scale")  # used instead of the last segment of that name
_AUXILIARY_SUFFIXES = ("_scale_2", "_global_scale", "_zero_point", "_g_idx", "_shape")
_ACTIVATION_LEAVES = (
    "input_scale", "activation_scale", "scale_input", "qscale_act", "input_zero_point", "input_global_scale",
    "input_scale_ub", "output_scale", "k_scale", "v_scale",
)  # fmt: skip
_PACKED_LAYOUTS = {  # last segment of the codes -> (kind, last segments of the tensors that decode them)
    "qweight": ("GPTQ or AWQ", ("scales", "qzeros", "g_idx")),
    "weight_packed": ("compressed-tensors", ("weight_scale", *(f"weight{suffix}" for suffix in _AUXILIARY_SUFFIXES))),
    "weight": ("bitsandbytes int8", ("SCB", "weight_format")),
}
_QUANT_STATE_TABLES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_CODES_AFFIX = re.compile(r"(?<=\.)q(?=weight$)|(?<=weight)_packed$|_blocks$")

type _OptionalPacking = Packing | None


@dataclass(frozen=True)
class QuantizedWeight:
    """The names of the tensors that store one weight: its quantized `codes`, and their `scales`."""

    kind: str  # the format, for messages
    codes: str
    scales: tuple[str, ...]  # all tensors that are needed to decode the codes
    extras: tuple[str, ...] = ()  # tensors that are useless without the codes, such as the layer's input scale
    block: Shape = ()  # the rows and columns that share a scale; empty unless the weight is FP8 and can be decoded
    problem: str = ""  # why an FP8 weight with a scale cannot be decoded
    is_inferred: bool = False  # only the structure suggests that these names belong together
    packing: _OptionalPacking = None  # set for a packed format that a library decodes

    @property
    def names(self) -> tuple[str, ...]:
        return self.codes, *self.scales, *self.extras

    def with_renames(self, moves: Mapping[str, str]) -> QuantizedWeight:
        def apply_renames(names: Sequence[str]) -> tuple[str, ...]:
            return tuple(moves.get(name, name) for name in names)

        codes = moves.get(self.codes, self.codes)
        return replace(self, codes=codes, scales=apply_renames(self.scales), extras=apply_renames(self.extras))

    def derive_moves(self, new_codes: str) -> dict[str, str]:
        """Map the tensors in the module of the codes to their new names, if the codes are renamed to `new_codes`."""
        old_prefix = self.codes[: self.codes.rfind(".") + 1]
        new_prefix = new_codes[: new_codes.rfind(".") + 1]
        moves = {}
        for name in self.names:
            if name.startswith(self.codes):
                moves[name] = new_codes + name.removeprefix(self.codes)
            elif name.startswith(old_prefix):
                moves[name] = new_prefix + name.removeprefix(old_prefix)
        return moves

    @property
    def is_scaled(self) -> bool:
        """Whether the values are the codes times one scale tensor."""
        return bool(self.block)

    @property
    def dequantization_step(self) -> str | None:
        """The edit that decodes this weight, formatted for a message. None if its format is not supported."""
        if self.is_scaled:
            return format_step("cast", "bf16")
        return format_step("dequantize", "bf16") if self.packing and not self.packing.problem else None

    def build_error(self, label: str, problem: str = "") -> SurgeryError:
        """Build the error for using the codes as values. `problem` is a reason why they cannot be decoded."""
        if self.dequantization_step and not problem:
            advice = f"Dequantize it first with {self.dequantization_step}."
        elif self.kind == _FP8_ACROSS_SHARDS:
            advice = "Pass the directory with all shards."
        elif self.packing:
            advice = "If this is one file of a model, pass its directory. Otherwise, use the unquantized model."
        else:
            advice = "Use the unquantized model, and quantize the result again."
        problem = problem or (self.packing.problem if self.packing else self.problem)
        return SurgeryError(
            f"{escape_control_characters(self.codes)} in {label} is quantized as {self.kind}: it contains codes, "
            "not values.",
            f"It cannot be decoded, because {escape_control_characters(problem)}." if problem else "",
            f"The quantization is inferred from {format_name_list(self.names[1:])}." if self.is_inferred else "",
            advice,
        )


class QuantizedWeights(dict[str, QuantizedWeight]):
    """Maps the name of each tensor of a quantized weight to that weight."""

    @classmethod
    def from_weights(cls, weights: Iterable[QuantizedWeight]) -> QuantizedWeights:
        return cls((name, weight) for weight in weights for name in weight.names)

    @property
    def weights(self) -> list[QuantizedWeight]:
        return self.find_weights_by_codes(self)

    def with_renames(self, moves: Mapping[str, str]) -> QuantizedWeights:
        return self.from_weights(weight.with_renames(moves) for weight in self.weights)

    def find_weights_by_codes(self, names: Iterable[str]) -> list[QuantizedWeight]:
        """Return the weights whose codes are in `names`."""
        return [self[name] for name in names if name in self and name == self[name].codes]

    def with_copies(self, copies: Sequence[Mapping[str, str]]) -> QuantizedWeights:
        """Add the duplicated weights. Each item of `copies` maps original names to the names of one copy."""
        weights = self.weights
        for copy_names in copies:
            weights += [weight.with_renames(copy_names) for weight in self.find_weights_by_codes(copy_names)]
        return self.from_weights(weights)

    def without_names(self, names: Collection[str]) -> QuantizedWeights:
        """Remove `names` from the extras, and remove each weight that has its codes or a scale in `names`."""
        weights = []
        for weight in self.weights:
            if not any(name in names for name in (weight.codes, *weight.scales)):
                extras = tuple(name for name in weight.extras if name not in names)
                weights.append(replace(weight, extras=extras))
        return self.from_weights(weights)

    def validate_unquantized_names(self, names: Iterable[str], label: str) -> None:
        """Raise if one of `names` is quantized, since arithmetic on codes or scales would corrupt the weight."""
        if not self:
            return
        weight = next((self[name] for name in names if name in self), None)
        if weight is not None:
            raise weight.build_error(label)


def get_dequantized_name(codes: str) -> str:
    """Return the name that the packed weight `codes` has in the unquantized model."""
    return _CODES_AFFIX.sub("", codes)


def is_quant_state(name: str) -> bool:
    """Whether the tensor `name` stores bitsandbytes' settings for one weight, as JSON of any length."""
    return _QUANT_STATE_INFIX in name


def find_quantized_weights(
    tensors: Mapping[str, LazyTensor],
    config: Mapping[str, Any] | None = None,
    *,
    metadata: Mapping[str, str] | None = None,
    files: Mapping[str, Callable[[], ByteSource]] | None = None,
    scalars: Iterable[str] = (),
    is_shard: bool = False,
) -> QuantizedWeights:
    """Find the quantized weights in `tensors`: first by known layouts, then by `config`, then by structure.

    Args:
        tensors: The checkpoint's tensors.
        config: The checkpoint's config.
        metadata: The checkpoint's safetensors metadata.
        files: Opens each file of the checkpoint's directory, by path.
        scalars: The names of the checkpoint's Python floats.
        is_shard: Whether `tensors` are one file of several, so that codes and scales may be in different files.
    """
    candidates = [name for name, data in tensors.items() if data.dtype in CODE_DTYPES]
    weights: list[QuantizedWeight] = []
    if candidates:
        declarations = Declarations(config or {}, metadata or {}, files or {})
        matches = (_match_known_layout(name, tensors, declarations.get_settings(name) or {}) for name in candidates)
        weights = _resolve_layouts(list(filter(None, matches)), tensors, declarations)
        weights += _group_declared_modules(candidates, tensors, QuantizedWeights.from_weights(weights), declarations)
        weights += _infer_quantized_weights(candidates, tensors, QuantizedWeights.from_weights(weights), list(scalars))
    quantized = QuantizedWeights.from_weights(weights)
    if is_shard:
        _add_incomplete_fp8_weights(quantized, tensors)
    return quantized


def _add_incomplete_fp8_weights(quantized: QuantizedWeights, tensors: Mapping[str, LazyTensor]) -> None:
    """Add the FP8 codes and the scales of one shard whose counterpart is not in `tensors`."""
    for name, data in tensors.items():
        is_fp8 = data.dtype.kind == "float" and data.dtype.bits == 8
        if name not in quantized and (is_fp8 or name.endswith(("weight_scale", "_scale_inv"))):
            quantized[name] = QuantizedWeight(_FP8_ACROSS_SHARDS, name, ())


def _find_existing_names(tensors: Collection[str], prefix: str, suffixes: Iterable[str]) -> tuple[str, ...]:
    return tuple(prefix + suffix for suffix in suffixes if prefix + suffix in tensors)


def _match_known_layout(
    name: str, tensors: Mapping[str, LazyTensor], settings: Mapping[str, Any]
) -> QuantizedWeight | None:
    return (
        _match_bitsandbytes_layout(name, tensors)
        or _match_packed_layout(name, tensors, settings)
        or _match_mxfp4_layout(name, tensors)
        or _match_scaled_layout(name, tensors, settings)
    )


def _match_bitsandbytes_layout(name: str, tensors: Mapping[str, LazyTensor]) -> QuantizedWeight | None:
    """Match a 4-bit weight, whose quant state is the tensor `name`."""
    codes, infix, kind = name.partition(_QUANT_STATE_INFIX)
    if not infix or codes not in tensors:
        return None
    keys = [key for key in _QUANT_STATE_TABLES if f"{codes}.{key}" in tensors]
    return QuantizedWeight(
        f"bitsandbytes {escape_control_characters(kind).upper()}",
        codes,
        scales=(*(f"{codes}.{key}" for key in keys), name),
        packing=Packing(PackedFormat.BITSANDBYTES_4BIT, (*keys, "quant_state")),
    )


def _match_packed_layout(
    name: str, tensors: Mapping[str, LazyTensor], settings: Mapping[str, Any]
) -> QuantizedWeight | None:
    module, dot, leaf = name.rpartition(".")
    if leaf not in _PACKED_LAYOUTS:
        return None
    kind, scale_leaves = _PACKED_LAYOUTS[leaf]
    scales = _find_existing_names(tensors, module + dot, scale_leaves)
    if not scales:
        return None
    method = settings.get("quant_method")
    if method in ("gptq", "awq"):
        kind = method.upper()
    extras = _find_existing_names(tensors, module + dot, _ACTIVATION_LEAVES) + _find_cache_scale(tensors, module)
    packed_format = _get_packed_format(leaf, tensors[name])
    keys = tuple(scale.removeprefix(module + dot) for scale in scales)
    return QuantizedWeight(kind, name, scales, extras, packing=Packing(packed_format, keys) if packed_format else None)


def _get_packed_format(leaf: str, codes: LazyTensor) -> PackedFormat | None:
    if leaf == "weight":
        return PackedFormat.BITSANDBYTES_8BIT
    if leaf == "weight_packed":
        return PackedFormat.COMPRESSED_MXFP4 if codes.dtype.bits == 8 else PackedFormat.PACKED_INTEGERS
    return None


def _find_cache_scale(tensors: Collection[str], module: str) -> tuple[str, ...]:
    """Return the scale of the attention cache for the projection `module`, such as `k_scale`, if there is one."""
    is_projection = module.endswith((".q_proj", ".k_proj", ".v_proj"))
    return _find_existing_names(tensors, module.removesuffix("proj"), ["scale"]) if is_projection else ()


def _match_mxfp4_layout(name: str, tensors: Mapping[str, LazyTensor]) -> QuantizedWeight | None:
    scale_name = name.removesuffix("blocks") + "scales"
    if name.endswith("_blocks") and scale_name in tensors:
        return QuantizedWeight("MXFP4", name, (scale_name,), packing=Packing(PackedFormat.MXFP4_EXPERTS, ("scales",)))
    return None


def _match_scaled_layout(
    name: str, tensors: Mapping[str, LazyTensor], settings: Mapping[str, Any]
) -> QuantizedWeight | None:
    """Match FP8 or integer codes that have a scale tensor with a conventional name."""
    module, dot, leaf = name.rpartition(".")
    dtype = tensors[name].dtype
    is_fp8 = dtype.kind == "float"
    scales = _find_existing_names(tensors, name, _SCALE_SUFFIXES)
    if not scales and leaf == "weight":
        scales = _find_existing_names(tensors, module + dot, _SCALE_LEAVES)
    if not scales or not (is_fp8 or leaf == "weight" or settings):
        return None
    scales += _find_existing_names(tensors, name, _AUXILIARY_SUFFIXES)
    extras = _find_existing_names(tensors, module + dot, _ACTIVATION_LEAVES) if leaf == "weight" else ()
    extras += _find_existing_names(tensors, name, ["_activation_scale"])
    extras += _find_cache_scale(tensors, module)
    kind = _FP8 if is_fp8 and len(scales) == 1 else f"{dtype} with scales"
    return QuantizedWeight(kind, name, scales, extras)


def _resolve_layouts(
    weights: Sequence[QuantizedWeight], tensors: Mapping[str, LazyTensor], declarations: Declarations
) -> list[QuantizedWeight]:
    """Set `block` or `problem` on each FP8 weight, complete each `packing`, and add each weight's marker tensor."""
    if not weights:
        return []
    markers = {weight.codes: weight.codes.removesuffix("weight") + LAYER_MARKER for weight in weights}
    claimed = {*QuantizedWeights.from_weights(weights), *markers.values()}
    siblings = find_unmatched_layer_tensors(tensors, markers.keys(), claimed)
    resolved_weights = []
    for weight in weights:
        marker = markers[weight.codes]
        unexplained = siblings.get(weight.codes)
        if unexplained:
            problem = _describe_unknown_tensors(unexplained) if weight.kind == _FP8 else ""
            weight = replace(weight, scales=(*weight.scales, *unexplained), problem=problem)
        elif weight.kind == _FP8:
            weight = _resolve_block_shape(weight, tensors, declarations, marker)
        if marker in tensors and weight.is_scaled:
            weight = replace(weight, extras=(*weight.extras, marker))
        elif marker in tensors:
            weight = replace(weight, scales=(*weight.scales, marker))
        if weight.packing:
            unknown_names = weight.scales[len(weight.packing.keys) :]
            packing = with_declarations(weight.packing, weight.codes, declarations)
            if unknown_names:
                packing = replace(packing, problem=_describe_unknown_tensors(unknown_names))
            weight = replace(weight, packing=packing)
        resolved_weights.append(weight)
    return resolved_weights


def _describe_unknown_tensors(names: Sequence[str]) -> str:
    return f"the role of {format_name_list(names, 2)} is unknown"


def _resolve_block_shape(
    weight: QuantizedWeight, tensors: Mapping[str, LazyTensor], declarations: Declarations, marker: str
) -> QuantizedWeight:
    declaration = declarations.describe_weight(weight.codes, tensors.get(marker))
    if declaration.unknown:
        return replace(weight, problem=f"{truncate_middle(declaration.unknown, 200)} is not supported")
    scale_name = weight.scales[0]
    try:
        block = find_block_shape(tensors[weight.codes], tensors[scale_name], scale_name, declaration)
    except UnknownBlockLayoutError as error:
        return replace(weight, problem=str(error))
    return replace(weight, block=block)


def _group_declared_modules(
    candidates: Sequence[str], tensors: Mapping[str, LazyTensor], known: QuantizedWeights, declarations: Declarations
) -> Iterator[QuantizedWeight]:
    """Group all tensors of a module except its bias, where the config declares a method with an unknown layout."""
    codes_by_module = {
        name.rpartition(".")[0]: name
        for name in reversed(candidates)
        if name not in known and len(tensors[name].shape) > 1 and declarations.get_settings(name)
    }
    if not codes_by_module:
        return
    members: dict[str, list[str]] = defaultdict(list)
    for name in tensors:
        module, _, leaf = name.rpartition(".")
        codes = codes_by_module.get(module, name)
        if name != codes and leaf != "bias" and name not in known:
            members[codes].append(name)
    for codes, names in members.items():
        method = (declarations.get_settings(codes) or {}).get("quant_method", "unknown")
        yield QuantizedWeight(escape_control_characters(str(method)), codes, tuple(names))


def _infer_quantized_weights(
    candidates: Sequence[str], tensors: Mapping[str, LazyTensor], known: QuantizedWeights, scalars: Collection[str]
) -> Iterator[QuantizedWeight]:
    unclaimed = [name for name in candidates if name not in known]
    if not unclaimed:
        return
    for codes, scales, scalar_names in infer_quantized_tensor_groups(tensors, unclaimed, scalars, known):
        kind = f"{tensors[codes].dtype} in an unknown format"
        yield QuantizedWeight(kind, codes, tuple(scales), tuple(scalar_names), is_inferred=True)
