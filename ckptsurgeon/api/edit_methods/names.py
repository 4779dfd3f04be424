"""The methods of a `Checkpoint` that change its names, and its non-tensor values."""

from __future__ import annotations

from typing import Any, Self

from ckptsurgeon.api.argument_types import IndexList, NamePrefix
from ckptsurgeon.api.checkpoint_base import CheckpointBase
from ckptsurgeon.api.command_declaration import HelpSection, edit_command
lazy from ckptsurgeon.api.assignment import set_value
lazy from ckptsurgeon.edits.layers import renumber_layers, reorder_layers
lazy from ckptsurgeon.edits.names import extract, keep_drop, rename
lazy from ckptsurgeon.edits.names.duplicate import duplicate_entries
lazy from ckptsurgeon.edits.names.nest import nest_entries
lazy from ckptsurgeon.edits.shapes.arguments import parse_indices
lazy from ckptsurgeon.formats.pickles.nesting import convert_to_state_dict
lazy from ckptsurgeon.names.selectors import Selector
lazy from ckptsurgeon.propagation.model_layout import extract_model_state_dict


class NameEdits(CheckpointBase):
    @edit_command(HelpSection.NAMES)
    def keep(self, selector: Selector, *, exclude: Selector | None = None) -> Self:
        """Keep only the selected tensors and values.

        Their names do not change.

        Args:
            selector: A selector for the names to keep.
            exclude: A selector for names to drop even though they are selected.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: A selector matches nothing, or nothing would be left.

        Example:
            >>> checkpoint = cs.open({"body.weight": torch.ones(2), "head.weight": torch.ones(2)})
            >>> list(checkpoint.keep("body"))
            ['body.weight']

        Command line:
            ckptsurgeon keep '{encoder,pooler}' model.pth -o encoder.pth
        """
        return type(self)(keep_drop.keep_selection(self._index, self._index.names.select_names(selector, exclude)))

    @edit_command(HelpSection.NAMES)
    def drop(self, selector: Selector, *, exclude: Selector | None = None) -> Self:
        """Remove the selected tensors and values.

        Args:
            selector: A selector for the names to remove.
            exclude: A selector for names to keep even though they are selected.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: A selector matches nothing, or nothing would be left.

        Example:
            >>> checkpoint = cs.open({"body.weight": torch.ones(2), "head.weight": torch.ones(2)})
            >>> list(checkpoint.drop("head"))
            ['body.weight']

        Command line:
            ckptsurgeon drop optimizer_states last.ckpt -o slim.ckpt
        """
        return type(self)(keep_drop.drop_selection(self._index, self._index.names.select_names(selector, exclude)))

    @edit_command(HelpSection.NAMES)
    def extract(self, prefix: NamePrefix) -> Self:
        """Keep only the names under a prefix, and strip that prefix.

        Args:
            prefix: The name of a container or a module, such as `"state_dict"`.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: The prefix matches no name, or more than one part.

        Example:
            >>> list(cs.open({"ema": {"fc.weight": torch.ones(2)}, "epoch": 3}).extract("ema"))
            ['fc.weight']

        Command line:
            ckptsurgeon extract state_dict last.ckpt -o model.safetensors
        """
        return type(self)(extract.extract_prefix(self._index, prefix))

    @edit_command(HelpSection.NAMES)
    def nest(self, prefix: str) -> Self:
        """Nest all entries in a dict under one key.

        This is the inverse of `extract`. Adding a prefix with `rename` gives the same names, but as the keys of one
        flat dict.

        Args:
            prefix: The key, such as `"state_dict"`. Each segment of a dotted name becomes a nested dict.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: The prefix is empty, or a pattern.

        Example:
            >>> _ = cs.open({"fc.weight": torch.ones(2)}).nest("state_dict").set("epoch", 0).save("last.ckpt")
            >>> torch.load("last.ckpt")
            {'state_dict': {'fc.weight': tensor([1., 1.])}, 'epoch': 0}

        Command line:
            ckptsurgeon nest state_dict model.safetensors -o last.ckpt
        """
        return type(self)(nest_entries(self._index, prefix))

    @edit_command(HelpSection.NAMES)
    def rename(
        self, old: NamePrefix, new: str, *, only: Selector | None = None, exclude: Selector | None = None
    ) -> Self:
        """Replace the prefix of each matching name.

        Args:
            old: The prefix to replace. It may contain `{i}` for one segment and `*` for any text. If it is empty, `new`
                is prepended. `re:REGEX` replaces anywhere in the name, as `re.sub` does.
            new: The replacement. It may use `{i}`, `{i+1}` and `*` from `old`. If it is empty, `old` is stripped.
            only: A selector for the names to rename. By default, all that match `old`.
            exclude: A selector for names to leave unchanged.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: No name would change, or two would become the same.

        Example:
            >>> checkpoint = cs.open({"layers.1.mlp.weight": torch.ones(2)})
            >>> list(checkpoint.rename("layers.{i}.mlp", "blocks.{i-1}.ffn"))
            ['blocks.0.ffn.weight']

        Command line:
            ckptsurgeon rename 'layers.{i}.mlp' 'blocks.{i}.ffn' model.pth --in-place
        """
        selected_names = (
            None if only is None and exclude is None else self._index.names.select_names(only, exclude).selected
        )
        return type(self)(rename.apply_rename_rule(self._index, old, new, selected_names))

    @edit_command(HelpSection.LAYERS)
    def renumber(self, prefix: NamePrefix) -> Self:
        """Renumber layers consecutively, to remove gaps in the numbering.

        The layers under `prefix` become 0, 1, 2 and so on, in their current order. Use this after `drop`.

        Args:
            prefix: The name of the module that contains the numbered layers, such as `"encoder.layer"`.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: The prefix matches nothing, or has no numbered layers.

        Example:
            >>> checkpoint = cs.open({f"h.{i}.weight": torch.ones(2) for i in range(3)})
            >>> list(checkpoint.drop("h.1").renumber("h"))
            ['h.0.weight', 'h.1.weight']

        Command line:
            ckptsurgeon renumber encoder.layer pruned.pth --in-place
        """
        return type(self)(renumber_layers(self._index, prefix))

    @edit_command(HelpSection.LAYERS)
    def layers(self, prefix: NamePrefix, order: IndexList) -> Self:
        """Drop, repeat and reorder numbered layers.

        The layer count in a directory's config is updated, and so is a saved optimizer. The optimizer state of a
        repeated layer is copied.

        Args:
            prefix: The name of the module that contains the numbered layers, such as `"model.layers"`.
            order: The old number of each new layer, such as `"0..15,8..31"`. A range includes both ends, and -1 is the
                last layer. In Python, it may also be a sequence of integers.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: The prefix matches nothing, or a number in `order` is not an existing layer.

        Example:
            >>> checkpoint = cs.open({f"h.{i}.weight": torch.tensor(i) for i in range(3)})
            >>> dict(checkpoint.layers("h", "2,0,0"))
            {'h.0.weight': tensor(2), 'h.1.weight': tensor(0), 'h.2.weight': tensor(0)}

        Command line:
            ckptsurgeon layers model.layers 0..15,8..31 llama/ -o deeper/
        """
        return type(self)(reorder_layers(self._index, prefix, parse_indices(order)))

    @edit_command(HelpSection.NAMES)
    def duplicate(self, old: NamePrefix, new: str) -> Self:
        """Copy tensors to other names, or untie them.

        A copy is not tied to its original.

        Args:
            old: The prefix of the names to copy, as in `rename`.
            new: The prefix of the copies. Braces create several copies, as in `"experts.{0..7}"`. To untie a name that
                is tied to `old`, pass it here.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: `old` matches nothing, or a new name belongs to another tensor.

        Example:
            >>> list(cs.open({"mlp.weight": torch.ones(2)}).duplicate("mlp", "experts.{0..1}"))
            ['mlp.weight', 'experts.0.weight', 'experts.1.weight']

        Command line:
            ckptsurgeon duplicate model.embed_tokens lm_head llama/ -o untied/
            ckptsurgeon duplicate 'h.{i}.mlp' 'h.{i}.experts.{0..7}' dense.pth -o experts.pth
        """
        return type(self)(duplicate_entries(self._index, old, new))

    @edit_command(HelpSection.NAMES)
    def set(self, name: str, value: Any, *, new: bool = False) -> Self:
        """Set a non-tensor value, a metadata key or a config key.

        Args:
            name: The value's name, or a pattern for several, such as `"optimizer.param_groups.*.lr"`. `metadata.KEY`
                sets safetensors metadata, and `config.KEY` sets a key of a directory's config. The name may refer to an
                attribute of a pickled object, or start with the stem of another file in the directory, as
                `generation_config.top_k` does.
            value: A number, string, list or dict that JSON can represent. The command line parses it as JSON if it is
                valid JSON, and otherwise uses it as a string.
            new: Allow a new name that looks like a typo of an existing one, a change between number and string, or a
                pattern that adds a key.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: The name refers to tensors or looks like a mistake, or the value is not plain data.

        Example:
            >>> cs.open({"epoch": 9, "weight": torch.ones(2)}).set("epoch", 0).value("epoch")
            0

        Command line:
            ckptsurgeon set epoch 0 last.ckpt --in-place
            ckptsurgeon set 'optimizer.param_groups.*.lr' 0.01 last.ckpt --in-place
        """
        return type(self)(set_value(self._index, name, value, new=new))

    @edit_command(HelpSection.NAMES)
    def convert(self, *, state_dict: bool = False, model_layout: bool = False) -> Self:
        """Change the file format, which the output's suffix selects.

        In Python, `save` selects the format, so this method changes nothing unless an option is set.

        Args:
            state_dict: Convert each pickled model to its plain state_dict, and NumPy weights to torch tensors.
            model_layout: Replace a transformers directory with the state_dict of its loaded model, whose names and
                fused tensors may differ from the saved ones. The config and the other files are not retained.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: transformers cannot convert a tensor for `model_layout`.

        Example:
            >>> torch.save(nn.Linear(4, 2), "pickled.pth")
            >>> _ = cs.open("pickled.pth").convert(state_dict=True).save("plain.pth")
            >>> list(torch.load("plain.pth", weights_only=True))
            ['weight', 'bias']

        Command line:
            ckptsurgeon convert pytorch_model.bin -o model.safetensors
        """
        index = extract_model_state_dict(self._index) if model_layout else self._index
        return type(self)(convert_to_state_dict(index) if state_dict else index)
