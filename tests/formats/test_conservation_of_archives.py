"""Conservation of the files and the values of an archive."""

import pickle
import shutil
from pathlib import Path

import pytest
from advice_parsing import capture_error_message, parse_options
from helpers import build_net, raises_surgery_error

import ckptsurgeon as cs


@pytest.mark.parametrize("has_config", [False, True])
def test_pickle_in_archive_is_omitted_only_with_advised_option(has_config):
    cs.open(build_net()).save("run/model/", config={} if has_config else None)
    Path("run/sampler.pkl").write_bytes(pickle.dumps({"offset": 7}))
    Path("run/notes.txt").write_text("text")
    checkpoint = cs.open(shutil.make_archive("input", "zip", "run"))
    message = capture_error_message(checkpoint.save, "output.pth")
    assert "sampler.pkl" in message
    assert "notes.txt" in checkpoint.save("output.pth", **parse_options(message)).text()


def test_repacked_archive_omits_no_file_and_no_value():
    cs.open(build_net()).save("run/model.safetensors")
    Path("run/sampler.pkl").write_bytes(pickle.dumps({"offset": 7}))
    checkpoint = cs.open(shutil.make_archive("input", "zip", "run"))
    assert checkpoint.cast("bf16").save("output.zip").notes == []
    with raises_surgery_error("would be lost: epoch"):
        checkpoint.set("epoch", 3).save("other.zip")
