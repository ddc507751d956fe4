"""The script's CUDA and MPS branches, on a fake device."""

from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers.models.gpt2.modeling_gpt2  # noqa: F401 (before torch is patched to report a GPU)
from support.edits import import_patched_script
from support.fake_device import FakeDeviceMode
from support.helpers import (
    CPU,
    FULL_STEP_COUNT,
    TINY,
    assert_close_losses_and_gradients,
    assert_same_run,
    contains_words,
    load_exported_weights,
    make_frozen_settings,
    parse_eval_loss,
    parse_sample,
    read_checkpoint,
    read_log_column,
    run_tiny,
)

import train_gpt

RECIPE = dict(val_fraction=0.2, grad_clip=0.5, grad_accum=2, steps=4)
TINY_PRESET = CPU | dict(preset="small", input="text.txt", n_layer=1, n_embd=8, B=2, T=8)
TINY_PRESET |= dict(steps=FULL_STEP_COUNT + 2, sampled_softmax=2048, sample_tokens=9)
AUTO = dict(device="auto", precision="auto")
parametrize_device = pytest.mark.parametrize("device_type", ["cuda", "mps"])


@contextmanager
def use_fake_device(device_type, script=train_gpt):
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        FakeDeviceMode(device_type, monkeypatch) as device,
    ):
        device.patch_clock(script)
        yield device


def train_on_fake_device(device_type, script=train_gpt, **settings):
    with use_fake_device(device_type, script) as device:
        script.run(**TINY | dict(device="auto") | settings)
    assert device.used_devices == {f"{device_type}:0"}
    assert not any(device.pending_at_clock_reads[1::2]), "a step was timed before its work was done"


@parametrize_device
def test_run_on_device_matches_cpu_losses_and_sample(device_type, capsys):
    run_tiny(out="a", sample_tokens=9, **RECIPE)
    train_on_fake_device(device_type, out="b", sample_tokens=9, **RECIPE)
    cpu_output, device_output = capsys.readouterr().out.split(f"using device: {device_type}")
    assert parse_sample(cpu_output) == parse_sample(device_output)
    for name in ("loss", "val_loss"):
        assert read_log_column("b", name) == pytest.approx(read_log_column("a", name), abs=1e-5)


def test_preset_in_fp32_on_mps_equals_cpu(capsys):
    train_gpt.run(**TINY_PRESET, out="a")
    with use_fake_device("mps"):
        train_gpt.run(**TINY_PRESET | AUTO, out="b")
    assert "using device: mps, precision: fp32" in capsys.readouterr().out
    assert_same_run("a", "b")


def compare_preset_in_bf16_with_cpu(script):
    settings = make_frozen_settings(**TINY_PRESET)
    train_gpt.run(**settings, out="a")
    with use_fake_device("cuda", script):
        script.run(**settings | AUTO, out="b")
    assert_close_losses_and_gradients("a", "b", loss_tolerance=0.02)


def test_preset_in_bf16_on_cuda_matches_cpu(capsys):
    compare_preset_in_bf16_with_cpu(train_gpt)
    assert "using device: cuda, precision: bf16" in capsys.readouterr().out
    assert read_log_column("b") != read_log_column("a")


@pytest.mark.parametrize(
    "patch, error_pattern",
    [
        (("-inclusion_probabilities.log()", "None"), "^loss"),
        (("F.embedding(classes, head)", "F.embedding(classes, head.detach())"), "^wte.weight"),
    ],
    ids=["no importance weights", "no gradient for lm_head"],
)
def test_bf16_comparison_detects_injected_bug(patch, error_pattern):
    script = import_patched_script(patch)
    with pytest.raises(AssertionError, match=error_pattern):
        compare_preset_in_bf16_with_cpu(script)


@pytest.mark.parametrize("settings", [{}, dict(optimizer="muon", sampled_softmax=256)], ids=str)
def test_resume_works_across_devices(settings):
    step_offset = FULL_STEP_COUNT if settings else 0
    run_tiny(out="a", **settings, **RECIPE | dict(steps=step_offset + 4))
    train_on_fake_device("cuda", out="b", **settings, **RECIPE | dict(steps=step_offset + 1))
    with use_fake_device("mps") as mps_device:
        train_gpt.run(resume="b", steps=step_offset + 2)
    train_gpt.run(resume="b", steps=step_offset + 3, device="cpu")
    with use_fake_device("cuda") as cuda_device:
        train_gpt.run(resume="b", steps=step_offset + 4, device="cuda:1")
    assert (mps_device.used_devices, cuda_device.used_devices) == ({"mps:0"}, {"cuda:1"})
    assert not any(cuda_device.pending_at_clock_reads[1::2])
    assert read_log_column("b") == pytest.approx(read_log_column("a"), abs=1e-5)


@parametrize_device
def test_export_import_and_evaluation_work_on_device(device_type, capsys):
    train_on_fake_device(device_type, out="a", export="hf", val_fraction=0.2)
    assert torch.equal(load_exported_weights("hf"), read_checkpoint("a")["model"]["wte.weight"])
    evaluation_settings = dict(steps=0, input="text.txt", T=8, val_fraction=0.2, precision="fp32")
    train_gpt.run(init_from="a", device="cpu", **evaluation_settings)
    expected = parse_eval_loss(capsys.readouterr().out)
    with use_fake_device(device_type) as device:
        train_gpt.run(init_from="hf", **evaluation_settings)
    assert device.used_devices and parse_eval_loss(capsys.readouterr().out) == pytest.approx(
        expected
    )


@parametrize_device
@pytest.mark.parametrize(
    "patch, error_pattern",
    [
        (("y.to(device)", "y"), "same device"),
        ((", device=idx.device", ""), "same device"),
        (("[-1].cpu()", "[-1]"), "generator|float64"),
        ((".synchronize()", ""), "timed before"),
    ],
)
def test_fake_device_detects_injected_bug(device_type, patch, error_pattern):
    with pytest.raises((RuntimeError, TypeError, AssertionError), match=error_pattern):
        train_on_fake_device(
            device_type, import_patched_script(patch), steps=1, sample_tokens=1, save=False
        )


def test_wrap_for_training_skips_compile_on_mps(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("it compiled"))
    train_on_fake_device("mps", compile=True, steps=1, save=False)


@pytest.mark.parametrize(
    "settings, is_distributed, expected_mode",
    [
        ({}, False, "reduce-overhead"),
        (dict(B=16, device="cuda:1"), False, "reduce-overhead"),
        (dict(B=17), False, None),
        (dict(grad_accum=2), False, None),
        (dict(device="cpu"), False, None),
        ({}, True, None),
    ],
    ids=str,
)
def test_compile_uses_cuda_graphs_only_for_one_small_batch(
    settings, is_distributed, expected_mode, monkeypatch
):
    monkeypatch.setattr(torch, "compile", Mock())
    monkeypatch.setattr(torch.nn.parallel, "DistributedDataParallel", Mock())
    monkeypatch.setattr(train_gpt, "IS_DISTRIBUTED", is_distributed)
    session = Mock(settings=train_gpt.Settings(**dict(device="cuda", compile=True) | settings))
    train_gpt.wrap_for_training("model", session)
    torch.compile.assert_called_once_with("model", mode=expected_mode)


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def test_fingerprint_ignores_tf32_and_restores_it(tf32, capsys):
    settings = dict(n_embd=32, steps=30, lr=0.03)
    train_on_fake_device("cuda", out="a", export="hf", **settings)
    run_tiny(out="b", **settings)
    assert read_log_column("a") != read_log_column("b")  # so it trained in TF32
    train_gpt.run(resume="a", steps=31, device="cpu")
    with use_fake_device("cuda"):
        train_gpt.run(resume="b", steps=31, device="cuda")
        train_gpt.run(init_from="hf", steps=0, sample_tokens=0)
    assert "warning" not in capsys.readouterr().out
    assert torch.get_float32_matmul_precision() == "high" and torch.backends.cuda.matmul.allow_tf32


def test_init_device_reports_torch_error(run_expecting_error):
    with use_fake_device("cuda") as device:
        assert contains_words(run_expecting_error(device="cuda:2"), "cuda:2")
        device.error = "CUDA error: no kernel image is available for execution on the device\n"
        assert contains_words(
            run_expecting_error(device="auto"), "no kernel image", "device", "cpu"
        )
    assert not Path("runs").exists()
