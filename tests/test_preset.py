"""The preset."""

import json
from pathlib import Path

from support.edits import import_patched_script
from support.helpers import (
    assert_same_run,
    contains_words,
    parse_eval_loss,
    read_checkpoint,
    read_log_column,
    run_tiny,
)

import train_gpt


def test_preset_equals_its_values_as_flags(capsys, run_expecting_error):
    overrides = dict(steps=3, n_layer=1, eval_batches=1, sample_tokens=2, device="cpu")
    train_gpt.main(
        [
            "--steps=3",
            "--preset=small",
            "--n-layer=1",
            "--eval-batches=1",
            "--sample-tokens=2",
            "--device=cpu",
            "--out=a",
        ]
    )
    assert "sample:" in capsys.readouterr().out and len(read_log_column("a", "val_loss")) == 2
    train_gpt.run(**train_gpt.PRESETS["small"] | overrides | dict(out="b"))
    assert_same_run("a", "b")
    assert json.loads(Path("a/settings.json").read_text()).items() >= overrides.items()
    assert contains_words(run_expecting_error(preset="huge"), "preset", "small")


TINY_SETTINGS = dict(input="text.txt", n_embd=8, B=2, T=8, stride=4, sample_tokens=0, device="cpu")


def test_edits_take_precedence_over_preset(capsys):
    edits = dict(steps=3, lr=1e-2, n_layer=2)
    import_patched_script(preset="small", **edits).run(**TINY_SETTINGS, out="a")
    assert contains_words(
        capsys.readouterr().out.split("step 0")[0], "preset small", "optimizer='muon'"
    )
    train_gpt.run(**TINY_SETTINGS, **edits, preset="small", out="b")
    assert_same_run("a", "b")
    assert read_checkpoint("a")["settings"] | dict(out="b") == read_checkpoint("b")["settings"]


def test_preset_trains_only_its_own_runs_and_samples_any(run_expecting_error, capsys):
    script = import_patched_script(preset="small")
    script.run(**TINY_SETTINGS, steps=1, out="own")
    script.run(init_from="own", steps=1, sample_tokens=0, out="tuned")
    assert read_log_column("tuned", "lr") == [train_gpt.PRESETS["small"]["lr"]]

    run_tiny(out="other", export="hf")  # whose block_size is less than the preset's T
    for source in (dict(init_from="other"), dict(init_from="hf"), dict(resume="other", steps=7)):
        assert contains_words(run_expecting_error(source, script), "preset")

    Path("text.txt").unlink()
    sampling_script = import_patched_script(preset="small", steps=0)
    for source in ("own", "other", "hf"):
        sampling_script.run(init_from=source, sample_tokens=2)
    script.run(resume="other", sample_tokens=2)
    assert capsys.readouterr().out.count("sample:") == 4 and not Path("runs").exists()


def test_preset_reaches_1_80_nats_per_character(shakespeare, capsys):
    settings = dict(input=shakespeare, val_fraction=0.10668, sample_tokens=0)
    train_gpt.run(preset="small", eval_every=0, out="a", steps=150, **settings)
    train_gpt.run(init_from="a", steps=0, **settings)
    loss, token_count = parse_eval_loss(capsys.readouterr().out)
    assert token_count == 36_060 and loss * 0.3233 <= 1.80
