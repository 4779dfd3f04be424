"""Every command on three kinds of checkpoint, from Python and from the shell, against a plain copy."""

import contextlib
import os
import pathlib
import shlex
import shutil
from collections import defaultdict
from functools import partial
from operator import methodcaller

import models
import torch
from measure import (
    format_duration,
    measure_call,
    measure_cli,
    measure_copy,
    measure_interleaved,
    print_header,
    print_row,
)

import ckptsurgeon as cs

CHECKPOINTS = {  # name -> the factory, whether the file has Adam's state, its list of layers, and a matrix in a layer
    "RL network, Adam": (models.build_rl_network, True, "model", "model.2.weight"),
    "BERT-base, Adam": (
        models.build_bert,
        True,
        "model.encoder.layer",
        "model.encoder.layer.{i}.intermediate.dense.weight",
    ),
    "Llama 0.9B, bf16": (models.build_llama, False, "model.model.layers", "model.model.layers.{i}.mlp.up_proj.weight"),
}
READ_CASES = {
    "inspect": lambda checkpoint: str(checkpoint.inspect()),
    "inspect --stats": lambda checkpoint: str(checkpoint.inspect(stats=True)),
    "check": lambda checkpoint: checkpoint.check(),
    "diff b.pth": lambda checkpoint: str(cs.diff("b.pth", checkpoint)),
    "match b.pth": lambda checkpoint: cs.open("b.pth").match(checkpoint),
}
EDITS_THAT_ADD_WEIGHTS = ("duplicate", "insert")  # without a config, their index in the optimizer is unknown


def get_edit_cases(layers, matrix):
    """Return, for each edit, its arguments in the shell (None if it has no command) and the equivalent call."""
    first_matrix = matrix.format(i=0)
    all_matrices = matrix.format(i="*")
    positional_arguments = {
        "convert": (),
        "keep": (layers,),
        "drop": (all_matrices,),
        "extract": ("model",),
        "nest": ("run",),
        "rename": ("model", "net"),
        "set": ("epoch", 3),
        "layers": (layers, "0,2,2,4"),
        "renumber": (layers,),
        "duplicate": (first_matrix, f"{first_matrix}_copy"),
        "cast": ("fp16",),
        "scale": ("model", 0.5),
        "merge": ("b.pth",),
        "average": ("b.pth",),
        "pick": (all_matrices, "0,5..99"),
        "resize": (all_matrices, 8000),
        "permute": (all_matrices, "1,0"),
        "reshape": (all_matrices, "8,-1"),
        "split": (matrix, matrix + "_{a,b}"),
    }
    cases = {name: (arguments, methodcaller(name, *arguments)) for name, arguments in positional_arguments.items()}
    return cases | {
        "copy": (("b.pth", "--only", "model"), methodcaller("copy_from", "b.pth", only="model")),
        "reinit": (("--init", all_matrices, "normal"), methodcaller("reinit", init={all_matrices: "normal"})),
        "map": (None, methodcaller("map", all_matrices, torch.tanh)),
        "insert": (None, methodcaller("insert", "counts", torch.ones(9))),
    }


def save_edit(edit, optimizer_policy, checkpoint):
    edit(checkpoint).save("out.pth", optimizer=optimizer_policy)


def iter_cases(layers, matrix):
    """Yield a label, a command line or None, and a function of the opened checkpoint."""
    for command, read in READ_CASES.items():
        yield command, f"{command} a.pth", read
    for command, (arguments, edit) in get_edit_cases(layers, matrix).items():
        optimizer_policy = "keep" if command in EDITS_THAT_ADD_WEIGHTS else "follow"
        command_line = None
        if arguments is not None:
            command_line = (
                f"{command} {shlex.join(map(str, arguments))} a.pth -o out.pth --optimizer {optimizer_policy}"
            )
        yield command, command_line, partial(save_edit, edit, optimizer_policy)


def measure_api(function, directory):
    """The output is deleted outside the timing, since freeing a file's blocks takes as long as writing them."""
    with contextlib.chdir(directory):
        result = measure_call(lambda: function(cs.open("a.pth")), collect_garbage=False)
        pathlib.Path("out.pth").unlink(missing_ok=True)
    os.sync()
    return result


def save_inputs(model, has_adam, directory):
    directory.mkdir()
    for file_name in ("a.pth", "b.pth"):
        training_state = {"optimizer": models.build_stepped_adam(model).state_dict()} if has_adam else {}
        torch.save({"model": model.state_dict(), **training_state, "epoch": 1}, directory / file_name)
        cs.reinit(model)


def benchmark_commands(options):
    checkpoint_names = [name for name in CHECKPOINTS if options.model in name]
    cells_by_label = defaultdict(list)
    directory = options.directory / "commands"
    for checkpoint_name in checkpoint_names:
        build_model, has_adam, layers, matrix = CHECKPOINTS[checkpoint_name]
        save_inputs(build_model(), has_adam, directory)
        [copy_result] = measure_interleaved(3, partial(measure_copy, "a.pth", directory))
        cells_by_label["cp && sync"].append(format_duration(copy_result.seconds))
        repeat_count = 1 if copy_result.seconds > 0.5 else options.repeats
        for label, command_line, function in iter_cases(layers, matrix):
            if options.only not in label:
                continue
            measure_functions = [partial(measure_api, function, directory)]
            if command_line:
                measure_functions.append(partial(measure_cli, command_line, directory))
            results = measure_interleaved(repeat_count, *measure_functions)
            cells_by_label[label].append("; ".join(format_duration(result.seconds) for result in results))
        shutil.rmtree(directory)
    print_header("Every command: from Python; from the shell", "command", *checkpoint_names)
    for label, cells in cells_by_label.items():
        print_row(f"`{label}`", *cells)
