"""Reading an adapter from the layout that peft saves, with its tensors grouped by the module that they change."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.libraries import peft_api
from ckptsurgeon.names.conventions import canonicalize_name, parse_lora_factor_name
from ckptsurgeon.numerics.casting import cast_lazy_tensor
from ckptsurgeon.tensors.dtypes import FLOAT64
from ckptsurgeon.tensors.lazy import LazyTensor, Shape

_OTHER_PART = re.compile(
    r"(?P<module>.+?)\.(?:(?P<bias>lora_B\.bias)|(?P<magnitude>lora_magnitude_vector(?:\.weight)?|dora_scale)"
    r"|(?P<alpha>alpha)|(?P<diff>diff)|(?P<diff_b>diff_b)|(?P<tokens>(?:token_adapter\.)?trainable_tokens_delta))"
)
DELTA_PARTS = ("diff", "diff_b")  # a single file's plain additions to a module's weight and to its bias
_WRAPPER_SEGMENT = re.compile(r"\.(token_adapter|modules_to_save(?=\.\w+$))")


@dataclass
class LoraLayer:
    """An adapter's tensors for one module.

    The keys of `parts` are A, B, bias, magnitude, alpha, tokens and the `DELTA_PARTS`.
    """

    module: str  # the module's name in the adapter
    config: Mapping[str, Any]  # with peft's keys
    parts: dict[str, LazyTensor] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # the saved name of each part
    is_embedding: bool = False
    is_lycoris_dora: bool = False
    config_prefix: str = ""  # the start of `module` that the patterns of `config` omit, such as `transformer.`

    @property
    def base_module(self) -> str:
        """The module's name in the base model, which has none of peft's wrappers."""
        return self.module.replace(".base_layer", "")

    @property
    def has_factors(self) -> bool:
        """Whether the layer must have A and B, because it has a part that is not complete by itself."""
        return not self.parts.keys() <= {"tokens", *DELTA_PARTS}

    def get_factors(self) -> tuple[LazyTensor, LazyTensor]:
        """Return the matrices A and B. Raise if one is missing, or if their shapes are incompatible."""
        a = self.parts.get("A")
        b = self.parts.get("B")
        if a is None or b is None:
            missing = " and ".join(letter for letter in "AB" if letter not in self.parts)
            raise SurgeryError(
                f"The adapter is incomplete: {escape_control_characters(self.module)} is missing LoRA factor {missing}."
            )
        if not _are_compatible_factors(a, b):
            raise SurgeryError(
                f"The adapter's factors for {escape_control_characters(self.module)} are incompatible: "
                f"A has shape {a.shape} and B has shape {b.shape}, expected (rank, inputs) and (outputs, rank)."
            )
        return a, b

    @property
    def has_input_magnitude(self) -> bool:
        """Whether DoRA's magnitude has a norm for each input, which LyCORIS stores with the shape (1, inputs, ...)."""
        magnitude = self.parts.get("magnitude")
        if magnitude is None or not self.is_lycoris_dora:  # peft has that shape for the outputs of a convolution
            return False
        return len(magnitude.shape) > 1 and magnitude.shape[0] == 1 and magnitude.size > 1

    def get_scaling(self, rank: int, name: str) -> float:
        """Return the multiplier of `B @ A`. The config's patterns are matched against `name`."""
        alpha = self.parts.get("alpha")
        if alpha is not None and alpha.size == 1:
            return float(cast_lazy_tensor(alpha, FLOAT64, self.module).to_array().item()) / rank
        return (
            peft_api.get_lora_scaling(self.config, name.removeprefix(self.config_prefix), rank) if self.config else 1.0
        )


def _are_compatible_factors(a: LazyTensor, b: LazyTensor) -> bool:
    if len(a.shape) < 2 or len(b.shape) < 2 or a.size == 0:
        return False
    return b.size == b.shape[0] * a.shape[0]


def squeeze_kernel(shape: Shape) -> Shape:
    """Reduce a 1x1 convolution's `shape` to a linear layer's. Diffusion models use the two interchangeably."""
    return shape[:2] if set(shape[2:]) == {1} else shape


@dataclass
class Adapter:
    label: str
    config: Mapping[str, Any]  # empty for a single file
    layers: list[LoraLayer]
    full_tensors: dict[str, LazyTensor]  # saved in full: modules_to_save, trained biases, resized embeddings


def read_adapter(index: Index) -> Adapter:
    config = index.config or {}
    if config:
        peft_api.validate_mergeable(config, index.label)
    layers: dict[str, LoraLayer] = {}
    full_tensors = {}
    for saved_name, entry in index.tensors.items():
        name = saved_name.removeprefix(peft_api.SAVED_PREFIX)
        parsed = _parse_part_name(name, has_config=bool(config))
        if parsed is not None:
            module, part = parsed
            module = module.replace(".processor.", ".")  # old versions of diffusers stored the factors there
            layer = layers.setdefault(module, LoraLayer(module, config))
            if layer.parts.setdefault(part, entry.data) is not entry.data:
                raise SurgeryError(
                    f"{index.label} contains several adapters for {escape_control_characters(module)}.",
                    "Save each adapter separately.",
                )
            layer.names[part] = saved_name
            layer.is_lycoris_dora |= name.endswith(".dora_scale")
            layer.is_embedding |= ".lora_embedding_" in name
        elif "lora_" in name or not config:
            raise SurgeryError(
                f"{index.label} contains {escape_control_characters(name)}, which is not a supported LoRA tensor.",
                peft_api.USE_PEFT,
            )
        elif peft_api.ORIGINAL_MODULE not in name:  # skip the frozen original of a module in `modules_to_save`
            full_tensors[canonicalize_name(_WRAPPER_SEGMENT.sub("", name))] = entry.data
    if not layers:
        raise SurgeryError(f"{index.label} contains no LoRA matrices.", "Expected names such as MODULE.lora_A.weight.")
    return Adapter(index.label, config, list(layers.values()), full_tensors)


def _parse_part_name(name: str, has_config: bool) -> tuple[str, str] | None:
    """Split a tensor's `name` into its module and its key in `LoraLayer.parts`. None if it is not such a part."""
    factor = parse_lora_factor_name(name)
    if factor:
        return factor.module, factor.letter
    match = _OTHER_PART.fullmatch(name)
    if match is None or (has_config and match.lastgroup in ("alpha", *DELTA_PARTS)):  # peft has no such tensors
        return None
    return match["module"], str(match.lastgroup)
