"""Access to bitsandbytes' layers and optimizer state."""

from collections.abc import Mapping
from typing import Any

from ckptsurgeon.libraries.class_names import isinstance_by_name

_NESTED_STATE_KEY = "__bnb_optimizer_quant_state__"


def is_quantized_parameter(tensor: object) -> bool:
    """Whether `tensor` is a quantized parameter, which stores its scales as attributes."""
    return isinstance_by_name(tensor, "Params4bit") or (
        isinstance_by_name(tensor, "Int8Params") and not getattr(tensor, "has_fp16_weights", True)
    )


def load_state_dict(module: Any, state: Mapping[str, Any]) -> Any:
    """Call `module.load_state_dict(state, strict=False)`, with workarounds for quantized submodules.

    An 8-bit layer cannot load after a forward pass, which moves its scales from the weight to `layer.state`. A 4-bit
    layer loads only its codes, and ignores their quantization state.
    """
    for layer in module.modules():
        if (
            isinstance_by_name(layer, "Linear8bitLt")
            and is_quantized_parameter(layer.weight)
            and layer.weight.SCB is None
        ):
            layer.weight.SCB = layer.state.SCB
    result = module.load_state_dict(state, strict=False)
    for path, layer in module.named_modules():
        if isinstance_by_name(layer, "Linear4bit"):
            _load_quant_state(layer, state, prefix=f"{path}.weight.".removeprefix("."))
    return result


def _load_quant_state(layer: Any, state: Mapping[str, Any], prefix: str) -> None:
    """Set the quantization state of the 4-bit `layer` from the entries of `state` under `prefix`."""
    weight = layer.weight
    entries = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    current = getattr(weight, "quant_state", None)
    if not entries or current is None:
        return
    loaded = type(current).from_dict(entries, weight.device)
    if loaded.shape != current.shape:
        raise ValueError(
            f"the quantized weight has shape {tuple(loaded.shape)} in the source, expected {tuple(current.shape)}"
        )
    weight.quant_state = loaded
    layer.quant_state = loaded
    weight.compress_statistics = loaded.nested


def flatten_optimizer_state(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten one parameter's `saved` state to the optimizer's live form. Its `state_dict` nests some keys."""
    top_level = {key: value for key, value in saved.items() if key != _NESTED_STATE_KEY}
    return top_level | dict(saved.get(_NESTED_STATE_KEY, {}))


def get_dequantization_table(state: Mapping[str, Any], key: str) -> Any:
    """Return the dequantization table of the 8-bit tensor `state[key]`, or None if `key` names no such tensor."""
    return state.get(key.replace("state", "qmap")) if key in ("state1", "state2") else None


def is_block_statistic(key: str) -> bool:
    """Whether `key` names the dequantization table or the scales of an 8-bit state tensor."""
    return key.startswith(("qmap", "absmax"))
