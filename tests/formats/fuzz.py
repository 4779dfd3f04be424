"""Fuzzes the parsers: python tests/formats/fuzz.py OUTPUT_DIRECTORY SECONDS [CHECKPOINT...]

Each input is a checkpoint in which a few bytes, or a few objects of a pickle, are mutated. An input that reaches a new
branch is mutated further. Every input must give a result or a SurgeryError within 10 seconds. Any other is saved in
OUTPUT_DIRECTORY, once for each source line that raised.
"""

import io
import pathlib
import random
import re
import resource
import signal
import sys
import tarfile
import time
import traceback
import zipfile
from contextlib import suppress
from functools import partial

import ckptsurgeon as cs
from ckptsurgeon.api.checkpoint import Checkpoint
from ckptsurgeon.contents.pickle_nodes import Instance, iter_reachable_nodes, list_child_nodes
from ckptsurgeon.formats import safetensors
from ckptsurgeon.formats.distributed import dcp_writer
from ckptsurgeon.formats.format import SaveRequest, detect_format
from ckptsurgeon.formats.pickles.nesting import PickleGraph
from ckptsurgeon.formats.pickles.reader import PickleReader
from ckptsurgeon.formats.pickles.writer import dump_nodes
from ckptsurgeon.formats.table import FORMATS
from ckptsurgeon.formats.torch import zip_file
from ckptsurgeon.storage.location import Location
from ckptsurgeon.tensors.byte_sources import MemoryBytes

FIXTURES = pathlib.Path(__file__).parents[2] / "fixtures"
NUMBERS = [0, 1, 2, 3, 7, -1, -2, 255, 10**6, 1 << 31, 1 << 40, 1 << 62]
EDGE_VALUES = [*NUMBERS, None, True, 0.5, "", "a.b", b"x", (), (0,), (1 << 40, 1 << 10), [], [[]], {}, {0: 0}]


def read_files(path):
    """Return the contents of the files in the directory `path`, by name. A single file has the empty name."""
    path = pathlib.Path(path)
    if path.is_file():
        return {"": path.read_bytes()}
    files = [file for file in sorted(path.rglob("*")) if file.is_file()]
    return {file.relative_to(path).as_posix(): file.read_bytes() for file in files}


def iter_archives(files):
    for compression in ("", "gz"):
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
            for name, content in files.items():
                header = tarfile.TarInfo(name)
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))
        yield {"": buffer.getvalue()}
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", method) as archive:
            for name, content in files.items():
                archive.writestr(zipfile.ZipInfo(name), content, method)
        yield {"": buffer.getvalue()}


def build_default_seeds():
    names = ("nested.pth", "module.pth", "legacy.pth", "flat.safetensors")
    files = {name: read_files(FIXTURES / name) for name in names}
    members = {"a/flat.safetensors": files["flat.safetensors"][""], f"{'b' * 120}.pth": files["nested.pth"][""]}
    zero_directories = sorted((FIXTURES / "zero").glob("*ranks"))
    return [*files.values(), *iter_archives(members), *map(read_files, zero_directories)]


def mutate_bytes(content, rng):
    content = bytearray(content)
    header_offsets = [match.start() for match in re.finditer(rb"PK[\x01-\x07]|ustar", content)]
    for _ in range(rng.choice([1, 1, 2, 4])):
        if header_offsets and rng.random() < 0.5:
            offset = max(0, rng.choice(header_offsets) + rng.randrange(-257, 64))
        else:
            offset = rng.randrange(len(content) + 1)
        number = (rng.choice(NUMBERS) % (1 << 64)).to_bytes(8, "little")[: rng.choice([1, 2, 4, 8])]
        random_byte = rng.randbytes(1)
        copy_offset = rng.randrange(offset + 1)
        replacement = rng.choice([random_byte, number, b"7", content[copy_offset : copy_offset + 9]])
        replaced_size = rng.choice([len(replacement)] * 8 + [0, len(content)])
        content[offset : offset + replaced_size] = replacement
    repair_tar_checksums(content)
    return bytes(content)


def repair_tar_checksums(content):
    """Recompute the header checksums in the tar file `content`, so that mutations reach the code after that check."""
    for match in re.finditer(b"ustar", bytes(content)):
        start = match.start() - 257
        header = content[start : start + 512]
        if start % 512 == 0 and len(header) == 512:
            content[start + 148 : start + 156] = b"%06o\0 " % (sum(header) - sum(header[148:156]) + 8 * 32)


def mutate_objects(content, rng):
    source = MemoryBytes(content, "input")
    is_zip = content.startswith(b"PK")
    root = zip_file.read_root_node(source) if is_zip else PickleReader(source).load()
    nodes = list(iter_reachable_nodes(root, {})) or [root]
    mutated_nodes = rng.choices(nodes, k=rng.choice([1, 1, 2]))
    replacements = {id(node): mutate_node(node, nodes, rng) for node in mutated_nodes}
    if not is_zip:
        return dump_nodes(root, 4, replacements, lambda node: None)
    output = zip_file.plan_graph(PickleGraph(root, replacements))
    segments = [(offset, data.to_array().tobytes()) for offset, data in output.segments]
    segments += output.build_framing({})
    return b"".join(segment for _, segment in sorted(segments))


def mutate_node(node, all_nodes, rng):
    value = rng.choice([rng.choice(EDGE_VALUES), rng.choice(NUMBERS[:5]), rng.choice(all_nodes)])
    if isinstance(node, (list, tuple)) and node:
        index = rng.randrange(len(node))
        new_items = rng.choice([[value], [value], [], [node[index]] * 2])
        return type(node)([*node[:index], *new_items, *node[index + 1 :]])
    if isinstance(node, dict) and node:
        return {**node, rng.choice(list(node)): value}
    if isinstance(node, Instance) and rng.random() < 0.5:
        return rng.choice(list_child_nodes(node))
    return value


def mutate_files(files, rng):
    files = dict(files)
    name = rng.choice(list(files))
    if len(files) > 1 and rng.random() < 0.05:
        del files[name]
        return files
    if rng.random() < 0.7:
        with suppress(Exception):  # the file is not a pickle, or the mutated pickle cannot be written
            return files | {name: mutate_objects(files[name], rng)}
    return files | {name: mutate_bytes(files[name], rng)}


def exercise_checkpoint(files):
    """Open `files` and run the read and save paths on them. Returns whether they could be opened."""
    openers = {name: partial(MemoryBytes, content, "input") for name, content in files.items()}
    location = Location("input", openers[""]()) if "" in files else Location("input", files=openers)
    try:
        index = detect_format(location, FORMATS).read(location)
    except cs.SurgeryError:
        return False
    checkpoint = Checkpoint(index)
    jobs = [
        lambda: str(checkpoint.inspect(stats=True)),
        checkpoint.check,
        lambda: zip_file.plan_file(index),
        lambda: zip_file.plan_file(checkpoint.drop("re:^[0-9e]")._index),
        lambda: safetensors.plan_file(index),
        lambda: dcp_writer.plan_directory(dcp_writer.remove_config(index), SaveRequest("absent")),
    ]
    if index.nbytes < 1 << 20 and len(index.entries) < 10_000:
        for job in jobs:
            with suppress(cs.SurgeryError):
                job()
    return True


def start_branch_coverage():
    """Return a list to which an item is appended when a branch is taken for the first time."""
    monitoring = sys.monitoring
    branches = []

    def record_branch(*location):
        branches.append(location)
        return monitoring.DISABLE

    monitoring.use_tool_id(monitoring.COVERAGE_ID, "fuzz")
    for event in (monitoring.events.BRANCH_LEFT, monitoring.events.BRANCH_RIGHT):
        monitoring.register_callback(monitoring.COVERAGE_ID, event, record_branch)
    monitoring.set_events(monitoring.COVERAGE_ID, monitoring.events.BRANCH_LEFT | monitoring.events.BRANCH_RIGHT)
    return branches


def save_finding(error, files, output_directory):
    frame = [frame for frame in traceback.extract_tb(error.__traceback__) if "ckptsurgeon/" in frame.filename][-1]
    directory = output_directory / f"{type(error).__name__}-{pathlib.Path(frame.filename).stem}-{frame.lineno}"
    if directory.exists():
        return
    for name, content in files.items():
        path = directory / "input" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    (directory / "error.txt").write_text(traceback.format_exc(-6))


def run_fuzzer(seeds, output_directory, seconds):
    branches = start_branch_coverage()
    rng = random.Random()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    corpora = [[seed] for seed in seeds]  # each seed, followed by its mutations that reached a new branch
    deadline = time.monotonic() + seconds
    run_count = 0
    opened_count = 0
    while time.monotonic() < deadline:
        run_count += 1
        corpus = rng.choice(corpora)
        files = mutate_files(rng.choice([corpus[0], rng.choice(corpus)]), rng)
        old_branch_count = len(branches)
        try:
            signal.alarm(10)
            opened_count += exercise_checkpoint(files)
        except (Exception, KeyboardInterrupt) as error:
            save_finding(error, files, output_directory)
        finally:
            signal.alarm(0)
        if len(branches) > old_branch_count:
            corpus.append(files)
    finding_count = len(list(output_directory.glob("*")))
    return f"{run_count:,} inputs, of which {opened_count:,} opened; {finding_count:,} findings"


if __name__ == "__main__":
    seed_files = [read_files(path) for path in sys.argv[3:]] or build_default_seeds()
    print(run_fuzzer(seed_files, pathlib.Path(sys.argv[1]), float(sys.argv[2])))
