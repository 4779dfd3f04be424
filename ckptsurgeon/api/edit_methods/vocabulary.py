"""The method of a `Checkpoint` that extends its vocabulary."""

from __future__ import annotations

from typing import Self

from ckptsurgeon.api.checkpoint_base import CheckpointBase
from ckptsurgeon.api.command_declaration import HelpSection, edit_command
lazy from ckptsurgeon.edits.vocabulary.add_tokens import add_tokens


class VocabularyEdits(CheckpointBase):
    @edit_command(HelpSection.SHAPES)
    def add_tokens(self, *tokens: str, special: bool = False) -> Self:
        """Add tokens to a model's tokenizer, embedding and head.

        The tokens take spare rows first, and then extend the tensors and the config's vocabulary size. Each new row
        is the mean of the old tokens' rows, so greedy generation is unchanged until the model is trained.

        Args:
            tokens: The new tokens, in the order of their ids.
            special: Add special tokens, which are not normalized, and which `skip_special_tokens` omits.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: The checkpoint has no tokenizer, the tokenizer already has one of the tokens, or its class
                would give a token another id.

        Example:
            >>> import json, pathlib
            >>> _ = cs.open({"wte.weight": torch.tensor([[1.0], [3.0]])}).save("model/")
            >>> _ = pathlib.Path("model/vocab.json").write_text(json.dumps({"a": 0, "b": 1}))
            >>> cs.open("model/").add_tokens("<tool>", special=True)["wte.weight"].tolist()
            [[1.0], [3.0], [2.0]]

        Command line:
            ckptsurgeon add-tokens --special '<tool>' '</tool>' llama/ -o tools/
        """
        return type(self)(add_tokens(self._index, tokens, special=special))
