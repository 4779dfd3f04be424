"""Vocabulary edits of a model with XLM-R's 250,002 tokens, against transformers scripts and a copy."""

import pathlib
import tempfile
from functools import partial

import transformers
from measure import (
    MEMORY_COLUMNS,
    TIME_COLUMNS,
    format_memory_cells,
    format_time_cells,
    measure_cli,
    measure_copy,
    measure_interleaved,
    measure_script,
    print_header,
    print_row,
)

import ckptsurgeon as cs

REPOSITORY = "FacebookAI/xlm-roberta-base"
LOAD = """
import torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("model")
model = transformers.AutoModel.from_pretrained("model")
"""
SAVE = """
model.save_pretrained("out")
tokenizer.save_pretrained("out")
"""
ADD_TOKENS = """
tokenizer.add_tokens(["<tool>"], special_tokens=True)
model.resize_token_embeddings(len(tokenizer))
"""
TRIM = """
import json, tokenizers
ids = list(map(int, open("ids.txt")))
pieces = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["vocab"]
tokenizer = type(tokenizer)(vocab=[tuple(pieces[token_id]) for token_id in ids])
model.set_input_embeddings(torch.nn.Embedding.from_pretrained(model.get_input_embeddings().weight[ids]))
model.config.vocab_size = len(ids)
"""
MERGE = """
other_ids = transformers.AutoTokenizer.from_pretrained("shifted").get_vocab()
other = transformers.AutoModel.from_pretrained("shifted")
rows = [other_ids[token] for token in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))]
other.get_input_embeddings().weight.data = other.get_input_embeddings().weight.data[rows]
for parameter, other_parameter in zip(model.parameters(), other.parameters()):
    parameter.data.lerp_(other_parameter.data, 0.5)
"""
CASES = {
    "add-tokens --special <tool> model": ADD_TOKENS,
    "pick config.vocab_size @ids.txt model": TRIM,
    "merge shifted model": MERGE,
}


def create_inputs(directory):
    config = transformers.AutoConfig.from_pretrained(REPOSITORY, num_hidden_layers=1)
    transformers.AutoModel.from_config(config).save_pretrained(directory / "model")
    transformers.AutoTokenizer.from_pretrained(REPOSITORY).save_pretrained(directory / "model")
    shifted = cs.open(directory / "model").pick("config.vocab_size", "0..3,1000..250001,4..999")
    shifted.save(directory / "shifted")
    ids = [*range(4), *range(5, 250_001, 5), 250_001]
    (directory / "ids.txt").write_text("\n".join(map(str, ids)))


def benchmark_vocabulary_edits(options):
    with tempfile.TemporaryDirectory(dir=options.directory) as path:
        directory = pathlib.Path(path)
        create_inputs(directory)
        print_header("250,002 tokens, 800 MB", "command", *TIME_COLUMNS, *MEMORY_COLUMNS)
        for command, script in CASES.items():
            results = measure_interleaved(
                options.repeats,
                partial(measure_cli, f"{command} -o out/", directory),
                partial(measure_script, LOAD + script + SAVE, directory),
            )
            print_row(f"`{command}`", *format_time_cells(*results), *format_memory_cells(*results))
        print(f"\nA copy takes {measure_copy('model', directory).seconds:.2f} s.")
