"""Rendering a planned file in memory, for formats that embed its bytes in a pickle."""

import io

from ckptsurgeon.storage.writer import Output
lazy from ckptsurgeon.storage.streaming import iter_output_bytes


def render_bytes(output: Output) -> bytes:
    buffer = io.BytesIO()
    buffer.writelines(iter_output_bytes(output, lambda _: None))
    return buffer.getvalue()
