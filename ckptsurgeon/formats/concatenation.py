"""Concatenating planned files into one, as a tar archive and a .distcp file do."""

from collections.abc import Iterable, Iterator, Mapping

from ckptsurgeon.storage.writer import Output, OutputSegment


def compute_file_size(output: Output) -> int:
    """Return the size of a planned file, including any headers after its last data segment."""
    headers = output.build_framing(dict.fromkeys(output.crc_indices, 0))
    return max([output.size, *(offset + len(content) for offset, content in headers)])


def concatenate_files(outputs: Iterable[Output]) -> Output:
    """Plan one file that contains `outputs` consecutively, without padding."""
    files = []
    size = 0
    for output in outputs:
        files.append((size, output))
        size += compute_file_size(output)
    return join_files(files)


def join_files(files: Iterable[tuple[int, Output]]) -> Output:
    """Plan one file that contains each of `files`, given as pairs of a byte offset and a planned file."""
    segments: list[OutputSegment] = []
    needs_crc: set[int] = set()
    placements = []  # for each file: its byte offset, the index of its first segment, and its plan
    size = 0
    for start, output in files:
        first_index = len(segments)
        placements.append((start, first_index, output))
        needs_crc.update(first_index + segment_index for segment_index in output.crc_indices)
        segments += [(start + offset, data) for offset, data in output.segments]
        size = max(size, start + output.size)

    def iter_headers(crcs: Mapping[int, int]) -> Iterator[tuple[int, bytes]]:
        for start, first_index, output in placements:
            file_crcs = {
                index: crcs[first_index + index] for index in output.crc_indices if first_index + index in crcs
            }
            for offset, content in output.build_framing(file_crcs):
                yield start + offset, content

    return Output(size, segments, iter_headers, needs_crc)
