"""The tokenizer class that transformers infers from a model's config."""

from collections.abc import Mapping
from typing import Any


def find_tokenizer_class_name(config: Mapping[str, Any]) -> str | None:
    """Return the class that `AutoTokenizer` uses for `config`. None if transformers is absent or lacks the model."""
    try:
        from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES
    except ImportError:
        return None
    class_name = config.get("tokenizer_class") or TOKENIZER_MAPPING_NAMES.get(str(config.get("model_type")))
    return class_name if isinstance(class_name, str) else None
