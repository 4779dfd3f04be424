"""Remote addresses: bytes fetched, requests and peak memory, against moto's S3 server on loopback.

moto reads a whole object for each range, so times would say nothing about S3, and none are given.
"""

import contextlib
import os
import pathlib
import sys
import tempfile
import warnings
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
from measure import format_megabytes, measure_cli, print_header, print_row
from safetensors.torch import save_file

import ckptsurgeon as cs

sys.path.append(str(pathlib.Path(__file__).parent.parent / "tests"))
lazy from servers import Bucket, S3Server, sum_response_bytes

FORMATS = {
    "safetensors": ("a.safetensors", save_file),
    ".pth": ("a.pth", torch.save),
    ".pth before 1.6": ("old.pth", lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False)),
    "shards": ("shards", lambda state, path: cs.open(state).save(f"{path}/", shard_size="10MB")),
    "DCP": ("dcp", lambda state, path: dcp.save(state, checkpoint_id=path, no_dist=True)),
}


def build_encoder_state(layer_count, width):
    stack = torch.nn.ModuleList(torch.nn.TransformerEncoderLayer(width, 4, 4 * width) for _ in range(layer_count))
    return dict(stack.state_dict(prefix="layers."))


def upload_checkpoint(bucket, state, name, save, directory):
    with contextlib.chdir(tempfile.mkdtemp(dir=directory)), warnings.catch_warnings(action="ignore"):
        save(state, name)
        return bucket.upload_path(name)


def measure_traffic(bucket, command_line, directory):
    """Return the bytes that the server sent for a command, the request count, and the command's peak memory."""
    bucket.server.requests.clear()
    peak_bytes = measure_cli(command_line, directory).peak_bytes
    return sum_response_bytes(bucket.server.requests), len(bucket.server.requests), peak_bytes


def benchmark_one_layer(bucket, directory):
    state = build_encoder_state(12, 384)
    layer_bytes = sum(tensor.nbytes for name, tensor in state.items() if name.startswith("layers.3."))
    title = f"One layer of 12 from S3: {layer_bytes:,} bytes. The ratio is (fetched - header) / layer"
    print_header(title, "format", "header", "fetched", "ratio", "requests", "peak memory")
    for format_name, (name, save) in FORMATS.items():
        address = upload_checkpoint(bucket, state, name, save, directory)
        header_bytes, _, _ = measure_traffic(bucket, f"inspect {address}", directory)
        fetched_bytes, request_count, peak_bytes = measure_traffic(
            bucket, f"keep layers.3 {address} -o out.safetensors", directory
        )
        ratio = (fetched_bytes - header_bytes) / layer_bytes
        print_row(
            format_name,
            f"{header_bytes:,}",
            f"{fetched_bytes:,}",
            f"{ratio:.3f}",
            request_count,
            format_megabytes(peak_bytes),
        )


def benchmark_small_tensors(bucket, directory):
    state = build_encoder_state(42, 32)
    print_header(f"All of {len(state)} small tensors from S3", "format", "requests")
    for format_name, (name, save) in FORMATS.items():
        address = upload_checkpoint(bucket, state, f"small-{name}", save, directory)
        print_row(format_name, measure_traffic(bucket, f"convert {address} -o out.safetensors", directory)[1])


def benchmark_whole_model(bucket, directory):
    state = build_encoder_state(40, 512)
    address = upload_checkpoint(bucket, state, "whole", FORMATS["shards"][1], directory)
    title = f"A whole model of {format_megabytes(sum(tensor.nbytes for tensor in state.values()))} in shards"
    print_header(title, "command", "fetched", "requests", "peak memory")
    for name, command_line in {
        "`inspect`": f"inspect {address}",
        "`convert` to a local file": f"convert {address} -o out.safetensors",
        "`cast bf16` to S3": f"cast bf16 {address} -o {bucket.address}/out.safetensors",
        "`convert` to a .pth on S3": f"convert {address} -o {bucket.address}/out.pth",
    }.items():
        fetched_bytes, request_count, peak_bytes = measure_traffic(bucket, command_line, directory)
        print_row(name, format_megabytes(fetched_bytes), request_count, format_megabytes(peak_bytes))


def benchmark_remote_files(options):
    server = S3Server()
    with (
        tempfile.TemporaryDirectory(dir=options.directory) as directory,
        mock.patch.dict(os.environ, server.environment),
    ):
        bucket = Bucket(server, "benchmark")
        for benchmark in (benchmark_one_layer, benchmark_small_tensors, benchmark_whole_model):
            if options.only in benchmark.__name__:
                benchmark(bucket, directory)
    server.close()
