"""The README's commands and exercises work with the script."""

import math
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support.edits import add_top_level_code, import_patched_script
from support.helpers import (
    SCRIPT,
    TINY,
    contains_words,
    load_exported_weights,
    read_checkpoint,
    read_log_column,
    run_tiny,
)

import train_gpt

README = SCRIPT.with_name("README.md").read_text("utf-8")
TINY_FLAGS = ["--input=text.txt", "--T=8", "--eval-batches=1", "--sample-tokens=0"]


def get_readme_section(start, end):
    return README.split(start)[1].split(end)[0]


def parse_commands(text):
    matches = re.findall(r"(?m)(?:python|^torchrun .*) train_gpt\.py (--.+)$", text)
    assert len(matches) == text.count("train_gpt.py --") > 0
    return [shlex.split(flags, comments=True) for flags in matches]


def parse_python_block(text):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", text)
    return code


def test_readme_commands_have_valid_settings():
    for flags in parse_commands(README):
        settings = train_gpt.parse_flags(flags) | dict(resume="")  # there is no run yet
        train_gpt.resolve_settings(settings, train_gpt.Checkpoint())


def test_overfitting_exercise_overfits_one_batch():
    line = re.search(r"move `(.*?)` above", README)[1]
    script = import_patched_script(
        (f"        {line}\n", ""), ("    for step in", f"    {line}\n    for step in")
    )
    (flags,) = parse_commands(get_readme_section("**Overfit", "**Watch"))
    script.main([*flags, *TINY_FLAGS, "--B=2", "--save", "--out=a"])
    assert read_log_column("a")[-1] < 1 and read_log_column("a", "val_loss")[-1] > 8


def test_loader_exercise_repeats_losses_each_epoch():
    lines = SCRIPT.with_name("input.txt").read_text().splitlines(keepends=True)
    Path("short.txt").write_text("".join(lines[:200]))
    (flags,) = parse_commands(get_readme_section("**Watch", "**Compare"))
    train_gpt.main([*flags, "--n-layer=1", "--n-embd=12", "--save", "--out=a"])
    losses = read_log_column("a")
    assert losses[3:] == losses[:-3] and len(set(losses)) == 3


def test_learning_rate_exercise_plots_three_curves():
    run_tiny()  # an earlier run, which is not plotted
    exercise = get_readme_section("**Compare", "**Edit")
    for flags in parse_commands(exercise):
        train_gpt.main([*flags, *TINY_FLAGS, "--steps=2"])
    exec(parse_python_block(exercise), program := {})

    curves = program["plt"].gca().lines
    assert [curve.get_label() for curve in curves] == ["lr 0.001", "lr 0.004", "lr 0.016"]
    for number, curve in enumerate(curves, 2):
        assert list(curve.get_ydata()) == read_log_column(f"runs/{number}", "val_loss")
    assert Path("curves.png").exists()


@pytest.mark.parametrize("keep_edits", [False, True])
def test_readme_examples_run_in_order_and_twice_each(keep_edits, capsys):
    """The examples are scaled down to a thousandth of the steps, and to tiny models."""
    Path("notes").mkdir()
    Path("notes/a.txt").write_text(Path("text.txt").read_text() * 9)
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8)
    transformers.GPT2LMHeadModel(config).save_pretrained("openai-community/gpt2")
    shutil.copy("notes/a.txt", "input.txt")
    for number in range(1, 6):  # the README's earlier runs
        Path(f"runs/{number}").mkdir(parents=True)

    examples = get_readme_section("## Train on your own text", "## Go further")
    edits = dict(re.findall(r'(\w+): str = "(.*)"', parse_python_block(examples)))
    tiny_preset = add_top_level_code("PRESETS['small'] |= dict(n_embd=8, steps=1, sample_tokens=3)")
    script = import_patched_script(tiny_preset, **edits)
    outputs = []
    for flags in [[], *parse_commands(examples)]:
        if "--steps" in flags:
            flags.append(f"--steps={math.ceil(train_gpt.parse_flags(flags)['steps'] / 1000)}")
        for _ in range(2):
            if export := train_gpt.parse_flags(flags).get("export"):
                shutil.rmtree(export, ignore_errors=True)
            script.main(flags)
        outputs.append(capsys.readouterr().out)
        script = script if keep_edits else import_patched_script(tiny_preset)

    assert contains_words(outputs[0], Path("notes").resolve()) and "sample:" in outputs[0]
    assert read_log_column("runs/6", "step") == [0, 1]
    assert contains_words(outputs[2], "runs/6/best.pt") and "sample:\nROMEO." in outputs[2]
    assert contains_words(outputs[3], "runs/6/best.pt", "exported")
    assert (
        read_log_column("runs/9", "lr") == [5e-5]
        and read_checkpoint("runs/9")["settings"]["shuffle"]
    )
    assert contains_words(outputs[4], Path("notes" if keep_edits else "input.txt").resolve())
    assert torch.equal(
        load_exported_weights("tuned-gpt2"), read_checkpoint("runs/9")["model"]["wte.weight"]
    )


def test_residual_exercise_changes_losses():
    (edit,) = re.findall(r"```diff\n-(.*)\n\+(.*)\n```", README)
    import_patched_script(edit).run(**TINY | dict(out="edited"))
    run_tiny(out="unedited")
    assert read_log_column("edited") != read_log_column("unedited")


def test_chapter_table_names_exist_in_script():
    table = README.split("| in the chapter |")[1].split("\n\n")[0].splitlines()[2:]
    expected_words = [name for row in table for name in re.findall(r"`(\w+)`", row.split("|")[2])]
    assert expected_words and all(hasattr(train_gpt, name) for name in expected_words)
