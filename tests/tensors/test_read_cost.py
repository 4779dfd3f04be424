"""An edit reads no more than it needs, in few calls, and releases its caches."""

import errno
import tempfile
import weakref

import numpy as np
import pytest

from ckptsurgeon import SurgeryWarning
from ckptsurgeon.edits.shapes.arguments import parse_size
from ckptsurgeon.edits.shapes.pick_permute_reshape import pick_slices
from ckptsurgeon.edits.shapes.resize import resize_tensor
from ckptsurgeon.tensors import staging
from ckptsurgeon.tensors.blocks import BlockTensor
from ckptsurgeon.tensors.byte_sources import MemoryBytes, RemoteSpan
from ckptsurgeon.tensors.checksums import compute_crcs
from ckptsurgeon.tensors.dtypes import FLOAT32
from ckptsurgeon.tensors.lazy import CHUNK_ELEMENTS, StoredTensor
from ckptsurgeon.tensors.permutation import permute_lazy_tensor
from ckptsurgeon.tensors.read_cache import FullyComputedTensor
from ckptsurgeon.tensors.slicing import narrow_lazy_tensor
from ckptsurgeon.tensors.threads import map_chunks

SIZE = 16 * CHUNK_ELEMENTS
SQUARE = (2048, 2048)
WIDE = (32, SIZE // 32)


class CountingSource(MemoryBytes):
    def __init__(self, is_remote=False):
        super().__init__(np.zeros(4 * SIZE, np.uint8), "counted")
        self.reads = []
        self.is_remote = is_remote

    def read_into(self, out, offset):
        self.reads.append(out.size)
        super().read_into(out, offset)

    def get_range_span(self, offset, size):
        return RemoteSpan(self, offset, offset + size) if self.is_remote else None


@pytest.fixture
def temporary_files(monkeypatch):
    """Shrinks the memory budget so that staged copies use temporary files, and returns the list of those files."""
    files = []
    create = tempfile.TemporaryFile
    monkeypatch.setattr(staging, "_MEMORY_BUDGET_BYTES", SIZE)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: files.append(create(**options)) or files[-1])
    return files


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize(
    ("shape", "edit", "passes"),
    [
        (SQUARE, lambda data: permute_lazy_tensor(data, (1, 0)), 1),
        (WIDE, lambda data: permute_lazy_tensor(data, (1, 0)), 1),
        ((SIZE // 2, 2), lambda data: permute_lazy_tensor(data, (1, 0)), 2),
        (SQUARE, lambda data: pick_slices("w", data, [range(1), range(7, 9), range(2000, 1000, -1)], 1), 1),
        (SQUARE, lambda data: resize_tensor("w", data, parse_size(4096), 0, None), 2),
        (WIDE, lambda data: resize_tensor("w", data, parse_size(64), 0, None), 2),
        (WIDE, lambda data: narrow_lazy_tensor(data, 1, 5, 3), 1),
    ],
)
def test_edit_reads_source_in_few_passes_and_large_reads(shape, edit, passes, is_remote, temporary_files):
    source = CountingSource(is_remote)
    compute_crcs([edit(StoredTensor(FLOAT32, shape, source))])
    assert sum(source.reads) <= passes * source.size and len(source.reads) <= (50 if is_remote else 512)


def test_pick_reads_only_selected_columns_of_long_rows():
    source = CountingSource()
    compute_crcs([pick_slices("w", StoredTensor(FLOAT32, WIDE, source), [range(2), range(70_000, 70_001)], 1)])
    assert sum(source.reads) == 32 * 3 * 4


def test_shuffled_remote_rows_are_read_in_large_requests():
    source = CountingSource(is_remote=True)
    rows = np.random.default_rng(0).permutation(2048)
    compute_crcs([pick_slices("w", StoredTensor(FLOAT32, SQUARE, source), [range(row, row + 1) for row in rows], 0)])
    assert source.reads == [4 * CHUNK_ELEMENTS] * 16


def test_double_transpose_requires_no_staged_copy(temporary_files):
    compute_crcs(
        [permute_lazy_tensor(permute_lazy_tensor(StoredTensor(FLOAT32, SQUARE, CountingSource()), (1, 0)), (1, 0))]
    )
    assert temporary_files == []


def test_read_accesses_only_intersecting_blocks():
    source = CountingSource()
    accessed_ids = set()

    class TrackedTensor(StoredTensor):
        def __getattribute__(self, name):
            accessed_ids.add(id(self))
            return super().__getattribute__(name)

    data = BlockTensor(
        FLOAT32, (2, 4000), [((0, offset), TrackedTensor(FLOAT32, (2, 4), source)) for offset in range(0, 4000, 4)]
    )
    data.read(0, 1)
    accessed_ids.clear()
    data.read(5002, 5010)
    assert len(accessed_ids) == 3


def test_staged_copy_is_released_after_last_reader(temporary_files):
    first, second = (permute_lazy_tensor(StoredTensor(FLOAT32, SQUARE, CountingSource()), (1, 0)) for _ in range(2))
    halves = [first.slice_flat(start, (SIZE // 2,)) for start in (0, SIZE // 2)]
    tensors = [*halves, StoredTensor(FLOAT32, SQUARE, CountingSource()), second]

    def read_chunk(index, start, stop):
        tensors[index].read(start, stop)
        return temporary_files[0].closed if temporary_files else False

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.process_cpu_count", lambda: 1)
        was_closed = map_chunks([[data] for data in tensors], read_chunk)
    assert [set(flags) for flags in was_closed] == [{False}, {False}, {True}, {True}]
    assert [file.closed for file in temporary_files] == [True, True]


def test_staged_copy_is_released_after_error(temporary_files):
    data = permute_lazy_tensor(StoredTensor(FLOAT32, SQUARE, CountingSource()), (1, 0))
    with pytest.raises(ZeroDivisionError):
        map_chunks([[data]], lambda _, start, stop: data.read(start, stop).size / 0)
    assert [file.closed for file in temporary_files] == [True]


def test_fully_computed_tensor_is_computed_once_and_released():
    references = []

    def compute_values():
        values = np.zeros(SQUARE, np.float32)
        references.append(weakref.ref(values))
        return values

    data = narrow_lazy_tensor(FullyComputedTensor(FLOAT32, SQUARE, [], compute_values), 1, 0, 2000)
    compute_crcs([data])
    assert [values() for values in references] == [None]


def test_staging_falls_back_to_memory_if_disk_is_full(temporary_files, monkeypatch):
    def raise_disk_full(**options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", raise_disk_full)
    values = np.arange(SIZE, dtype=np.float32).reshape(SQUARE)
    data = permute_lazy_tensor(StoredTensor(FLOAT32, SQUARE, MemoryBytes(values.tobytes(), "values")), (1, 0))
    with pytest.warns(SurgeryWarning, match="No space left.*TMPDIR"):
        assert np.array_equal(data.read_block((5, 0), (100, 2048)), values.T[5:105])
