"""Checkpoints that are embedded in another as bytes, as skorch saves its module and its optimizer."""

import re
from typing import Any

from ckptsurgeon.contents.pickle_nodes import iter_reachable_nodes, list_child_nodes
from ckptsurgeon.errors import SurgeryError, translate_parse_errors
from ckptsurgeon.formats.pickles.known_types import as_bytes
from ckptsurgeon.formats.torch.legacy_reader import LegacyReader
from ckptsurgeon.formats.torch.zip_reader import TorchArchive
from ckptsurgeon.tensors.byte_sources import MemoryBytes

_SIGNATURE = re.compile(rb"PK\x03\x04|\x80[\x02-\x05]")  # a zip archive or a pickle


class EmbeddedCheckpointReader:
    """Opens the checkpoints that are embedded in the file `path`.

    A checkpoint embedded in an embedded one is not opened, so that the file's size bounds the work.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._embedded_node_ids: set[int] = set()
        self._roots: list[Any] = []  # retained so that the ids of their nodes are not reused

    def unpack_node(self, node: Any) -> Any:
        """Return the root node of the checkpoint in `node`, or None if it contains none."""
        is_bytes = isinstance(node, bytes) or getattr(node, "class_name", "") == "_codecs.encode"
        if not is_bytes or id(node) in self._embedded_node_ids:
            return None
        try:
            with translate_parse_errors(self._path, "a bytes object"):
                content = as_bytes(node)
            if not _SIGNATURE.match(content) or b"torch" not in content:
                return None
            source = MemoryBytes(content, self._path)
            if content.startswith(b"PK"):
                root, _ = TorchArchive(source).load_pickle("data")
            else:
                root = LegacyReader(source).load_file()
        except SurgeryError:  # the bytes have a matching signature, but are not a checkpoint
            return None
        self._roots.append(root)
        for compound_node in iter_reachable_nodes(root, {}):
            self._embedded_node_ids.update(map(id, list_child_nodes(compound_node)))
        return root
