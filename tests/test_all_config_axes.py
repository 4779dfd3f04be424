"""Each axis of each text architecture of transformers: a permutation keeps the outputs, and pruning equals masking."""

import random

import pytest

import ckptsurgeon as cs

oracles = pytest.importorskip("axis_oracles")

# Fused heads, interleaved neurons with transposed experts, and experts that are modules of their own
REQUIRED_CASES = [("phi3", "heads"), ("gpt_oss", "mlp"), ("gpt_oss", "heads"), ("switch_transformers", "experts")]
CASES = [(kind, axis) for kind in oracles.list_text_model_types() for axis in oracles.AXES]
SAMPLE = {*REQUIRED_CASES, *random.Random(0).sample(CASES, 8)}

pytestmark = pytest.mark.all_architectures


@pytest.mark.parametrize(
    ("kind", "axis"), CASES, ids=["-".join([*case, "sample"] if case in SAMPLE else case) for case in CASES]
)
def test_edit_of_axis_is_correct_or_rejected(kind, axis, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # some configs fetch their backbone's
    try:
        assert oracles.judge_edits(oracles.build_template(kind), axis)
    except oracles.NotApplicableError:
        assert (kind, axis) not in REQUIRED_CASES
        pytest.skip("its config cannot express the axis, or its shrunken model does not run")
    except cs.SurgeryError as error:
        assert (kind, axis) not in REQUIRED_CASES
        pytest.xfail(str(error))
