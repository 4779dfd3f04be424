import importlib
import pathlib
import re
from collections import defaultdict

import pytest

from ckptsurgeon.libraries import transformers_float32

transformers = pytest.importorskip("transformers")


def test_float32_patterns_match_transformers():
    declared = defaultdict(set)
    for path in pathlib.Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        if re.search(r"_keep_in_fp32_modules(_strict)? = [\[{(](?![\]})])", path.read_text("utf-8")):
            module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            for model_class in vars(module).values():
                if getattr(model_class, "__module__", None) == module.__name__ and getattr(
                    model_class, "config_class", None
                ):
                    strict = model_class._keep_in_fp32_modules_strict or ()
                    model_type = model_class.config_class.model_type
                    declared[model_type, "bfloat16"].update(strict)
                    declared[model_type, "float16"].update(strict, model_class._keep_in_fp32_modules or ())
    assert declared["t5", "float16"] == {"wo"}
    assert {key: transformers_float32.get_float32_patterns(*key) for key in declared} == declared
