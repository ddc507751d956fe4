"""The fingerprint detects weights that are loaded under code with different predictions."""

import os
import re
from pathlib import Path

import pytest
import torch
from support.edits import (
    UNTIED_HEAD,
    append_to_init,
    import_patched_script,
    replace_activation,
    replace_block_input,
    replace_head_input,
    replace_layer,
    use_sliding_window_attention,
)
from support.helpers import TINY, assert_same_run, contains_words, read_checkpoint, run_tiny
from support.processes import run_cli

import train_gpt

MODEL_EDITS = {
    "squared ReLU": replace_activation("F.relu(x).square()"),
    "untied head": UNTIED_HEAD,
    "sliding-window attention": use_sliding_window_attention(6),
    "an extra layer": append_to_init("self.ln_f = nn.Sequential(self.ln_f, nn.Linear(16, 16))"),
}
LOAD = dict(steps=0, sample_tokens=0, device="cpu")


@pytest.mark.parametrize("name", MODEL_EDITS)
def test_load_model_weights_detects_edited_code(name, run_expecting_error, capsys):
    script = import_patched_script(MODEL_EDITS[name])
    script.run(**TINY | dict(out="trained"))
    before = Path("trained/checkpoint.pt").read_bytes()
    for job in (dict(resume="trained"), dict(init_from="trained/checkpoint.pt", export="hf")):
        assert contains_words(run_expecting_error(job, steps=9), "edits", "trained", "script.py")
    assert Path("trained/checkpoint.pt").read_bytes() == before and not Path("hf").exists()
    assert Path("trained/script.py").read_text() == Path(script.__file__).read_text()

    capsys.readouterr()
    for settings in (dict(steps=0, val_fraction=0.2), dict(steps=1, out="edited")):
        train_gpt.run(init_from="trained", **settings)
        (warning,) = re.findall("changes the predictions.*", capsys.readouterr().out)
        assert contains_words(warning, "trained", "script.py")
    train_gpt.run(resume="edited", steps=2)  # which is a run of this code
    train_gpt.run(init_from="edited", **LOAD)
    assert "predictions" not in capsys.readouterr().out


def test_resume_accepts_edit_that_preserves_logits():
    run_tiny(out="a", steps=3)
    import_patched_script(replace_block_input("1.0 * x")).run(resume="a", steps=6)
    run_tiny(out="b")
    assert_same_run("a", "b")


def test_init_from_loads_matching_keys_and_warns_of_changed_predictions(capsys):
    run_tiny(out="a")
    gain = append_to_init("self.gain = nn.Parameter(torch.ones(config.n_embd))")
    script = import_patched_script(
        replace_layer("ln_f", "nn.RMSNorm"), gain, replace_head_input("x * self.gain")
    )
    model = script.run(init_from="a", **LOAD)
    assert torch.equal(model.gain, torch.ones(16))
    assert torch.equal(model.ln_f.weight, read_checkpoint("a")["model"]["ln_f.weight"])
    assert "changes the predictions of a" in capsys.readouterr().out


def test_fingerprint_tolerates_other_precision_and_kernels():
    run_tiny(out="a", steps=40, n_embd=64, precision="bf16")
    scalar_kernel_environment = os.environ | dict(
        ATEN_CPU_CAPABILITY="default", ONEDNN_MAX_CPU_ISA="SSE41"
    )
    run_cli(dict(resume="a", steps=41, precision="fp32"), env=scalar_kernel_environment)
    train_gpt.run(resume="a", steps=42, precision="bf16")
    assert read_checkpoint("a")["step"] == 42
