"""The methods of a `Checkpoint` that reshape, split and concatenate its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Self, cast

from ckptsurgeon.api.argument_types import FillScheme, IndexList, LayerIndexLists, NamePrefix, ShapeSpec, SizeSpec
from ckptsurgeon.api.checkpoint_base import CheckpointBase
from ckptsurgeon.api.command_declaration import HelpSection, edit_command
lazy from ckptsurgeon.api import config_axes
lazy from ckptsurgeon.api.index_files import expand_index_file
lazy from ckptsurgeon.edits.shapes import arguments, per_tensor, pick_permute_reshape, resize, split_concat_stack
lazy from ckptsurgeon.init.reinit import build_row_filler
lazy from ckptsurgeon.init.seeds import Seed
lazy from ckptsurgeon.names.selectors import Selector


class ShapeEdits(CheckpointBase):
    @edit_command(HelpSection.SHAPES)
    def pick(
        self,
        selector: Selector,
        indices: IndexList | LayerIndexLists,
        *,
        dim: int = 0,
        exclude: Selector | None = None,
        add_required: bool = False,
    ) -> Self:
        """Keep only the given rows of the selected tensors.

        With `dim`, this keeps slices along another dimension. With `config.KEY` as the selector, it keeps the given
        tokens, classes, neurons, heads or experts in every tensor that has them, and updates the config.

        Args:
            selector: A selector for the tensors to edit, or a config key such as `"config.intermediate_size"`.
            indices: The indices in their new order, such as `"0,2,5..9"`, or `"@FILE"` to read them from a file. A
                range includes both ends. In Python, it may also be a sequence of integers, or for a config key a list
                or dict with the indices of each layer.
            dim: The dimension to index.
            exclude: A selector for names to leave unchanged.
            add_required: With `config.vocab_size`, also keep the ids that the tokenizer requires: its special tokens,
                its byte tokens, and the tokens that BPE merges into the picked ones.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: A selector matches nothing, a tensor has no such dimension or index, or the edit of a config
                key cannot be verified.

        Example:
            >>> cs.open({"head.bias": torch.arange(6)}).pick("head", "0,3..5")["head.bias"]
            tensor([0, 3, 4, 5])

        Command line:
            ckptsurgeon pick head 0,2,5..9 coco.pth -o seven-classes.pth
            ckptsurgeon pick config.intermediate_size @neurons.txt llama/ -o pruned/
        """
        if add_required:
            return type(self)(config_axes.pick_required_tokens(self._index, selector, indices, dim, exclude))
        if config_axes.is_config_key(selector, self._index):
            config_axes.validate_axis_options(selector, dim, exclude)
            return type(self)(config_axes.pick_config_axis(self._index, selector, indices))
        index_ranges = arguments.parse_indices(expand_index_file(cast("IndexList", indices)))
        return self._edit_selected_tensors(
            selector, exclude, lambda name, data: pick_permute_reshape.pick_slices(name, data, index_ranges, dim)
        )

    @edit_command(HelpSection.SHAPES)
    def resize(
        self,
        selector: Selector,
        size: SizeSpec,
        *,
        dim: int = 0,
        fill: FillScheme = "mean",
        seed: int | None = None,
        exclude: Selector | None = None,
    ) -> Self:
        """Truncate or extend the selected tensors along one dimension.

        Rows are removed or added at the end. With `config.KEY` as the selector, this resizes every tensor that has that
        axis, and updates the config. New neurons and heads leave the model's outputs unchanged. For a LoRA adapter,
        `config.r` gives the best approximation at the new rank.

        Args:
            selector: A selector for the tensors to edit, or a config key such as `"config.num_labels"`.
            size: The new size of the dimension, or a change of its size, such as `"+2"` or `"-2"`. In Python, a change
                must be a string.
            dim: The dimension to resize.
            fill: The values of new rows: `"mean"` for the mean of the existing rows, a number, or a `torch.nn.init`
                scheme as in `reinit`. When the rank of a LoRA grows, A is extended with random rows and B with zero
                columns instead of the mean. So are new neurons and heads: random inputs, and zero outputs.
            seed: The seed for a random `fill`, which makes it reproducible.
            exclude: A selector for names to leave unchanged.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: A selector matches nothing, a tensor has no such dimension, `fill` is incompatible with its
                dtype, or the edit of a config key cannot be verified.

        Example:
            >>> cs.open({"head.bias": torch.tensor([1.0, 3.0])}).resize("head", 4)["head.bias"]
            tensor([1., 3., 2., 2.])

        Command line:
            ckptsurgeon resize wte 50304 model.safetensors -o padded.safetensors
            ckptsurgeon resize config.num_labels 5 bert/ -o five-classes/
        """
        if config_axes.is_config_key(selector, self._index):
            config_axes.validate_axis_options(selector, dim, exclude)
            return type(self)(config_axes.resize_config_axis(self._index, selector, size, fill, seed))
        edit = partial(resize.resize_tensor, new_size=arguments.parse_size(size), dim=dim)
        selection = self._index.names.select_names(selector, exclude)
        resize_weight = partial(edit, fill=build_row_filler(fill, Seed(seed)))
        resize_optimizer_state = partial(edit, fill=resize.create_zero_rows)
        return type(self)(
            per_tensor.apply_edit_to_tensors(self._index, selection, resize_weight, resize_optimizer_state)
        )

    @edit_command(HelpSection.SHAPES)
    def permute(self, selector: Selector, dims: IndexList, *, exclude: Selector | None = None) -> Self:
        """Reorder the dimensions of the selected tensors.

        This is equivalent to `torch.permute`.

        Args:
            selector: A selector for the tensors to edit.
            dims: The new order of the dimensions, such as `"1,0"`. In Python, it may also be a sequence of integers.
            exclude: A selector for names to leave unchanged.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: A selector matches nothing, or `dims` does not name each of a tensor's dimensions once.

        Example:
            >>> cs.open({"fc.weight": torch.ones(2, 3)}).permute("fc.weight", (1, 0))["fc.weight"].shape
            torch.Size([3, 2])

        Command line:
            ckptsurgeon permute '*.c_fc.weight' 1,0 gpt2.safetensors -o linear.safetensors
        """
        order = arguments.parse_dimensions(dims)
        return self._edit_selected_tensors(
            selector, exclude, lambda name, data: pick_permute_reshape.permute_tensor(name, data, order)
        )

    @edit_command(HelpSection.SHAPES)
    def reshape(self, selector: Selector, shape: ShapeSpec, *, exclude: Selector | None = None) -> Self:
        """Reshape the selected tensors, preserving their elements.

        This is equivalent to `torch.reshape`.

        Args:
            selector: A selector for the tensors to edit.
            shape: The new shape, such as `"8,-1,64"`. One size may be -1, and is then inferred. In Python, it may also
                be a sequence of integers.
            exclude: A selector for names to leave unchanged.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: A selector matches nothing, or a tensor has a different element count than `shape`.

        Example:
            >>> cs.open({"qkv.weight": torch.ones(12, 4)}).reshape("qkv.weight", (3, -1, 4))["qkv.weight"].shape
            torch.Size([3, 4, 4])

        Command line:
            ckptsurgeon reshape '*.qkv.weight' 3,-1,768 fused.pth -o reshaped.pth
        """
        sizes = arguments.parse_shape(shape)
        return self._edit_selected_tensors(
            selector, exclude, lambda name, data: pick_permute_reshape.reshape_tensor(name, data, sizes)
        )

    @edit_command(HelpSection.SHAPES)
    def split(self, old: NamePrefix, new: str, *, dim: int = 0, sizes: Sequence[int] | None = None) -> Self:
        """Split each matching tensor into named parts.

        Args:
            old: The prefix of the names to split, as in `rename`.
            new: The replacement, with the parts in braces, such as `"h.{i}.{q,k,v}"` or `"heads.{0..7}"`.
            dim: The dimension to split along.
            sizes: The size of each part. By default, the parts are equal.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: `old` matches nothing, `sizes` has the wrong sum, or a new name already exists.

        Example:
            >>> dict(cs.open({"h.0.qk.bias": torch.arange(4)}).split("h.{i}.qk", "h.{i}.{q,k}"))
            {'h.0.q.bias': tensor([0, 1]), 'h.0.k.bias': tensor([2, 3])}

        Command line:
            ckptsurgeon split 'h.{i}.qkv' 'h.{i}.{q,k,v}' fused.pth -o split.pth
        """
        return type(self)(split_concat_stack.split_tensors(self._index, old, new, dim, sizes))

    @edit_command(HelpSection.SHAPES)
    def concat(self, old: NamePrefix, new: str, *, dim: int = 0) -> Self:
        """Concatenate tensors along an existing dimension.

        This is the inverse of `split`.

        Args:
            old: The prefix of the names to concatenate, with the parts in braces, such as `"h.{i}.{q,k,v}"`.
            new: The prefix of the result, as in `rename`.
            dim: The dimension to concatenate along.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: A part is missing, the parts differ in dtype or in another dimension, or the new name already
                exists.

        Example:
            >>> parts = cs.open({"h.0.q.bias": torch.tensor([0, 1]), "h.0.k.bias": torch.tensor([2, 3])})
            >>> dict(parts.concat("h.{i}.{q,k}", "h.{i}.qk"))
            {'h.0.qk.bias': tensor([0, 1, 2, 3])}

        Command line:
            ckptsurgeon concat 'h.{i}.{q,k,v}' 'h.{i}.qkv' split.pth -o fused.pth
        """
        return type(self)(split_concat_stack.concat_tensors(self._index, old, new, dim))

    @edit_command(HelpSection.SHAPES)
    def stack(self, old: NamePrefix, new: str, *, dim: int = 0) -> Self:
        """Stack tensors of one shape along a new dimension.

        This is equivalent to `torch.stack`.

        Args:
            old: The prefix of the names to stack, with the parts in braces, such as `"experts.{0..127}.w1"`.
            new: The prefix of the result, as in `rename`.
            dim: The index of the new dimension.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: A part is missing, the parts differ in dtype or shape, or the new name already exists.

        Example:
            >>> experts = cs.open({f"experts.{i}.w1": torch.ones(4, 2) for i in range(3)})
            >>> experts.stack("experts.{0..2}.w1", "experts.w1")["experts.w1"].shape
            torch.Size([3, 4, 2])

        Command line:
            ckptsurgeon stack 'h.{i}.experts.{0..127}.w1' 'h.{i}.experts.w1' moe.pth -o stacked.pth
        """
        return type(self)(split_concat_stack.stack_tensors(self._index, old, new, dim))

    @edit_command(HelpSection.SHAPES)
    def unstack(self, old: NamePrefix, new: str, *, dim: int = 0) -> Self:
        """Split tensors into named slices, and remove that dimension.

        This is the inverse of `stack`.

        Args:
            old: The prefix of the names to unstack, as in `rename`.
            new: The replacement, with a part in braces for each slice, such as `"experts.{0..127}.w1"`.
            dim: The dimension to remove.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: `old` matches nothing, the part count of `new` differs from the size of `dim`, or a new name
                already exists.

        Example:
            >>> dict(cs.open({"experts.bias": torch.eye(2)}).unstack("experts", "experts.{0..1}"))
            {'experts.0.bias': tensor([1., 0.]), 'experts.1.bias': tensor([0., 1.])}

        Command line:
            ckptsurgeon unstack 'h.{i}.experts.w1' 'h.{i}.experts.{0..127}.w1' stacked.pth -o moe.pth
        """
        return type(self)(split_concat_stack.unstack_tensors(self._index, old, new, dim))

    def _edit_selected_tensors(self, selector: Selector, exclude: Selector | None, edit: per_tensor.TensorEdit) -> Self:
        return type(self)(
            per_tensor.apply_edit_to_tensors(self._index, self._index.names.select_names(selector, exclude), edit)
        )
