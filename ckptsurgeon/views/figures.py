"""Saving a matplotlib figure. Importing this module raises a `SurgeryError` if matplotlib is not installed."""

import io
import os
from collections.abc import Callable

from ckptsurgeon.errors import SurgeryError, build_missing_extra_error, escape_control_characters, translate_os_errors
from ckptsurgeon.storage import atomic_file
from ckptsurgeon.storage.writer import plan_raw_file
from ckptsurgeon.text import truncate_middle

try:
    import matplotlib
    from matplotlib.figure import Figure
except ImportError as error:
    raise build_missing_extra_error("A plot", "matplotlib", "plot") from error


def write_figure(draw: Callable[[Figure], None], path: str) -> None:
    """Call `draw` on a new figure, and write that to `path`, in the format that its suffix selects."""
    suffix = os.path.splitext(path)[1]
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):  # a `$` in a name is not mathtext
        figure = Figure(layout="constrained")
        draw(figure)
        image_file = io.BytesIO()
        try:
            figure.savefig(image_file, format=suffix[1:].lower() or "png", dpi=120)
        except ValueError as error:
            raise SurgeryError(
                f"The suffix of {path} is not a supported image format: got {suffix!r}.", "Use .png, .svg or .pdf."
            ) from error
    with translate_os_errors(f"write {path}"):
        atomic_file.write_file_atomically(path, plan_raw_file(image_file.getvalue()))


def format_label(text: str, width: int) -> str:
    return truncate_middle(escape_control_characters(text), width)
