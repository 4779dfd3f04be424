"""Error messages for files that are commonly mistaken for checkpoints."""

import re

from ckptsurgeon.errors import SurgeryError

SUPPORTED_FORMATS_ADVICE = "Only PyTorch, safetensors and GGUF checkpoints can be opened."
_KNOWN_SIGNATURES = (  # a pattern for the first bytes, a description of the file, and advice
    (rb"\Z", "empty", "Its download or save failed. Download or save it again."),
    (
        rb"version https://git-lfs",
        "a Git LFS pointer, not the checkpoint itself",
        "Fetch the real file with `git lfs pull`.",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)",
        "an HTML page, not a checkpoint",
        "Download it from the direct link, logged in if necessary.",
    ),
    (rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x3a]", "an ONNX model", SUPPORTED_FORMATS_ADVICE),
    (rb"\x89HDF", "an HDF5 file, as Keras writes", SUPPORTED_FORMATS_ADVICE),
    (rb"\x93NUMPY", "a NumPy array", SUPPORTED_FORMATS_ADVICE),
    (
        rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!",
        "a compressed archive of an unsupported type",
        "Unpack it first.",
    ),
    (rb"(?s).{257}ustar", "a tar archive", "Unpack it first."),
    (
        rb"(\xef\xbb\xbf)?\s*[{\[][\s\x20-\x7e]{8}",
        "JSON text, not a checkpoint",
        "Pass the weights file, or the directory that contains it.",
    ),
    (
        rb"\0{16}",
        "filled with zeros at its start",
        "Its download or save did not finish. Download or save it again.",
    ),
)


def build_not_a_checkpoint_error(path: str, first_bytes: bytes) -> SurgeryError:
    for pattern, description, advice in _KNOWN_SIGNATURES:
        if re.match(pattern, first_bytes):
            return SurgeryError(f"{path} is {description}.", advice)
    return SurgeryError(
        f"{path} is not a checkpoint, or is truncated: it begins with {first_bytes[:16]!r}.", SUPPORTED_FORMATS_ADVICE
    )
