"""Mixed precision and TF32."""

import pytest
import torch
from support.helpers import (
    TINY,
    assert_close_losses_and_gradients,
    make_frozen_settings,
    read_checkpoint,
    read_log_column,
    run_tiny,
)

import train_gpt


def test_run_preserves_float32_matmul_precision(add_pre_forward_hook):
    precisions = set()
    add_pre_forward_hook(lambda *_: precisions.add(torch.get_float32_matmul_precision()))
    torch.set_float32_matmul_precision("high")
    try:
        run_tiny(save=False)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert precisions == {"high"}


def test_bf16_keeps_weights_and_optimizer_state_in_fp32():
    settings = make_frozen_settings(**TINY)
    run_tiny(**settings, out="a")
    run_tiny(**settings | dict(out="b", precision="bf16"))
    assert read_log_column("a") != read_log_column("b")
    assert_close_losses_and_gradients("a", "b", loss_tolerance=0.02)

    checkpoint = read_checkpoint("b")
    tensors = [
        *checkpoint["model"].values(),
        *checkpoint["optimizer"]["state"]["wte.weight"].values(),
    ]
    assert {tensor.dtype for tensor in tensors} == {torch.float32}


@pytest.mark.parametrize(
    "feature, expected", [("avx2", "fp32"), ("avx512_bf16", "bf16"), ("amx_bf16", "bf16")]
)
def test_pick_precision_selects_bf16_only_if_native(feature, expected, monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True})
    run_tiny(precision="auto", steps=1, save=False)
    assert f"precision: {expected}\n" in capsys.readouterr().out


def test_pick_precision_selects_fp32_if_gpu_emulates_bf16(monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation
    )
    for device in ("cuda", "cuda:1"):
        assert train_gpt.pick_precision(device) == "fp32"
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    assert train_gpt.pick_precision("cuda:1") == "bf16"
