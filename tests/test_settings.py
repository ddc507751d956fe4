"""Flags, and the error messages for invalid settings."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from support.edits import import_patched_script, patch_setting
from support.helpers import SCRIPT, assert_same_run, contains_words, run_tiny
from support.processes import run_forked

import train_gpt


def test_default_settings_match_dataclass():
    assert repr(train_gpt.DEFAULT_SETTINGS) == repr(asdict(train_gpt.Settings()))


def test_help_lists_every_setting_with_its_comment(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")  # no line wrapping
    with pytest.raises(SystemExit):
        train_gpt.main(["--help"])
    output = " ".join(capsys.readouterr().out.split())
    lines = SCRIPT.read_text().splitlines()
    for name, default in asdict(train_gpt.Settings()).items():
        line = next(line for line in lines if line.startswith(f"    {name}: "))
        flag = name.replace("_", "-")
        usage = f"--{flag}, --no-{flag}" if type(default) is bool else f"--{flag} {name.upper()}"
        assert f" {usage} {line.split('  # ')[1]} [{default!r}]" in output


@pytest.mark.parametrize(
    "name, value",
    [
        ("T", 33),
        ("n_head", 3),
        *[(name, 0) for name in "B T steps n_layer n_head log_every".split()],
        *[(name, -1) for name in "B steps lr stride top_k seed temperature".split()],
        ("vocab_size", 50000),
        ("lr", "nan"),
        ("lr", "inf"),
        ("beta2", 1),
        ("val_fraction", 1.5),
        ("precision", "fp16"),
        ("device", "cuda:99"),
        ("device", "abacus"),
    ],
)
def test_main_rejects_invalid_setting_with_name_and_value(
    name, value, run_expecting_error, forbid_model_construction
):
    assert f"{name}={value}" in run_expecting_error(**{name: value}).replace("'", "")
    assert not Path("runs").exists()


def test_main_rejects_empty_training_split_and_invalid_out(run_expecting_error, forbid_forward):
    assert contains_words(run_expecting_error(val_fraction=1), "val_fraction")
    assert contains_words(run_expecting_error(out="text.txt/run"), "text.txt/run")
    assert not Path("runs").exists()


@pytest.mark.parametrize("name, value", [("steps", 1e3), ("B", True), ("step", 5)])
def test_run_rejects_invalid_argument(name, value):
    with pytest.raises(train_gpt.UserError, match=rf"\b{name}\b"):
        run_tiny(**{name: value})


@pytest.mark.parametrize("settings", [dict(B="four"), dict(B=0)])
def test_main_prints_one_error_line_and_exits_nonzero(settings):
    result = run_forked(settings, check=False)
    assert result.returncode and result.stdout == "" and len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory."),
        RuntimeError("MPS backend out of memory"),
        RuntimeError("Invalid buffer size: 96.00 GB"),
    ],
)
def test_main_reports_out_of_memory(error, run_expecting_error, add_pre_forward_hook):
    def raise_error(*_):
        raise error

    add_pre_forward_hook(raise_error)
    assert contains_words(run_expecting_error(out="a", plot=True), "B=4", "T=8", "grad_accum")
    add_pre_forward_hook(lambda *_: None)
    run_tiny(out="a", B=2)  # the suggested fix works in the same directory


def test_run_stops_on_non_finite_loss(run_expecting_error):
    assert contains_words(run_expecting_error(lr=1e30, out="a"), "lr")
    assert not Path("a/checkpoint.pt").exists()
    assert contains_words(run_expecting_error(lr=1e30, steps=1, save=False, sample_tokens=1), "lr")


def test_validate_setting_converts_numpy_scalars_and_paths():
    run_tiny(out=Path("a"), lr=np.float64(0.01), steps=np.int64(3), shuffle=np.False_)
    train_gpt.run(resume=np.str_("a"), steps=6)
    run_tiny(out="b")
    assert_same_run("a", "b")


@pytest.mark.parametrize("annotated", [True, False])
@pytest.mark.parametrize(
    "name, value", [("T", 1e3), ("lr", "3e-4"), ("prompt", None), ("shuffle", "no")]
)
def test_validate_setting_rejects_edit_of_wrong_type(name, value, annotated, run_expecting_error):
    assert contains_words(
        run_expecting_error({}, import_patched_script(patch_setting(name, value, annotated))), name
    )
