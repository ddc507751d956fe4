"""Backward compatibility with checkpoints written by released commits, read from git."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from support.edits import import_patched_script, replace_activation
from support.helpers import (
    CPU,
    FULL_STEP_COUNT,
    SCRIPT,
    TINY,
    assert_same_run,
    contains_words,
    parse_eval_loss,
    parse_sample,
    read_checkpoint,
    read_log_column,
    run_tiny,
)
from support.processes import run_forked

import train_gpt

FORMAT_1, FORMAT_2, FORMAT_3, FORMAT_4 = "47def8d", "b950cc1", "4c4c233", "6402293"
FORMAT_5 = "a3cd70c"
SEEN_TOKENS_RELEASE = "621de86"
SAMPLED_SOFTMAX_RELEASE = "4b0e218"

RECIPE = TINY | dict(
    T=32, B=2, warmup_steps=8, grad_clip=0.5, embedding_lr_scale=2, val_fraction=0.2
)
SAMPLE = CPU | dict(prompt="First", sample_tokens=30)
SHUFFLE = dict(shuffle=True, stride=5)
# With this warmup, lr does not depend on steps.
PRESET = CPU | dict(preset="small", input="text.txt", B=2, T=8, warmup_steps=8)


def run_released_script(commit, runs):
    """Call that commit's run() for each {out: settings}, and write what it prints to out.txt."""
    git = ["git", "-C", SCRIPT.parent, "show", f"{commit}:train_gpt.py"]
    result = shutil.which("git") and subprocess.run(git, capture_output=True)
    if not result or result.returncode:
        pytest.skip(f"needs a clone that has commit {commit}")
    Path("released.py").write_bytes(result.stdout)
    code = f"""
import contextlib
sys.path.insert(0, "")
import released
for out, settings in {runs!r}.items():
    with open(out + ".txt", "w") as file, contextlib.redirect_stdout(file):
        released.run(**settings if "resume" in settings else settings | dict(out=out))
"""
    run_forked({}, code)


def make_run_pair(name, settings):
    """Return an uninterrupted run, and the same run stopped after three steps."""
    return {f"{name}_whole": settings | dict(steps=10), name: settings | SAMPLE | dict(steps=3)}


def assert_same_weights_and_sample(name, capsys):
    capsys.readouterr()
    weights = train_gpt.run(init_from=name, steps=0, **SAMPLE).state_dict()
    torch.testing.assert_close(weights, read_checkpoint(name)["model"], rtol=0, atol=0)
    assert parse_sample(capsys.readouterr().out) == parse_sample(Path(f"{name}.txt").read_text())


def assert_resume_matches_whole_run(name, columns=("loss",)):
    train_gpt.run(resume=name, steps=read_checkpoint(f"{name}_whole")["step"])
    for column in columns:
        expected = read_log_column(f"{name}_whole", column)
        assert read_log_column(name, column) == pytest.approx(expected, abs=1e-4)


def test_format_1_checkpoints_sample_and_resume(capsys):
    run_tiny(T=32, steps=1, save=False, export="hf")
    runs = make_run_pair("ordered", RECIPE) | make_run_pair("shuffled", RECIPE | SHUFFLE)
    runs |= dict(
        plain=TINY, from_plain=TINY | dict(init_from="plain"), from_hf=TINY | dict(init_from="hf")
    )
    run_released_script(FORMAT_1, runs)

    for name in ("ordered", "shuffled"):
        assert_same_weights_and_sample(name, capsys)
        assert_resume_matches_whole_run(name)
        expected = read_log_column(f"{name}_whole", "val_loss")[-1]
        assert read_log_column(name, "val_loss")[-1] == pytest.approx(expected, abs=1e-4)

    for name, context_length in dict(from_hf=32, plain=8, from_plain=8).items():
        assert train_gpt.run(init_from=name, steps=0, **CPU).trained_length == context_length
        shutil.rmtree(name)  # so that the source of from_plain is missing


@pytest.fixture(params=[FORMAT_2, FORMAT_3, FORMAT_4])
def commit(request):
    """Write that commit's runs to the working directory."""
    recipe = RECIPE | dict(eval_every=1)
    runs = make_run_pair("adamw", recipe)
    runs |= make_run_pair("muon", recipe | SHUFFLE | dict(optimizer="muon", dropout=0.1))
    runs |= dict(preset=PRESET | dict(steps=2), preset_whole=PRESET | dict(steps=5), plain=TINY)
    run_released_script(request.param, runs)
    return request.param


def test_later_format_checkpoints_sample_and_resume(commit, run_expecting_error, capsys):
    for name in ("adamw", "muon"):
        assert_same_weights_and_sample(name, capsys)
        best_paths = [f"{name}/best.pt", f"{name}_whole/best.pt"]
        for path in best_paths:
            weights = train_gpt.run(init_from=path, steps=0, **CPU).state_dict()
            torch.testing.assert_close(weights, torch.load(path)["model"], rtol=0, atol=0)
        assert_resume_matches_whole_run(name, ("loss", "lr", "val_loss"))
        assert len({torch.load(path)["step"] for path in best_paths}) == 1

    # A better best.pt is kept.
    contents = Path("adamw_whole/best.pt").read_bytes()
    train_gpt.run(resume="adamw_whole", steps=12, lr=3.0)
    assert Path("adamw_whole/best.pt").read_bytes() == contents

    # An older preset resumes with its own values.
    assert_resume_matches_whole_run("preset")
    expected = read_checkpoint("preset_whole")["settings"] | dict(sampled_softmax=0)
    if commit != FORMAT_4:  # stride = 0 meant T
        expected["stride"] = expected["stride"] or expected["T"]
    actual = read_checkpoint("preset")["settings"] | dict(out="preset_whole", resume="")
    assert actual.items() >= expected.items()

    # The migration records the training text.
    train_gpt.run(init_from="plain", steps=0, val_fraction=0.2, **CPU)
    assert parse_eval_loss(capsys.readouterr().out, "loss on training text")[1] == 82

    if commit != FORMAT_2:  # which has no fingerprint
        script = import_patched_script(replace_activation("9 * x"))
        assert contains_words(run_expecting_error({}, script, resume="plain", steps=7), "edits")


def test_seen_tokens_checkpoint_resumes_with_full_softmax(capsys):
    settings = TINY | dict(preset="small", decay="none", warmup_steps=0, val_fraction=0.0, steps=3)
    resume = dict(resume="a", steps=6, seen_tokens=False)
    run_released_script(SEEN_TOKENS_RELEASE, dict(a=settings, b=settings, resumed=resume))
    import_patched_script(preset="small").run(resume="b", steps=6)
    assert "softmax" not in capsys.readouterr().out
    assert read_log_column("b") == pytest.approx(read_log_column("a"), abs=1e-5)


def test_format_4_run_resumes_with_the_softmax_that_it_used():
    """That release saved sampled_softmax with init_from too, but ignored it."""
    sampled = TINY | dict(sampled_softmax=256, steps=FULL_STEP_COUNT + 3)
    tuned = sampled | dict(init_from="sampled")
    runs = dict(sampled=sampled | dict(steps=FULL_STEP_COUNT), sampled_whole=sampled)
    runs |= dict(tuned=tuned | dict(steps=3), tuned_whole=tuned)
    run_released_script(SAMPLED_SOFTMAX_RELEASE, runs)
    for name, class_count in dict(sampled=256, tuned=0).items():
        assert_resume_matches_whole_run(name)
        assert read_checkpoint(name)["settings"]["sampled_softmax"] == class_count


@pytest.mark.parametrize("settings", [{}, dict(dropout=0.2, grad_accum=2)], ids=str)
def test_format_5_preset_is_bit_identical_and_resumes(settings):
    settings = PRESET | settings | dict(n_layer=1, n_embd=16, decay="none", save_every=0)
    step_counts = dict(full=3, sampled=FULL_STEP_COUNT + 1, whole=FULL_STEP_COUNT + 3)
    runs = {name: settings | dict(steps=count) for name, count in step_counts.items()}
    run_released_script(FORMAT_5, runs)

    train_gpt.run(**runs["whole"], out="new")
    assert_same_run("whole", "new")
    assert read_log_column("new", "val_loss") == read_log_column("whole", "val_loss")
    for name in ("full", "sampled"):
        train_gpt.run(resume=name, steps=step_counts["whole"])
        assert_same_run("whole", name)
