"""The README's commands and exercises work with the script."""

import math
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support.edits import (
    add_top_level_code,
    import_patched_script,
    insert_before_update,
    replace_activation,
)
from support.helpers import (
    CPU,
    SCRIPT,
    TINY,
    contains_words,
    load_exported_weights,
    parse_eval_loss,
    read_log_column,
    run_tiny,
)
from support.processes import run_forked_script

import train_gpt

README = SCRIPT.with_name("README.md").read_text("utf-8")
TINY_PRESET = dict(n_layer=1, n_embd=8, B=2, T=16, steps=1, eval_batches=1, sample_tokens=3)
TINY_FLAGS = ["--input=text.txt", "--T=8", "--eval-batches=1", "--sample-tokens=0"]


def get_readme_section(start, end="\n## "):
    return README.split(start)[1].split(end)[0]


def parse_commands(text):
    matches = re.findall(r"(?m)(?:python|^torchrun .*) train_gpt\.py (--[^`\n]+)", text)
    assert len(matches) == text.count("train_gpt.py --") > 0
    return [shlex.split(flags, comments=True) for flags in matches]


def parse_python_blocks(heading):
    return re.findall(r"(?s)```python\n(.*?)```", get_readme_section(f"## {heading}\n"))


def run_snippet(code):
    namespace = {}
    exec(code, namespace)
    return namespace


@pytest.fixture
def tiny_preset(monkeypatch):
    monkeypatch.setitem(train_gpt.PRESETS, "small", train_gpt.PRESETS["small"] | TINY_PRESET)


def test_each_python_snippet_has_a_test():
    counts = {
        "Compare two runs": 1,
        "Train on your own text": 1,
        "Export": 1,
        "Use it from Python": 2,
    }
    assert {heading: len(parse_python_blocks(heading)) for heading in counts} == counts
    assert README.count("```python") == sum(counts.values())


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
    (flags,) = parse_commands(get_readme_section("**Watch"))
    train_gpt.main([*flags, "--n-layer=1", "--n-embd=12", "--sample-tokens=0", "--save", "--out=a"])
    losses = read_log_column("a")
    assert losses[3:] == losses[:-3] and len(set(losses)) == 3


def test_gradient_norm_snippet_is_logged():
    (code,) = parse_python_blocks("Compare two runs")
    name, argument = re.search(r'add `(".*?")` to .*?, pass `(.*?)`', README).groups()
    script = import_patched_script(
        insert_before_update(code.strip()),
        ("LOG_COLUMNS = (", f"LOG_COLUMNS = ({name}, "),
        ("step_ms, tokens_per_second)", f"step_ms, tokens_per_second, {argument})"),
    )
    script.run(**TINY, out="a")
    assert [norm > 0 for norm in read_log_column("a", "grad_norm")] == [True] * 6


@pytest.mark.parametrize("keep_edits", [False, True])
def test_readme_jobs_run_in_order_and_twice_each(keep_edits, capsys):
    """The jobs are scaled down to a thousandth of the steps, and to tiny models."""
    Path("notes").mkdir()
    Path("notes/a.txt").write_text(Path("text.txt").read_text() * 9)
    hf_tokenizer = transformers.GPT2Tokenizer.from_pretrained("openai-community/gpt2")
    hf_tokenizer.save_pretrained("openai-community/gpt2")  # a directory shadows the hub's name
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8)
    transformers.GPT2LMHeadModel(config).save_pretrained("openai-community/gpt2")
    shutil.copy("notes/a.txt", "input.txt")

    edits = run_snippet(*parse_python_blocks("Train on your own text"))
    preset_edit = add_top_level_code(f"PRESETS['small'] |= {TINY_PRESET}")
    script = import_patched_script(preset_edit, preset=edits["preset"], input=edits["input"])
    outputs = []
    for flags in [[], *parse_commands(get_readme_section("## Resume", "## Use it from Python"))]:
        if "--steps" in flags:
            flags.append(f"--steps={math.ceil(train_gpt.parse_flags(flags)['steps'] / 1000)}")
        for _ in range(2):
            if export := train_gpt.parse_flags(flags).get("export"):
                shutil.rmtree(export, ignore_errors=True)
            script.main([*flags, "--eval-batches=1"])
        outputs.append(capsys.readouterr().out)
        script = script if keep_edits else import_patched_script(preset_edit)

    training, _resume, sampling, _tuning, hf_tuning, export, _long_export = outputs
    assert contains_words(training, Path("notes").resolve()) and "sample:" in training
    assert read_log_column("runs/1", "step") == [0, 1]
    assert contains_words(sampling, "runs/1/best.pt") and "sample:\nROMEO." in sampling
    assert read_log_column("runs/4", "lr") == [0.0005] and read_log_column("runs/6", "lr") == [5e-5]
    assert contains_words(hf_tuning, Path("notes" if keep_edits else "input.txt").resolve())
    assert contains_words(export, "runs/1/best.pt", "exported")
    expected = torch.load("runs/1/best.pt")["model"]["wte.weight"]
    assert torch.equal(load_exported_weights("my-gpt2"), expected)

    run_snippet(*parse_python_blocks("Export"))
    assert capsys.readouterr().out.startswith("ROMEO.")


def test_perplexity_snippet_matches_log_probabilities(capsys):
    model = run_tiny(val_fraction=0.2, eval_every=0, sample_tokens=1)
    capsys.readouterr()
    (tokens,) = run_snippet(parse_python_blocks("Use it from Python")[0])["tokens"]
    output = capsys.readouterr().out
    assert "ROMEO." in output and "sample:" not in output

    log_probabilities = model(tokens[None])[0][0].log_softmax(-1)
    expected = (-log_probabilities[range(len(tokens) - 1), tokens[1:]].mean()).exp().item()
    assert float(output.split("perplexity:")[1]) == pytest.approx(expected, rel=1e-4)


def test_sweep_snippet_plots_each_val_loss(tiny_preset):
    code = parse_python_blocks("Use it from Python")[1]
    curves = run_snippet(code.replace("steps=300", "steps=2"))["plt"].gca().lines
    for lr, curve in zip((0.001, 0.004, 0.016), curves, strict=True):
        val_losses = read_log_column(f"runs/lr{lr}", "val_loss")
        assert list(curve.get_ydata()) == val_losses
        assert curve.get_label() == f"lr {lr}: {val_losses[-1]:.2f}"
    assert Path("curves.png").exists()


def test_residual_exercise_changes_losses():
    (edit,) = re.findall(r"```diff\n-(.*)\n\+(.*)\n```", README)
    import_patched_script(edit).run(**TINY | dict(out="edited"))
    run_tiny(out="unedited")
    assert read_log_column("edited") != read_log_column("unedited")


def test_whole_split_command_evaluates_run_with_its_own_edits(tokenizer):
    script = import_patched_script(replace_activation("F.relu(x)"))
    model = script.run(**TINY, val_fraction=0.1)
    path, flags = re.search(r"python (runs/1/script\.py) (.*)", README).groups()
    output = run_forked_script(path, train_gpt.parse_flags(flags.split()) | CPU).stdout

    tokens = torch.tensor(tokenizer.encode(Path("text.txt").read_text()))
    tokens = tokens[None, int(len(tokens) * 0.9) :]
    windows = zip(tokens[:, :-1].split(8, 1), tokens[:, 1:].split(8, 1), strict=True)
    total_loss = sum(model(x, y)[1].item() * y.numel() for x, y in windows)
    token_count = tokens.numel() - 1
    assert parse_eval_loss(output) == pytest.approx((total_loss / token_count, token_count))
    assert "warning" not in output


def test_picture_is_png_under_50_kb():
    contents = (SCRIPT.parent / re.search('<img src="(.*?)"', README)[1]).read_bytes()
    assert contents.startswith(b"\x89PNG") and len(contents) < 50_000


def test_chapter_table_names_exist_in_script():
    table = README.split("| in the chapter |")[1].split("\n\n")[0].splitlines()[2:]
    names = [name for row in table for name in re.findall(r"`(\w+)`", row.split("|")[2])]
    assert names and all(hasattr(train_gpt, name) for name in names)
