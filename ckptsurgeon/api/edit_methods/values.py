"""The methods of a `Checkpoint` that change the values of its tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

lazy import torch

from ckptsurgeon.api.argument_types import FloatDTypeName
from ckptsurgeon.api.checkpoint_base import CheckpointBase
from ckptsurgeon.api.command_declaration import HelpSection, edit_command
from ckptsurgeon.errors import SurgeryError
lazy from ckptsurgeon.api.sources import Source, as_watched_index
lazy from ckptsurgeon.edits.dequantization.command import dequantize_tensors
lazy from ckptsurgeon.edits.value_transfer.options import LoadOptions, OnMismatch, OnMissing, RenameRules
lazy from ckptsurgeon.edits.values.cast import cast_tensors
lazy from ckptsurgeon.edits.values.copy import copy_tensors
lazy from ckptsurgeon.edits.values.insert import insert_tensor
lazy from ckptsurgeon.edits.values.map import map_tensors
lazy from ckptsurgeon.edits.values.scale import scale_tensors
lazy from ckptsurgeon.init.reinit import reinit_file
lazy from ckptsurgeon.init.seeds import Seed
lazy from ckptsurgeon.names.selectors import Selector
lazy from ckptsurgeon.tensors.dtypes import parse_float_dtype


def _describe_argument(value: object) -> str:
    """Describe the type of `value` for an error message, with its dtype, layout and device if it is a tensor."""
    description = f"an object of type {type(value).__name__}"
    if isinstance(value, torch.Tensor):
        description += f" ({value.dtype}, {value.layout}, on {value.device})"
    return description


class ValueEdits(CheckpointBase):
    @edit_command(HelpSection.VALUES)
    def cast(
        self, dtype: FloatDTypeName | torch.dtype, *, only: Selector | None = None, exclude: Selector | None = None
    ) -> Self:
        """Change the dtype of floating-point weights and buffers.

        Values are rounded as torch rounds them. Scaled FP8 weights are dequantized. Other quantized weights are
        unchanged, and so is optimizer state, unless `only` names it.

        Args:
            dtype: `"fp64"`, `"fp32"`, `"fp16"`, `"bf16"`, `"fp8_e4m3"` or `"fp8_e5m2"`, or a name from torch such as
                `"bfloat16"`. In Python, it may also be a `torch.dtype`.
            only: A selector for the tensors to cast. By default, all.
            exclude: A selector for names to leave unchanged.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: The dtype is not floating-point, or no selected tensor is. A value outside the new dtype's
                range raises later, when it is read or saved.

        Example:
            >>> checkpoint = cs.open({"weight": torch.ones(2), "steps": torch.tensor(7)}).cast("bf16")
            >>> checkpoint["weight"].dtype, checkpoint["steps"].dtype
            (torch.bfloat16, torch.int64)

        Command line:
            ckptsurgeon cast bf16 --exclude '*norm*' model.safetensors -o half.safetensors
        """
        return type(self)(cast_tensors(self._index, parse_float_dtype(dtype), only, exclude))

    @edit_command(HelpSection.VALUES)
    def dequantize(
        self, dtype: FloatDTypeName | torch.dtype, *, only: Selector | None = None, exclude: Selector | None = None
    ) -> Self:
        """Decode quantized weights into a plain checkpoint.

        It reads bitsandbytes' 4 and 8 bits, compressed-tensors' packed integers, MXFP4, scaled FP8 and GGUF. The
        scales and the quantization config are removed, and the other weights are cast as by `cast`.

        Args:
            dtype: `"bf16"`, `"fp16"`, `"fp32"` or `"fp64"`, or a name from torch such as `"bfloat16"`. In Python, it
                may also be a `torch.dtype`.
            only: A selector for the tensors to decode and cast. By default, all.
            exclude: A selector for names to leave unchanged.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: No selected weight is quantized, or one is in another format. If the library that decodes
                the format is not installed, that raises later, when a weight is read or saved.

        Example:
            >>> codes = torch.ones(2).to(torch.float8_e4m3fn)
            >>> dict(cs.open({"weight": codes, "weight_scale": torch.tensor(3.0)}).dequantize("fp32"))
            {'weight': tensor([3., 3.])}

        Command line:
            ckptsurgeon dequantize bf16 model-4bit/ -o model/
        """
        return type(self)(dequantize_tensors(self._index, parse_float_dtype(dtype), only, exclude))

    @edit_command(HelpSection.VALUES)
    def scale(self, selector: Selector, factor: float, *, exclude: Selector | None = None) -> Self:
        """Multiply the selected floating-point tensors by a number.

        Args:
            selector: A selector for the tensors to edit.
            factor: The multiplier, which must be finite.
            exclude: A selector for names to leave unchanged.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: No selected tensor is floating-point, or one is quantized. A product outside its dtype's range
                raises later, when it is read or saved.

        Example:
            >>> cs.open({"out.weight": torch.ones(2)}).scale("out", 0.5)["out.weight"]
            tensor([0.5000, 0.5000])

        Command line:
            ckptsurgeon scale 'h.{8..11}.attn.c_proj' 0.5 model.safetensors -o damped.safetensors
        """
        return type(self)(scale_tensors(self._index, self._index.names.select_names(selector, exclude), factor))

    def map(
        self,
        selector: Selector,
        function: Callable[[torch.Tensor], torch.Tensor],
        *,
        exclude: Selector | None = None,
    ) -> Self:
        """Replace each selected tensor with any function of it, one whole tensor at a time.

        `function` is first called with a meta tensor, to infer the shape and dtype of its result, and again when that
        result is read. If the shape or dtype depends on the values, or `function` samples random numbers, it runs
        immediately and its results are stored in a temporary file. The optimizer state of these tensors is reset.

        Args:
            selector: A selector for the tensors to edit.
            function: Takes a copy on the CPU, which it may modify, and returns a tensor of any shape and dtype.
            exclude: A selector for names to leave unchanged.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: A selected tensor is quantized, or the function fails, or returns no plain tensor. If
                `function` behaves differently when its result is read, that read raises.

        Example:
            >>> cs.open({"w": torch.tensor([-3.0, 0.5])}).map("w", lambda tensor: tensor.clamp(-1, 1))["w"]
            tensor([-1.0000,  0.5000])
        """
        return type(self)(map_tensors(self._index, self._index.names.select_names(selector, exclude), function))

    def insert(self, name: str, tensor: torch.Tensor) -> Self:
        """Add a tensor under a new name.

        Args:
            name: The tensor's full name. It is added to the container that the prefix of this name refers to.
            tensor: A plain tensor on any device. It is not copied, so it must not change until the result is saved.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: The name already exists, or `tensor` is not a plain tensor with values.

        Example:
            >>> list(cs.open({"fc.weight": torch.ones(2, 3)}).insert("fc.bias", torch.zeros(2)))
            ['fc.weight', 'fc.bias']
        """
        entries = as_watched_index({"tensor": tensor}).tensors if isinstance(tensor, torch.Tensor) else {}
        if not entries or tensor.is_meta:
            raise SurgeryError(
                f"Cannot insert {name!r}: expected a plain tensor with values, but got {_describe_argument(tensor)}.",
                "For numbers, strings, lists and dicts, use set.",
            )
        return type(self)(insert_tensor(self._index, name, entries["tensor"].data))

    @edit_command(HelpSection.VALUES, name="copy")
    def copy_from(
        self,
        source: Source,
        *,
        only: Selector | None = None,
        exclude: Selector | None = None,
        rename: RenameRules | None = None,
        on_missing: OnMissing = "error",
        on_mismatch: OnMismatch = "error",
    ) -> Self:
        """Copy the values of the selected tensors from another checkpoint.

        Names are matched across a changed prefix, known aliases and transformers' conversions. `only` and `exclude`
        refer to the names in the edited checkpoint, not to the names in `source`. In Python, `ckptsurgeon.load` does
        the same for a live model.

        Args:
            source: The checkpoint to copy from, as a path or a remote address. In Python, it may also be a dict, a
                model or a `Checkpoint`.
            only: A selector for the tensors to overwrite. By default, all.
            exclude: A selector for names to leave unchanged.
            rename: Rules of old to new name, which are applied to the names in `source` before they are matched.
                `"auto"` uses the rules that `match` infers, and is an error if a pairing is in doubt.
            on_missing: The policy for a selected tensor that `source` lacks: `"error"`, or `"skip"` to leave it
                unchanged. In Python, a dict of selector to policy sets the policy by name.
            on_mismatch: The policy for a tensor whose shape differs: `"error"`; `"skip"`; `"overlap"` to copy the
                common leading block; `"interpolate"` to resize a position embedding or a patch kernel; `"channels"` to
                adapt a convolution's input channels; `"transpose"` for a matrix; or `"inflate"` to make a 2-D
                convolution 3-D. In Python, it may also be a function of the source tensor and the current tensor, or a
                dict of selector to policy.

        Returns:
            The edited checkpoint. Its tensors retain their names, shapes and dtypes.

        Raises:
            SurgeryError: A selected tensor has no value of its shape in the source, or the source has two matching sets
                of names, such as raw and EMA weights.

        Example:
            >>> checkpoint = cs.open({"body.weight": torch.ones(2), "head.weight": torch.ones(2)})
            >>> checkpoint.copy_from({"head.weight": torch.zeros(2)}, only="head")["head.weight"]
            tensor([0., 0.])

        Command line:
            ckptsurgeon copy pretrained.pth --only encoder model.safetensors --in-place
        """
        selection = self._index.names.select_names(only, exclude)
        return type(self)(
            copy_tensors(self._index, as_watched_index(source), selection, LoadOptions(rename, on_missing, on_mismatch))
        )

    @edit_command(HelpSection.VALUES)
    def reinit(
        self,
        only: Selector | None = None,
        *,
        exclude: Selector | None = None,
        init: Any = None,
        factory: Callable[[], torch.nn.Module] | None = None,
        model: torch.nn.Module | None = None,
        seed: int | None = None,
    ) -> Self:
        """Reinitialise tensors, by init scheme or from the model's code.

        In Python, `ckptsurgeon.reinit` does the same for a live model.

        Args:
            only: A selector for the tensors to reinitialise. By default, all.
            exclude: A selector for names to leave unchanged.
            init: A scheme, such as `"normal(std=0.02)"`, a number or a tensor; a dict of selector to scheme, where the
                first match applies; a function of one module, as for `Module.apply`; a method of the model;
                `"reset_parameters"` for the modules' own init methods; or None for the constructor's values.
            factory: A function without arguments that builds the checkpoint's model. It is called under `seed`, and the
                selected tensors are copied from that model. It also serves as `model`.
            model: The model that the checkpoint belongs to, which is not changed. Without `factory`, it is required for
                all but schemes, and for `type:` selectors.
            seed: A seed that makes each tensor's values depend only on it and the tensor's name. By default, a seed is
                sampled from torch's global generator.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: The scheme is not valid, it requires `factory` or `model`, that model does not match, a tie is
                only partly selected, or nothing would change.

        Example:
            >>> checkpoint = cs.open({"body.weight": torch.ones(2), "head.weight": torch.ones(2)})
            >>> checkpoint.reinit("head", init="zeros")["head.weight"]
            tensor([0., 0.])

        Command line:
            ckptsurgeon reinit --init fc.weight 'normal(std=0.01)' --init fc.bias 0 a.pth -o b.pth
            ckptsurgeon reinit --only 'layers.{-2..-1}' --model nets:build --seed 0 a.pth -o b.pth
        """
        return type(self)(reinit_file(self._index, only, exclude, init, Seed(seed), model=model, factory=factory))
