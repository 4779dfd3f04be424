import json
import os
import pathlib
import shutil

import pytest
import torch
from helpers import (
    FIXTURES,
    assert_identical,
    assert_same_tensors,
    build_net,
    build_tiny_model,
    copy_state_dict,
    train_model,
)
from safetensors.torch import load_file

import ckptsurgeon as cs
from ckptsurgeon.cli import main
from ckptsurgeon.cli.steps import find_edit_declarations


@pytest.fixture(autouse=True)
def _input_files(_isolate_test):
    for name in "ab":
        torch.save(train_model(build_net()).state_dict(), f"{name}.pth")


def parse_json_lines(result):
    return [json.loads(line, parse_constant=pytest.fail) for line in result.stdout.splitlines()]


EDITS = {
    "keep head": lambda checkpoint: checkpoint.keep("head"),
    "drop body.-1 --exclude '*.bias'": lambda checkpoint: checkpoint.drop("body.3.weight"),
    "extract body": lambda checkpoint: checkpoint.extract("body"),
    "rename '' net": lambda checkpoint: checkpoint.rename("", "net"),
    "renumber body": lambda checkpoint: checkpoint.rename("body.3", "body.2"),
    "set lr -0.5": lambda checkpoint: checkpoint.set("lr", -0.5),
    "convert": lambda checkpoint: checkpoint,
    "cast torch.bfloat16 --only head": lambda checkpoint: checkpoint.cast(torch.bfloat16, only="head"),
    "copy b.pth --only body.0": lambda checkpoint: checkpoint.copy_from("b.pth", only="body.0"),
    "reinit --init head.bias -1 --init head 'normal(std=2)' --seed 1": lambda checkpoint: checkpoint.reinit(
        init={"head.bias": -1, "head": "normal(0, 2)"}, seed=1
    ),
    "restore s --store store --only head --strength 0.5": lambda checkpoint: checkpoint.merge("b.pth", only="head"),
    "merge b.pth --weight 0.25": lambda checkpoint: checkpoint.merge("b.pth", weight=0.25),
    "pick head -1,0..1": lambda checkpoint: checkpoint.pick("head", [2, 0, 1]),
    "resize head 5 --fill 0": lambda checkpoint: checkpoint.resize("head", 5, fill=0),
    "permute head.weight 1,0": lambda checkpoint: checkpoint.permute("head.weight", [1, 0]),
    "split head '{x,y}' --sizes 1,2": lambda checkpoint: checkpoint.split("head", "{x,y}", sizes=[1, 2]),
    "layers body 3,0..1,-1": lambda checkpoint: checkpoint.layers("body", [3, 0, 1, 3]),
    "duplicate head 'heads.{0..1}'": lambda checkpoint: checkpoint.duplicate("head", "heads.0").duplicate(
        "head", "heads.1"
    ),
    "nest state_dict": lambda checkpoint: checkpoint.nest("state_dict"),
    "scale head -0.5": lambda checkpoint: checkpoint.scale("head", -0.5),
    "reshape head.weight -1,2,2": lambda checkpoint: checkpoint.reshape("head.weight", (6, 2, 2)),
    "stack 'body.{0..1}.bias' biases --dim -1": lambda checkpoint: checkpoint.stack("body.{0,1}.bias", "biases", dim=1),
    "unstack head 'rows.{0..2}'": lambda checkpoint: checkpoint.unstack("head", "rows.{0,1,2}"),
    "concat '{head,body.3}' both": lambda checkpoint: checkpoint.concat("{head,body.3}", "both"),
}


@pytest.mark.parametrize("line", EDITS)
def test_command_step_and_method_produce_equal_output(run, line):
    run("snapshot s b.pth --store store")
    EDITS[line](cs.open("a.pth")).save("method.pth")
    planned = parse_json_lines(run(f"{line} a.pth -o command.pth --json --dry-run"))[0]
    assert not os.path.exists("command.pth")
    assert parse_json_lines(run(f"{line} a.pth -o command.pth --json")) == [{**planned, "dry_run": False}]
    run("apply -f - a.pth -o step.pth", input=line)
    run(f"{line} a.pth --in-place")
    for path in ("command.pth", "step.pth", "a.pth"):
        assert_identical(dict(torch.load(path)), dict(torch.load("method.pth")))


def test_every_edit_command_has_test_case_and_method():
    names = set(find_edit_declarations())
    tested_elsewhere = {"add-tokens", "average", "dequantize", "extract-lora", "merge-lora"}  # they need other inputs
    assert {line.split()[0] for line in EDITS} | tested_elsewhere == names
    assert all(hasattr(cs.Checkpoint, "copy_from" if name == "copy" else name.replace("-", "_")) for name in names)


@pytest.mark.parametrize("name", main.commands)
def test_command_help_has_example_and_json_option(run, name):
    text = run(f"{name} --help").stdout
    assert f"  ckptsurgeon {name} " in text
    assert "--json" in text
    assert f"  {name} " in run("--help").stdout


@pytest.mark.parametrize(
    "content",
    [
        b"drop head\ncast bf16\n",
        b"\xef\xbb\xbfdrop head\r\n\r\ncast BF16",
        b"# it's a comment\n  drop 're:^head\\.'  # another's\n\tcast \"torch.bfloat16\"\n",
        "drop\u00a0re:^head\\.|#\rcast bfloat16".encode(),
    ],
)
def test_recipe_accepts_bom_crlf_and_comments(run, content):
    pathlib.Path("recipe.txt").write_bytes(content)
    run("apply -f recipe.txt a.pth -o out.pth")
    assert not cs.diff("out.pth", cs.open("a.pth").drop("head").cast("bf16"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cats bf16", "Did you mean cast"),
        ("cast bf17", "not a floating-point dtype"),
        ("drop 'head", "No closing quotation"),
        ("drop \u2018head\u2019", "curly quotes"),
        ("drop h.{1", "braces"),
        ("drop head a.pth", "accepts no input files"),
        ("rename a.{i} b.{j}", "does not have"),
        ("reinit --init head nromal", "Did you mean normal"),
        ("merge c.pth", "does not exist"),
        ("set done False", "The JSON literal is false"),
    ],
)
def test_recipe_error_reports_line_number_and_writes_no_file(run, line, message):
    pathlib.Path("recipe.txt").write_text(f"cast bf16\n\n{line}\n", encoding="utf-8")
    error = run("apply -f recipe.txt a.pth b.pth -o 'out/{name}'", code=2).stderr
    assert "recipe.txt, line 3: " in error
    assert message in error
    assert not os.path.exists("out")


def test_recipe_rejects_utf16(run):
    for encoding in ("utf-16", "utf-16-le"):
        pathlib.Path("recipe.txt").write_text("cast bf16", encoding=encoding)
        assert "UTF-8" in run("apply -f recipe.txt a.pth -o c.pth", code=2).stderr


def test_apply_runs_steps_in_command_line_order(run):
    run("apply -e 'rename head x' -f - -e 'keep y' a.pth -o c.pth", input="rename x y")
    assert list(cs.open("c.pth")) == ["y.weight", "y.bias"]
    assert "step 2: 'head' matches nothing" in run("apply -e 'drop head' -e 'drop head' a.pth -o d.pth", code=1).stderr


def test_batch_continues_after_failed_input_and_resumes(run):
    pathlib.Path("bad.pth").write_text("<html>")
    line = "cast fp16 a.pth bad.pth b.pth -o 'out/{stem}.safetensors' --json"
    result = run(line, code=1)
    assert [record["status"] for record in parse_json_lines(result)] == ["ok", "failed", "ok"]
    assert "3 files: 2 ok, 1 failed" in result.stderr
    shutil.copy("a.pth", "bad.pth")
    assert [record["status"] for record in parse_json_lines(run(f"{line} --skip-existing"))] == [
        "skipped",
        "ok",
        "skipped",
    ]
    assert "--overwrite" in run(line, code=1).stderr
    run(f"{line} --overwrite")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cast bf16 a.pth", "-o PATH, or --in-place"),
        ("cast bf16 a.pth -o c.pth --in-place", "either"),
        ("cast bf16 a.pth -o c.onnx", "names no format"),
        ("cast bf16 a.pth b.pth -o c.pth", "{stem}"),
        ("cast bf16 a.pth b.pth -o '{base}.pth'", "unknown field {base}"),
        ("cast bf16 a.pth sub/a.pth -o 'out/{stem}.pth'", "would both be written"),
        ("cast bf16 a.pth ./a.pth --in-place", "once"),
        ("cast bf16 a.pth a.bin --in-place --skip-existing", "cannot be combined with"),
        ("cast a.pth bf16 -o c.pth", "files must be the last arguments"),
        ("drop a.pth head -o c.pth", "files must be the last arguments"),
        ("drop body.0 body.1 body.3 a.pth --in-place", "quote the selector"),
        ("cast bf16 --only body.0 body.1 a.pth -o c.pth", "quote the selector"),
        ("drop a.pth b.pth a.pth --in-place", "quote the selector"),
        ("snapshot s a.pth b.pth --store store", "{stem}"),
        ("average a.pth -o c.pth", "at least two"),
        ("reinit a.pth -o c.pth", "--model"),
        ("reinit --init zeros head a.pth -o c.pth", "SELECTOR SCHEME"),
        ("apply -e drop head a.pth -o c.pth", "Quote each step"),
    ],
)
def test_usage_error_exits_with_code_2_and_writes_no_file(run, line, message):
    before = pathlib.Path("a.pth").read_bytes()
    assert message in run(line, code=2).stderr
    assert sorted(os.listdir()) == ["a.pth", "b.pth"]
    assert pathlib.Path("a.pth").read_bytes() == before


def test_error_advice_uses_shell_syntax(run):
    torch.save(build_net(5).state_dict(), "c.pth")
    assert (
        "--exclude head, or copy the common rows with --on-mismatch overlap"
        in run("copy c.pth a.pth --in-place", code=1).stderr
    )


def test_apply_exports_ema_weights_of_each_run(run):
    models = {}
    for directory in ("small/1", "small/2", "large"):
        os.makedirs(f"runs/{directory}")
        models[directory] = train_model(build_net())
        torch.save(
            {"model": copy_state_dict(build_net()), "ema": models[directory].state_dict(), "epoch": 9},
            f"runs/{directory}/last.pth.tar",
        )
    files = " ".join(f"runs/{directory}/last.pth.tar" for directory in models)
    run(f"apply -e 'extract ema' -e 'cast bf16' {files} -o 'release/{{dir}}/{{stem}}.safetensors'")
    for directory, model in models.items():
        assert_same_tensors(load_file(f"release/{directory}/last.safetensors"), model.bfloat16().state_dict())


def test_average_computes_mean_of_five_checkpoints(run):
    model = build_net()
    states = []
    for epoch in range(5):
        states.append(copy_state_dict(train_model(model)))
        torch.save({"model": states[-1], "epoch": epoch}, f"{epoch}.pth")
    run("average 4.pth 3.pth 2.pth 1.pth 0.pth -o mean.pth")
    run("apply -e 'average 3.pth 2.pth 1.pth 0.pth' 4.pth -o again.pth")
    mean = torch.load("mean.pth")
    expected = {
        name: torch.stack([epoch_state[name] for epoch_state in states]).mean(0) if last.is_floating_point() else last
        for name, last in states[-1].items()
    }
    torch.testing.assert_close(mean, {"model": expected, "epoch": 4})
    run("diff mean.pth again.pth")


def test_diff_sets_exit_code_and_writes_plot(run):
    run("diff a.pth a.pth")
    assert "█" in run("diff a.pth b.pth --plot drift.png", code=1).stdout
    assert pathlib.Path("drift.png").read_bytes().startswith(b"\x89PNG")
    assert parse_json_lines(run("diff a.pth missing.pth --json", code=2))[0]["status"] == "failed"
    run("reinit --init head 0 a.pth -o zero.pth")
    assert (
        parse_json_lines(run("diff zero.pth a.pth --json", code=1))[0]["distances"]["head.bias"]["relative_l2"] == "inf"
    )


def test_full_restore_recovers_original_file(run):
    shutil.copy(FIXTURES / "nested.pth", "c.pth")
    run("snapshot before c.pth")
    run("apply -e 'set epoch 9' -e 'cast fp16' c.pth --in-place")
    run("restore before --only epoch c.pth --in-place")
    assert cs.open("c.pth").value("epoch") == 3
    run("extract state_dict c.pth --in-place")
    run("restore before c.pth --in-place")
    assert_identical(*(torch.load(path, weights_only=False) for path in ("c.pth", FIXTURES / "nested.pth")))
    assert "no name in common" in run("restore before a.pth --store c.pth.snapshots --in-place", code=1).stderr


def test_cli_and_snapshot_manager_share_store(run):
    model = build_net()
    cs.SnapshotManager(model, store="store")
    run("restore init --store store a.pth --in-place")
    assert_same_tensors(torch.load("a.pth"), model.state_dict())
    run("snapshot other --store store b.pth")
    cs.SnapshotManager(model, store="store", resume=True).restore("other")
    assert_same_tensors(model.state_dict(), torch.load("b.pth"))


def test_reinit_uses_model_factory(run):
    torch.save(
        {"state_dict": {f"net.{name}": tensor for name, tensor in copy_state_dict(build_net()).items()}, "epoch": 1},
        "c.ckpt",
    )
    run("reinit --model helpers:build_net --only type:Linear --exclude '*.head' --seed 2 c.ckpt -o d.ckpt")
    model = build_net()
    cs.load(model, "c.ckpt")
    cs.reinit(model, "body.{0,3}", factory=build_net, seed=2)
    assert_same_tensors(cs.open("d.ckpt").extract("state_dict.net"), model.state_dict())
    assert "No module named" in run("reinit --model nowhere:net a.pth --in-place", code=1).stderr


@pytest.mark.parametrize("columns", [80, 120])
def test_inspect_bounds_line_count_and_width_for_large_model(run, columns):
    transformers = pytest.importorskip("transformers")
    config = transformers.BartConfig(d_model=16, encoder_ffn_dim=32, decoder_ffn_dim=32, vocab_size=50)
    torch.save(transformers.BartModel(config).state_dict(), "c.pth")
    torch.save(build_tiny_model("bert").state_dict(), "d.pth")
    lines = run("inspect c.pth", env={"COLUMNS": str(columns)}).stdout.splitlines()
    assert "513 tensors" in lines[0]
    assert len(lines) < 40
    assert max(map(len, lines)) <= columns
    assert any("layers.{0..11}" in line for line in lines)
    assert any(line.startswith("tied") for line in lines)
    assert max(map(len, run("inspect --stats d.pth", env={"COLUMNS": str(columns)}).stdout.splitlines())) <= columns
    assert len(run("inspect --all c.pth").stdout.splitlines()) > 513


def test_shell_completes_commands_options_and_files(run):
    def get_completions(words):
        environment = {
            "_CKPTSURGEON_COMPLETE": "bash_complete",
            "COMP_WORDS": words,
            "COMP_CWORD": str(len(words.split()) - 1),
        }
        return run("", env=environment).stdout.split()

    assert get_completions("ckptsurgeon mer") == ["plain,merge", "plain,merge-lora"]
    assert get_completions("ckptsurgeon cast --in") == ["plain,--in-place", "plain,--independent"]
    assert get_completions("ckptsurgeon cast bf16 a") == ["file,a"]


def test_dir_field_expands_to_parent_name_for_single_file(run):
    cs.open("a.pth").save("runs/one/last.pth")
    run("convert runs/one/last.pth -o 'release/{dir}.pth'")
    assert os.listdir("release") == ["one.pth"]


def test_set_rejects_change_between_number_and_string(run):
    torch.save({"lr": 0.1, "version": "1.10"}, "c.pth")
    for line in ("set lr .5", "set version 1.20"):
        assert "--new" in run(f"{line} c.pth --in-place", code=1).stderr
    run("""apply -e 'set lr 1e-3' -e "set version '\\"1.20\\"'" c.pth --in-place""")
    assert torch.load("c.pth") == {"lr": 0.001, "version": "1.20"}


def test_commands_without_rename_handle_raw_and_ema_weights(run):
    torch.save({"model": torch.load("a.pth"), "ema": torch.load("b.pth")}, "c.pth")
    assert "`extract ema` on c.pth first" in run("merge c.pth a.pth -o d.pth", code=1).stderr
    assert "--only" in run("reinit --model helpers:build_net c.pth -o d.pth", code=1).stderr
    run("reinit --model helpers:build_net --only ema.head c.pth -o d.pth")
    assert cs.diff("c.pth", "d.pth").changed == ["ema.head.weight", "ema.head.bias"]
    run("rename model state_dict c.pth -o e.pth")
    assert list(torch.load("e.pth")) == ["state_dict", "ema"]


@pytest.mark.parametrize("continuation", ["\\\n", "\\\r\n", "\\  \n", "\\ # to\n", "\\\n# to\n"])
def test_recipe_line_continues_after_backslash(run, continuation):
    pathlib.Path("recipe").write_bytes(f"# not here: \\\nrename head {continuation}    fc\nkeep fc".encode())
    run("apply -f recipe a.pth -o c.pth")
    assert list(cs.open("c.pth")) == ["fc.weight", "fc.bias"]


@pytest.mark.parametrize("text", ["rename head \\", "rename head \\\n", "rename head \\\n\nkeep body"])
def test_recipe_rejects_dangling_backslash(run, text):
    for steps in ("-f -", f"-e '{text}' -e 'keep body'"):
        assert "no line continues it" in run(f"apply {steps} a.pth -o c.pth", code=2, input=text).stderr


def test_quoted_tilde_expands_in_every_path_check(run, monkeypatch, tmp_path):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    run("convert a.pth -o '~/out/{name}' --skip-existing")
    assert "skipped" in run("convert a.pth -o '~/out/{name}' --skip-existing").output
    assert "Pass each file only once" in run("cast fp16 a.pth '~/a.pth' --in-place", code=2).output
    run("snapshot before '~/a.pth'")
    assert "before" in run("snapshots '~/a.pth'").output
    assert "ok" in run("check '~/a.pth.snapshots'").output
