"""Backward compatibility with checkpoints written by released commits, read from git."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.edits import import_patched_script, replace_activation
from support.helpers import (
    FULL_STEP_COUNT,
    SCRIPT,
    TINY,
    contains_words,
    parse_eval_loss,
    read_checkpoint,
    read_log_column,
    run_cli,
    run_tiny,
)

import train_gpt

FORMAT_1, FORMAT_2, FORMAT_3, FORMAT_4 = "47def8d", "b950cc1", "4c4c233", "6402293"
RECIPE = dict(T=32, B=2, warmup_steps=8, grad_clip=0.5, embedding_lr_scale=2, val_fraction=0.2)
SAMPLE = dict(prompt="First", sample_tokens=30, device="cpu", precision="fp32")


def run_released_script(commit, *runs):
    """Call that commit's run() with each of these settings, and return what it printed."""
    git = ["git", "-C", SCRIPT.parent, "show", f"{commit}:train_gpt.py"]
    shown = shutil.which("git") and subprocess.run(git, capture_output=True)
    if not shown or shown.returncode:
        pytest.skip(f"needs a clone that has commit {commit}")
    Path("released.py").write_bytes(shown.stdout)
    code = f"import released\nfor settings in {runs!r}: released.run(**settings)"
    return run_cli({}, [sys.executable, "-c", code]).stdout


@pytest.mark.parametrize("order", [{}, dict(shuffle=True, stride=5)])
def test_format_1_checkpoint_samples_and_resumes(order, capsys):
    settings = TINY | RECIPE | order
    uninterrupted, partial_run = (
        settings | dict(out="b", steps=14),
        settings | SAMPLE | dict(out="a", steps=3),
    )
    output = run_released_script(FORMAT_1, uninterrupted, partial_run)
    model = train_gpt.run(init_from="a", steps=0, **SAMPLE)
    torch.testing.assert_close(model.state_dict(), read_checkpoint("a")["model"], rtol=0, atol=0)
    assert capsys.readouterr().out.split("sample:")[1] == output.split("sample:")[1]
    train_gpt.run(resume="a", steps=14)
    assert read_log_column("a") == pytest.approx(read_log_column("b"), abs=1e-4)
    assert read_log_column("a", "val_loss")[-1] == pytest.approx(
        read_log_column("b", "val_loss")[-1], abs=1e-4
    )


def test_migrate_checkpoint_infers_format_1_context_length():
    run_tiny(T=32, steps=1, save=False, export="hf")
    tuned = [TINY | dict(init_from=source, out=f"from_{source}") for source in ("a", "hf")]
    run_released_script(FORMAT_1, TINY | dict(out="a"), *tuned)
    for directory, context in dict(from_hf=32, a=8, from_a=8).items():
        assert (
            train_gpt.run(init_from=directory, steps=0, sample_tokens=0).trained_length == context
        )
        shutil.rmtree(directory)


@pytest.mark.parametrize(
    "recipe", [{}, dict(optimizer="muon", dropout=0.1, shuffle=True, stride=5)], ids=str
)
@pytest.mark.parametrize("commit", [FORMAT_2, FORMAT_3, FORMAT_4])
def test_later_format_checkpoint_samples_and_resumes(commit, recipe, capsys):
    settings = TINY | RECIPE | recipe | dict(eval_every=1)
    uninterrupted, partial_run = (
        settings | dict(out="b", steps=14),
        settings | SAMPLE | dict(out="a", steps=3),
    )
    output = run_released_script(commit, uninterrupted, partial_run)
    for path in ("a/checkpoint.pt", "a/best.pt", "b/best.pt"):
        weights = train_gpt.run(init_from=path, steps=0, **SAMPLE).state_dict()
        torch.testing.assert_close(weights, torch.load(path)["model"], rtol=0, atol=0)
        if path == "a/checkpoint.pt":
            assert capsys.readouterr().out.split("sample:")[1] == output.split("sample:")[1]

    train_gpt.run(resume="a", steps=14)
    for name in ("loss", "lr"):
        assert read_log_column("a", name) == pytest.approx(read_log_column("b", name), abs=1e-4)
    assert read_log_column("a", "val_loss") == pytest.approx(
        read_log_column("b", "val_loss"), abs=1e-4
    )
    assert torch.load("a/best.pt")["step"] == torch.load("b/best.pt")["step"]


@pytest.mark.parametrize("commit", [FORMAT_2, FORMAT_3, FORMAT_4])
def test_released_preset_resumes_with_saved_values(commit):
    settings = dict(preset="small", input="text.txt", B=2, T=8, sample_tokens=0, precision="fp32")
    settings |= dict(device="cpu", warmup_steps=8)  # so that lr does not depend on steps
    run_released_script(
        commit, settings | dict(out="a", steps=2), settings | dict(out="b", steps=5)
    )
    train_gpt.run(resume="a", steps=5)
    custom = read_checkpoint("b")["settings"]
    if commit != FORMAT_4:
        custom["stride"] = (
            custom["stride"] or custom["T"]
        )  # the meaning of stride = 0 in those formats
    assert (read_checkpoint("a")["settings"] | dict(out="b", resume="")).items() >= custom.items()
    assert read_log_column("a") == pytest.approx(read_log_column("b"), abs=1e-4)
    assert not read_checkpoint("a")["settings"]["sampled_softmax"]


def test_seen_tokens_checkpoint_resumes_with_full_softmax(capsys):
    settings = TINY | dict(preset="small", decay="none", warmup_steps=0, val_fraction=0.0)
    resume = dict(resume="a", steps=6, seen_tokens=False)
    run_released_script("621de86", *(settings | dict(out=out, steps=3) for out in "ab"), resume)
    import_patched_script(preset="small").run(resume="b", steps=6)
    assert "softmax" not in capsys.readouterr().out
    assert read_log_column("b") == pytest.approx(read_log_column("a"), abs=1e-5)


def test_format_4_fine_tuning_run_resumes_with_full_softmax():
    """Format 4 saved the preset's sampled_softmax, which init_from ignored."""
    tuning = TINY | dict(init_from="source", sampled_softmax=256)
    steps = FULL_STEP_COUNT + 3
    runs = [tuning | dict(out="a"), tuning | dict(out="b", steps=steps)]
    run_released_script("4b0e218", TINY | dict(out="source"), *runs)
    train_gpt.run(resume="a", steps=steps)
    assert read_log_column("a") == pytest.approx(read_log_column("b"), abs=1e-4)
    assert read_checkpoint("a")["settings"]["sampled_softmax"] == 0


def test_migrate_checkpoint_records_training_text(capsys):
    run_released_script(FORMAT_2, TINY | dict(out="a"))
    train_gpt.run(init_from="a", steps=0, val_fraction=0.2, sample_tokens=0)
    output = capsys.readouterr().out
    assert "val loss" not in output and parse_eval_loss(output, "loss on training text")[1] == 82


@pytest.mark.parametrize("commit", [FORMAT_2, FORMAT_3, FORMAT_4])
def test_resume_keeps_better_released_best_checkpoint(commit):
    run_released_script(commit, TINY | RECIPE | dict(out="a", eval_every=1, warmup_steps=0))
    before = Path("a/best.pt").read_bytes()
    train_gpt.run(resume="a", steps=8, lr=3.0)
    assert Path("a/best.pt").read_bytes() == before


@pytest.mark.parametrize("commit", [FORMAT_3, FORMAT_4])
def test_resume_verifies_released_fingerprint(commit, run_expecting_error):
    run_released_script(commit, TINY | dict(out="a"))
    assert contains_words(
        run_expecting_error(
            {}, import_patched_script(replace_activation("9 * x")), resume="a", steps=7
        ),
        "edits",
    )


def test_default_run_matches_released_losses():
    """The expected losses are the released script's, in fp32."""
    output = run_cli(
        dict(steps=3, log_every=1, precision="fp32", save=False, sample_tokens=0)
    ).stdout
    assert "loaded 391483 tokens\n1 epoch = 764 batches\n" in output
    losses = [float(loss) for loss in re.findall(r"step \d+, loss: ([\d.]+)", output)]
    assert losses == pytest.approx([10.956345, 9.784568, 9.094673], abs=1e-4)
