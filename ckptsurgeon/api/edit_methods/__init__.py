"""The edit methods of `Checkpoint`, as one mixin for each subject. Each method documents a function in `edits`.

`ckptsurgeon --help` imports this package to list the commands, so its modules import the lower layers with `lazy`.
They also need `from __future__ import annotations`: otherwise `inspect.signature` evaluates an annotation such as
`torch.dtype`, even with `Format.STRING`, and building the command imports torch.
"""

from ckptsurgeon.api.edit_methods.lora import LoraEdits
from ckptsurgeon.api.edit_methods.merges import MergeEdits
from ckptsurgeon.api.edit_methods.names import NameEdits
from ckptsurgeon.api.edit_methods.shapes import ShapeEdits
from ckptsurgeon.api.edit_methods.snapshots import SnapshotEdits
from ckptsurgeon.api.edit_methods.values import ValueEdits
from ckptsurgeon.api.edit_methods.vocabulary import VocabularyEdits


class EditMethods(NameEdits, ValueEdits, MergeEdits, LoraEdits, ShapeEdits, VocabularyEdits, SnapshotEdits):
    """All edit methods. `Checkpoint` inherits them, and the command line builds its edit commands from them."""
