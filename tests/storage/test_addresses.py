"""Parsing addresses, using them in output templates, and redacting their credentials."""

import base64
import os
import pathlib
import traceback

import pytest
import torch
from helpers import build_net, raises_surgery_error, read_directory_files, run_python

import ckptsurgeon as cs
from ckptsurgeon.errors import redact_credentials
from ckptsurgeon.storage.paths import get_parent_address, redact_address

REDACTED_ADDRESSES = {
    "https://me:SECRET@host:8080/a.pth": "https://***@host:8080/a.pth",
    "https://SECRET@host/a.pth": "https://***@host/a.pth",
    "https://me:SE@CRET@host/a@b.pth": "https://***@host/a@b.pth",
    "https://me:SECRET@host/a.pth?by=a@b&sig=SECRET": "https://***@host/a.pth",
    "https://host:8080/a.pth?by=a@b&sig=SECRET": "https://host:8080/a.pth",
    "https://host/a.pth#token=SECRET": "https://host/a.pth",
    "s3://KEY:SE/CR?ET@bucket/a.pth": "s3://***@bucket/a.pth",
    "hf://me:SECRET@org/repo": "hf://***@org/repo",
    "zip://a.pth::https://me:SECRET@host/a.zip?SECRET": "zip://a.pth::https://***@host/a.zip",
    "simplecache::sftp://me:SECRET@host/a.pth": "simplecache::sftp://***@host/a.pth",
}
ADDRESSES_WITHOUT_CREDENTIALS = [
    "hf://org/repo@refs/pr/1",
    "hf://gpt2@main",
    "s3://b/run#3/a@b.pth",
    "http://[::1]:80/a@b",
    "what?.pth",
]


@pytest.mark.parametrize(
    ("address", "expected"),
    [*REDACTED_ADDRESSES.items(), *zip(ADDRESSES_WITHOUT_CREDENTIALS, ADDRESSES_WITHOUT_CREDENTIALS, strict=True)],
)
def test_address_credentials_are_redacted(address, expected):
    assert redact_address(address) == expected
    assert redact_credentials(f"Cannot read '{address}': no.") == f"Cannot read '{expected}': no."


def test_parent_address_preserves_credentials():
    assert get_parent_address("sftp://me:a.json@host/a.json/a.json") == "sftp://me:a.json@host/a.json/"
    assert get_parent_address("zip://in/a.json::https://host/a.zip?x=1") == "zip://in/::https://host/a.zip?x=1"


@pytest.fixture
def signed_url(web):
    """An address that works only with its password and its signature."""
    torch.save(build_net().state_dict(), "a.pth")
    login = "Basic " + base64.b64encode(b"me:SECRET").decode()
    web.faults.append(
        lambda request: (
            (request.headers["Authorization"] != login or "sig=SECRET" not in request.path) and request.send_status(403)
        )
    )
    return web.address.replace("://", "://me:SECRET@") + "/a.pth?sig=SECRET&x=a.b/c"


@pytest.mark.parametrize(
    ("command_line", "code"),
    [
        ("inspect URL", 0),
        ("inspect URL --json", 0),
        ("check URL URL --json", 0),
        ("diff URL URL", 0),
        ("diff URL URL --json", 0),
        ("match URL URL", 0),
        ("copy URL URL -o out.pth --json", 0),
        ("average URL URL -o out.pth", 0),
        ("convert URL -o a.pth --skip-existing", 0),
        ("keep {head,tail} URL -o out.pth", 0),
        ("snapshot first URL --store store", 0),
        ("drop nothing URL -o out.pth --json", 1),
        ("convert a.pth -o URL --json", 1),
        ("snapshot first a.pth --store URL", 1),
        ("snapshots URL --json", 1),
        ("convert a.pth -o out/ --config URL", 1),
        ("diff a.pth a.pth --plot URL", 2),
        ("convert URL --in-place", 2),
        ("convert URL URL -o {name}", 2),
        ("drop URL head -o out.pth", 2),
        ("cast URL a.pth -o out.pth", 2),
        ("diff a.pth a.pth URL", 2),
        ("apply -f URL a.pth -o out.pth", 2),
        ("apply -e 'cast bf16 URL' a.pth -o out.pth", 2),
        ("URL", 2),
    ],
)
def test_commands_do_not_print_or_store_credentials(signed_url, run, command_line, code):
    assert "SECRET" not in run(command_line.replace("URL", signed_url), code=code).output
    assert [name for name, content in read_directory_files().items() if b"SECRET" in content or ":" in name] == []


def test_tracebacks_omit_credentials(signed_url, web, bucket):
    signed_path = "/a.pth?sig=SECRET"
    web.faults.insert(0, lambda request: request.path == "/moved" and request.send_status(302, Location=signed_path))
    for address in (
        signed_url.replace("me:", "you:"),
        signed_url.replace("a.pth", "b.pth"),
        f"zip://a.pth::{signed_url}",
        f"{web.address}/moved",
        "http://me:SECRET@127.0.0.1:1/a.pth?sig=SECRET",
        "http://me:SECRET/x@127.0.0.1:1/a.pth",
        bucket.address.replace("://", "://KEY:SECRET/SECRET@") + "/a.pth",
        "hf://me:SECRET@org/repo",
        "s4://me:SECRET@bucket/a.pth",
    ):
        with pytest.raises(cs.SurgeryError) as caught:
            cs.open(address)
        assert "SECRET" not in "".join(traceback.format_exception(caught.value))
    assert "SECRET" not in repr(cs.open(signed_url))


def test_template_fields_ignore_credentials_and_query(signed_url, run):
    run(f"convert {signed_url} -o out/{{stem}}.safetensors")
    run(f"convert {signed_url} -o out/{{name}}")
    assert sorted(read_directory_files("out")) == ["a.pth", "a.safetensors"]


def test_templates_distinguish_remote_inputs(bucket, run):
    paths = ["runs/a/last.ckpt", "runs/b/last.ckpt", "runs/b/phi-3.mini"]
    for path in paths:
        cs.open(build_net()).save(path)
    run(f"convert {' '.join(map(bucket.upload_path, paths))} -o out/{{dir}}/{{stem}}.pth")
    assert sorted(read_directory_files("out")) == ["a/last.pth", "b/last.pth", "b/phi-3.mini.pth"]


def test_file_url_is_treated_as_local_path(run, tmp_path):
    cs.open(build_net()).save((tmp_path / "a b").as_uri() + "/")
    run(f"drop head {(tmp_path / 'a b').as_uri()} --in-place")
    assert os.listdir() == ["a b"]
    assert "head.bias" not in cs.open("a b")
    with raises_surgery_error("needs an absolute path"):
        cs.open("file://relative/a.pth")


def test_remote_address_does_not_create_local_directory():
    with raises_surgery_error("as a string"):
        cs.open(build_net()).save(pathlib.Path("s3://bucket/a.pth"))
    with raises_surgery_error("must be local"):
        cs.SnapshotManager(build_net(), store="s3://bucket/store")
    assert os.listdir() == []


def test_local_command_imports_no_remote_driver():
    torch.save({"w": torch.ones(1)}, "a.pth")
    code = "import sys; from ckptsurgeon.cli import main; main('convert a.pth -o b.pth'.split(), standalone_mode=False)"
    modules = run_python("-c", f"{code}; print(*sys.modules)").split()
    assert not {"fsspec", "huggingface_hub", "urllib.request", "ckptsurgeon.storage.remote"}.intersection(modules)
