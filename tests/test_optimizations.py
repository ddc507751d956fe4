"""Each optimization against its reference implementation."""

import os
import shutil
import sys
from functools import partial

import pytest
import torch
from support.edits import import_patched_script, replace_loss
from support.helpers import (
    FULL_STEP_COUNT,
    SCRIPT,
    TINY,
    assert_close_losses_and_gradients,
    make_frozen_settings,
    read_log_column,
    run_tiny,
)
from support.processes import run_cli

import train_gpt


def get_attention_flags():
    cuda = torch.backends.cuda
    return cuda.flash_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()


@pytest.mark.parametrize(
    "precision, T, uses_math", [("bf16", 256, True), ("bf16", 257, False), ("fp32", 8, False)]
)
def test_math_attention_applies_to_short_bf16_runs_only(
    precision, T, uses_math, add_pre_forward_hook, run_expecting_error
):
    initial_flags, training_flags = get_attention_flags(), set()
    add_pre_forward_hook(
        lambda model, _: model.training and training_flags.add(get_attention_flags())
    )
    settings = dict(precision=precision, T=T, B=1, block_size=257, steps=2, save=False)
    run_tiny(**settings)
    assert (
        training_flags == {(False, True) if uses_math else initial_flags}
        and get_attention_flags() == initial_flags
    )
    run_expecting_error(**settings | dict(lr=1e30, steps=9))
    assert get_attention_flags() == initial_flags


def test_math_attention_in_bf16_matches_flash_attention(monkeypatch):
    settings = make_frozen_settings(**TINY | dict(T=32, steps=12)) | dict(precision="bf16")
    run_tiny(**settings, out="a")
    monkeypatch.setattr(train_gpt, "wrap_for_training", lambda model, *_: model)
    run_tiny(**settings, out="b")
    assert read_log_column("a") != read_log_column("b")
    assert_close_losses_and_gradients("a", "b", loss_tolerance=0.005)


def test_gpt_forward_needs_no_host_synchronization():
    """Meta tensors hold no values, so any operation that synchronizes with the host raises."""
    model = run_tiny(steps=1, save=False).to("meta")
    x = torch.zeros(2, 8, dtype=torch.long, device="meta")
    model(x, x)[1].backward()
    assert model.wte.weight.grad.shape == (50257, 16)


@pytest.mark.parametrize("variables, spin_count", [({}, 1000), (dict(GOMP_SPINCOUNT="7"), 7)])
def test_import_sets_spin_count_unless_overridden(variables, spin_count):
    environment = {
        k: v for k, v in os.environ.items() if k not in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")
    }
    environment |= variables | dict(OMP_DISPLAY_ENV="verbose", PYTHONPATH=str(SCRIPT.parent))
    stderr = run_cli({}, [sys.executable, "-c", "import train_gpt"], env=environment).stderr
    if "GOMP_SPINCOUNT" not in stderr:
        pytest.skip("this torch does not use GNU OpenMP")
    assert f"GOMP_SPINCOUNT = '{spin_count}'" in stderr


@pytest.fixture
def skip_code_generation(monkeypatch):
    """Trace without inductor, which is slow. The test of the sampled softmax's graph uses it."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))


def test_compile_matches_eager_losses(skip_code_generation):
    run_tiny(out="a", n_layer=1)
    shift = "100 * torch.compiler.is_compiling()"  # which does not change the gradient
    script = import_patched_script(replace_loss(f"F.cross_entropy(logits, targets) + {shift}"))
    script.run(**TINY | dict(out="b", n_layer=1, compile=True, sample_tokens=2))
    assert read_log_column("b") == pytest.approx(
        [loss + 100 for loss in read_log_column("a")], abs=1e-4
    )


@pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "g++")), reason="needs a C++ compiler")
def test_compile_traces_one_graph_for_each_softmax():
    settings = dict(n_layer=1, sampled_softmax=256, val_fraction=0.2, eval_every=2)
    settings |= dict(steps=FULL_STEP_COUNT + 4)
    run_tiny(out="a", **settings)

    torch.compiler.reset()
    stats = torch._dynamo.utils.counters["stats"]
    stats.clear()
    run_tiny(out="b", compile=True, **settings)
    assert stats["unique_graphs"] == 2
    for name in ("loss", "val_loss"):
        assert read_log_column("b", name) == pytest.approx(read_log_column("a", name), abs=1e-4)


def test_compile_reports_missing_compiler(monkeypatch, run_expecting_error):
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", ("no-such-compiler",))
    monkeypatch.setattr("torch._inductor.config.fx_graph_cache", False)
    monkeypatch.setattr(train_gpt.GPT, "forward", lambda model, x, y: (x, model.ln_f.bias.sum()))
    assert "compiler" in run_expecting_error(compile=True)
