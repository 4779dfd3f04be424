"""The methods of a `Checkpoint` that convert between LoRA adapters and full models."""

from __future__ import annotations

from typing import Self

from ckptsurgeon.api.checkpoint_base import CheckpointBase
from ckptsurgeon.api.command_declaration import HelpSection, edit_command
lazy from ckptsurgeon.api.sources import Source, as_watched_index, is_model
lazy from ckptsurgeon.contents.index import Index
lazy from ckptsurgeon.edits.lora.extraction import extract_lora
lazy from ckptsurgeon.edits.lora.fine_tune import pair_with_base
lazy from ckptsurgeon.edits.lora.merge import merge_lora
lazy from ckptsurgeon.formats.huggingface.adapter import as_adapter_directory, resolve_adapter_index
lazy from ckptsurgeon.model.structure.module_classes import unwrap_module
lazy from ckptsurgeon.names.selectors import Selector
lazy from ckptsurgeon.propagation.stage import propagate_edits


class LoraEdits(CheckpointBase):
    @edit_command(HelpSection.VALUES)
    def merge_lora(self, adapter: Source, *, scale: float = 1.0) -> Self:
        """Merge a LoRA adapter into the weights that it was trained on.

        This is equivalent to peft's `merge_and_unload`.

        Args:
            adapter: The directory that peft's `save_pretrained` wrote, or a single file from diffusers or kohya's
                scripts. It is a path or a remote address. In Python, it may also be a `Checkpoint`.
            scale: A multiplier for the adapter's own scaling factor.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: The adapter does not match these weights, they are quantized, or it is of a kind that
                cannot be merged into them, such as PiSSA or IA3.

        Example:
            >>> import peft
            >>> model = nn.Sequential(nn.Linear(4, 4))
            >>> _ = cs.open(model).save("base.safetensors")
            >>> tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False))
            >>> tuned.save_pretrained("adapter")
            >>> merged = cs.open("base.safetensors").merge_lora("adapter")
            >>> torch.allclose(merged["0.weight"], tuned.merge_and_unload()[0].weight, atol=1e-6)
            True

        Command line:
            ckptsurgeon merge-lora adapter/ base/ -o merged/
        """
        source = _with_updated_config(as_watched_index(adapter))
        return type(self)(merge_lora(self._index, resolve_adapter_index(source), scale))

    @edit_command(HelpSection.VALUES)
    def extract_lora(
        self, *, base: Source, rank: int, only: Selector | None = None, exclude: Selector | None = None
    ) -> Self:
        """Turn a fine-tune into a LoRA adapter for its base model.

        Each layer's difference from the base is replaced by its best approximation of the given rank. Other changed
        tensors, such as norms, a new head and tied embeddings, are stored in full. Save the result to a directory,
        which peft loads. The report lists the share of each layer's squared difference that the adapter retains.

        Args:
            base: The checkpoint that was fine-tuned, as a path or a remote address. In Python, it may also be a dict,
                a `Checkpoint` or a model. A directory's config, or a model, supplies the class of each layer.
            rank: The rank of the adapter. A layer with fewer rows or columns is stored exactly, at its full rank.
            only: A selector for the tensors whose changes the adapter includes. By default, all.
            exclude: A selector for tensors whose changes the adapter omits.

        Returns:
            The adapter, with the tokenizer of the fine-tune.

        Raises:
            SurgeryError: The two checkpoints are different models, one of them is quantized, or no selected layer
                has changed.

        Example:
            >>> import copy, peft
            >>> base = nn.Sequential(nn.Linear(8, 8))
            >>> tuned = copy.deepcopy(base)
            >>> tuned[0].weight.data += torch.randn(8, 2) @ torch.randn(2, 8)
            >>> report = cs.open(tuned).extract_lora(base=base, rank=2).save("adapter/")
            >>> round(report.retained["0"], 3)
            1.0
            >>> merged = peft.PeftModel.from_pretrained(base, "adapter").merge_and_unload()
            >>> torch.allclose(merged[0].weight, tuned[0].weight, atol=1e-4)
            True

        Command line:
            ckptsurgeon extract-lora --base base/ --rank 32 tuned/ -o adapter/
        """
        selection = self._index.names.select_names(only, exclude)
        fine_tune = _with_updated_config(self._index)
        base_index = _with_updated_config(as_watched_index(base))
        base_model = unwrap_module(base) if is_model(base) else None
        pair = pair_with_base(fine_tune, base_index, base_model, selection)
        return type(self)(as_adapter_directory(extract_lora(pair, rank), fine_tune))


def _with_updated_config(index: Index) -> Index:
    """Return `index` with the config and the alphas that saving its edits would write."""
    return propagate_edits(index, True, optimizer="keep", weights_only=False, keep_config=False)
