"""The file names that the Hugging Face libraries use in a directory, and which of the files they load."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.libraries.peft_api import ADAPTER_CONFIG
from ckptsurgeon.storage.location import DirectoryFiles

CONFIG_FILE = "config.json"
WEIGHTS_FILE_KEY = "transformers_weights"  # the key with which a config names the file that transformers loads
# The file that one rank writes with torch's `HuggingFaceStorageWriter(save_distributed=True)`
RANK_SHARD = re.compile(r"shard-(?P<rank>[0-9]{1,9})-model-[0-9]+-of-[0-9]+\.safetensors")
_MAX_LISTED_NAMES = 4  # the number of file names that an error message shows
_STANDARD_WEIGHTS_FILES = (  # in the order in which transformers prefers them
    "model.safetensors", "pytorch_model.bin", "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin",
    "adapter_model.safetensors", "adapter_model.bin",
)  # fmt: skip
_STEMS = "|".join(dict.fromkeys(name.partition(".")[0] for name in _STANDARD_WEIGHTS_FILES))
_VARIANT = r"(?P<variant>(?![\w-]*-of-[0-9])[\w-]+)"
_NAME_PATTERNS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rf"(?P<stem>.+)\.(?P<suffix>safetensors|bin)\.{_VARIANT}\.index\.json",  # from diffusers before 0.31
        rf"(?P<stem>.+)\.(?P<suffix>\w+)\.index(?:\.{_VARIANT})?\.json",
        rf"(?P<stem>{_STEMS})\.{_VARIANT}\.(?P<suffix>safetensors|bin)",
        r"(?P<stem>.*?)(?:\.(?P<suffix>\w+))?",
    )
]
_UNLABELLED_SHARD = re.compile(
    r"consolidated\.0*[1-9][0-9]*\.pth|[^/]*(?:mp|tp|pp)_rank_0*[1-9][0-9]*(?:_[0-9]+|_pp_rank_[0-9]+)?/.*"
    r"|[^/]*(?:mp_rank_0*[1-9][0-9]*_(?:model|optim)_states\.pt|mp_rank_00_0*[1-9][0-9]*/.*)"
)
_WEIGHTS_FILE = re.compile(
    r"(?P<stem>(?:(?:diffusion_)?pytorch_|adapter_|tf_|flax_|rust_)?model)(?:\.(?:fp16|bf16|fp32)|-[0-9]+-of-[0-9]+)*"
    r"\.(?:safetensors|bin|h5|msgpack|ot|onnx)(?:(?:\.\w+)?\.index(?:\.\w+)?\.json)?"
)


_OPTIMIZER_FILE = re.compile(r"optimizer(_[0-9]+)?\.(pt|bin)")
_SHARDED_STATE = re.compile(
    r"(global_step|pytorch_model_fsdp_|optimizer_)[0-9]+/.*|pytorch_model(_[0-9]+)?/.*_states\.pt|.*optim_states\.pt"
    r"|pytorch_model_fsdp\w*\.bin|rank[0-9]+-of-[0-9]+-optimizer\.pt"
)
_OTHER_TRAINING_FILE = re.compile(
    r"(scheduler|sampler|dl_state_dict)(_[0-9]+)?\.(pt|bin)|scaler\.pt|rng_state(_[0-9]+)?\.pth|trainer_state\.json"
    r"|(random_states|custom_checkpoint)_[0-9]+\.pkl|training_args\.bin|latest|zero_to_(fp32|torch)\.py"
)


class WeightsName(NamedTuple):
    """The components of the file names of one model. A variant is an alternative set of weights, such as "fp16"."""

    stem: str
    variant: str
    suffix: str

    @classmethod
    def from_file_name(cls, name: str) -> WeightsName:
        """Parse the `name` of a single weights file, or of an index of shards."""
        matches = (pattern.fullmatch(name) for pattern in _NAME_PATTERNS)
        fields = next(filter(None, matches)).groupdict("")
        return cls(fields["stem"], fields.get("variant", ""), fields["suffix"])

    @property
    def _stem_with_variant(self) -> str:
        return f"{self.stem}.{self.variant}" if self.variant else self.stem

    @property
    def single_file(self) -> str:
        return f"{self._stem_with_variant}.{self.suffix}"

    @property
    def shard_index(self) -> str:
        variant = f".{self.variant}" if self.variant else ""
        return f"{self.stem}.{self.suffix}.index{variant}.json"

    def get_shard_name(self, number: int, count: int) -> str:
        return f"{self._stem_with_variant}-{number:05}-of-{count:05}.{self.suffix}"

    def matches_file_name(self, name: str) -> bool:
        """Whether a loader could mistake the file `name` for one of the files of these weights."""
        shard = rf"{re.escape(self._stem_with_variant)}-[0-9]+-of-[0-9]+\.{re.escape(self.suffix)}"
        return name in (self.single_file, self.shard_index) or re.fullmatch(shard, name) is not None


def is_shard_index(name: str) -> bool:
    return re.search(r"\.index(\.[\w-]+)?\.json$", name) is not None


def find_loadable_weights(names: Iterable[str]) -> dict[str, str]:
    """Return, for each variant among `names`, the weights file or shard index that a library would load."""
    candidates = []
    for name in names:
        if "model" not in name or "/" in name:
            continue
        parsed_name = WeightsName.from_file_name(name)
        plain_name = parsed_name._replace(variant="").single_file
        if plain_name in _STANDARD_WEIGHTS_FILES:
            candidates.append(
                (_STANDARD_WEIGHTS_FILES.index(plain_name), is_shard_index(name), parsed_name.variant, name)
            )
    # The most preferred file of each variant comes last, and overrides the others.
    return {variant: name for _, _, variant, name in sorted(candidates, reverse=True)}


def has_weights_files(names: Collection[str]) -> bool:
    """Whether a directory with the files `names` has weights in a layout of the Hugging Face libraries."""
    top_level_names = [name for name in names if "/" not in name]
    return bool(find_loadable_weights(top_level_names)) or any(
        is_shard_index(name) or name.endswith(".safetensors") or name in ("model_index.json", "modules.json")
        for name in top_level_names
    )


def validate_no_unlabelled_shards(names: Iterable[str], label: str) -> None:
    """Raise for model-parallel shards, which do not record the dimension along which each tensor was split."""
    shards = [name for name in names if _UNLABELLED_SHARD.fullmatch(name)]
    if shards:
        raise build_unlabelled_shards_error(shards, label)


def build_unlabelled_shards_error(names: Sequence[str], label: str) -> SurgeryError:
    return SurgeryError(
        f"{label} contains shards, such as {escape_control_characters(names[-1])}, "
        "that do not record how each tensor was split. "
        "Only the model's code defines the dimension along which to join them.",
        "Join them with the converter of the program that saved them. A single file can be opened directly.",
    )


def is_optimizer_file(name: str) -> bool:
    """Whether `name` is a file in which Trainer or accelerate save an optimizer's `state_dict`."""
    return _OPTIMIZER_FILE.fullmatch(name) is not None


def is_sharded_state_file(name: str) -> bool:
    """Whether `name` is a file of DeepSpeed's or FSDP's training state, which contains a copy of the weights."""
    return _SHARDED_STATE.fullmatch(name) is not None


def is_training_file(name: str) -> bool:
    """Whether the file `name` is needed only to resume training."""
    return is_optimizer_file(name) or is_sharded_state_file(name) or _OTHER_TRAINING_FILE.fullmatch(name) is not None


def get_weights_family(name: str) -> str | None:
    """Return the family of the weights file `name`: "model", "adapter_model", ... None for any other file.

    Files of one family contain the same weights, in different formats or shards. An adapter is a separate family.
    """
    match = _WEIGHTS_FILE.fullmatch(name)
    if match is None:
        return None
    return match["stem"] if match["stem"].startswith(("adapter", "diffusion")) else "model"


def find_main_file(files: DirectoryFiles, label: str, suffixes: tuple[str, ...], variant: str) -> str:
    """Return the file in `files` that a library would open first: a weights file or a shard index.

    It is the file of `variant` if there is one, else the one without a variant, else that of the only variant.

    Args:
        suffixes: The suffixes of the files to consider if no file has a standard name.
    """
    files_by_variant = find_loadable_weights(files)
    main_file = files_by_variant.get(variant) or files_by_variant.get("")
    if main_file:
        return main_file
    if not files_by_variant:
        return _find_nonstandard_main_file(files, label, suffixes)
    # `pytorch_model.old.bin` is not a variant of a `weights.safetensors` in the same directory.
    other_weights = [
        name for name in files if name.endswith(".safetensors") and "/" not in name and not re.match(_STEMS, name)
    ]
    candidates = sorted([*files_by_variant.values(), *other_weights])
    if len(candidates) > 1:
        raise SurgeryError(
            f"{label} contains several variants of its weights.",
            f"Pass one of its files: {', '.join(map(escape_control_characters, candidates[:_MAX_LISTED_NAMES]))}",
        )
    return candidates[0]


def _find_nonstandard_main_file(files: DirectoryFiles, label: str, suffixes: tuple[str, ...]) -> str:
    """Return the only top-level shard index in `files`, or else the only top-level safetensors file."""
    candidates = [name for name in files if is_shard_index(name) and "/" not in name]
    if not candidates:
        candidates = [name for name in files if name.endswith(suffixes)]
        _validate_no_unindexed_shards(candidates, label)
    candidates = [name for name in candidates if "/" not in name and not is_training_file(name)] or candidates
    if len(candidates) == 1 and "/" not in candidates[0] and candidates[0].endswith((".json", ".safetensors")):
        return candidates[0]
    validate_no_unlabelled_shards(files, label)
    candidates = candidates or sorted(name for name in files if name.endswith(".gguf"))
    hint = f"Pass one of its files: {format_truncated_name_list(candidates)}" if candidates else "Check the path."
    raise SurgeryError(
        f"{label} is a directory without model.safetensors, pytorch_model.bin or an index of shards.", hint
    )


def _validate_no_unindexed_shards(names: Iterable[str], label: str) -> None:
    shard_names = [name for name in names if re.search(r"-[0-9]+-of-[0-9]+\.", name) and "/" not in name]
    if shard_names:
        raise SurgeryError(
            f"{label} has shards, but not the index that lists them (model.safetensors.index.json). "
            f"The first shard is {escape_control_characters(shard_names[0])}.",
            "Download or copy the index into the directory.",
        )


def format_truncated_name_list(names: Sequence[str]) -> str:
    """Format the first `_MAX_LISTED_NAMES` of `names` for an error message."""
    text = ", ".join(map(escape_control_characters, names[:_MAX_LISTED_NAMES]))
    return f"{text}, ..." if len(names) > _MAX_LISTED_NAMES else text


def find_adapter_files(names: Collection[str]) -> list[str]:
    """Return the files in `names` of the adapter that transformers would apply: its weights, then its config."""
    weights = [name for name in ("adapter_model.safetensors", "adapter_model.bin") if name in names]
    return [*weights, ADAPTER_CONFIG] if weights and ADAPTER_CONFIG in names else []
