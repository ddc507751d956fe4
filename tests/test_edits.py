"""A reader's edit takes effect everywhere, or is rejected with a one-line error."""

from functools import cache
from itertools import groupby
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.edits import (
    HEAD_BIAS,
    UNTIED_HEAD,
    add_setting,
    add_top_level_code,
    append_to_init,
    import_patched_script,
    insert_after_step,
    insert_before_loop,
    insert_before_update,
    patch_setting,
    replace_activation,
    replace_attention_arguments,
    replace_block_input,
    replace_call,
    replace_head_input,
    replace_layer,
    replace_loss,
    use_sliding_window_attention,
)
from support.helpers import (
    SCRIPT,
    TINY,
    TINY_ARCHITECTURE,
    assert_same_run,
    decode_greedy,
    read_checkpoint,
    read_log_column,
    run_reference_loop,
    run_tiny,
)

import train_gpt
from train_gpt import Settings, load_tokens

RUN = {k: v for k, v in TINY.items() if k not in ("lr", "n_layer")} | dict(T=16, val_fraction=0.2)
CUSTOM_LINEAR = """class CustomLinear(nn.Linear):
    def forward(self, x):
        return 9 * super().forward(x).sin()"""
EDITS = {
    "label smoothing": [replace_loss("F.cross_entropy(logits, targets, label_smoothing=0.2)")],
    "untied head": [UNTIED_HEAD],
    "a head of two layers": [
        append_to_init("self.lm_head = nn.Sequential(nn.Tanh(), self.lm_head)")
    ],
    "functional dropout": [replace_activation("F.gelu(F.dropout(x, 0.3, self.training))")],
    "dropout": [patch_setting("dropout", 0.2)],
    "n_layer": [patch_setting("n_layer", 3)],
    "lr": [patch_setting("lr", 3e-4, annotated=True)],
    "unannotated lr": [patch_setting("lr", 3e-4)],
    "head bias": [HEAD_BIAS],
    "RMSNorm": [replace_layer(name, "nn.RMSNorm") for name in ("ln_1", "ln_2", "ln_f")],
    "vocab_size": [patch_setting("vocab_size", 50304, annotated=True)],
    "a parameter and a buffer": [
        append_to_init("self.gain = nn.Parameter(torch.ones(()))"),
        append_to_init("self.register_buffer('seen', torch.zeros(()))"),
        replace_head_input("x * self.gain + self.seen.add_(self.training)"),
    ],
    "positions that ignore cache_position": [
        replace_block_input("x + torch.sin(torch.arange(x.size(1))[:, None] * torch.arange(16))")
    ],
    "a mask that is incompatible with the KV cache": [use_sliding_window_attention(3)],
    "no causal mask": [replace_attention_arguments("is_causal=False")],
    "custom Linear": [add_top_level_code(CUSTOM_LINEAR), replace_layer("c_fc", "CustomLinear")],
}


@cache
def get_unedited_losses():
    run_tiny(**RUN, lr=1e-3, out="unedited")
    return read_log_column("unedited")


@pytest.mark.parametrize("name", EDITS)
def test_edit_applies_to_training_validation_sampling_and_resume(name, tokenizer):
    script = (
        import_patched_script(*EDITS[name])
        if name == "n_layer"
        else import_patched_script(*EDITS[name], n_layer=2)
    )
    model = script.run(**RUN, out="a")
    assert read_log_column("a") != get_unedited_losses()

    # Training: the chapter's loop, on a separately built reference model.
    torch.manual_seed(42)
    reference_model = script.GPT(
        script.GPTConfig(block_size=32, n_head=2, n_embd=16) if name != "n_layer" else model.config
    )
    tokens = torch.tensor(tokenizer.encode(Path("text.txt").read_text()))
    train_token_count = int(len(tokens) * 0.8)
    loader = script.DataLoaderLite(4, 16, tokens[:train_token_count])
    optimizer = torch.optim.AdamW(reference_model.parameters(), script.Settings.lr)
    expected, _ = run_reference_loop(reference_model, loader, optimizer, 6)
    assert read_log_column("a") == pytest.approx(expected, abs=0.05 if "dropout" in name else 1e-4)
    assert len(reference_model.h) == (3 if name == "n_layer" else 2)

    # Validation and sampling: the same, with the saved weights.
    reference_model.load_state_dict(read_checkpoint("a")["model"])
    reference_model.eval()
    rows = tokens[train_token_count:].unfold(0, 17, 16)
    expected = F.cross_entropy(
        reference_model(rows[:, :-1])[0].flatten(0, 1), rows[:, 1:].flatten()
    ).item()
    assert read_log_column("a", "val_loss")[-1] == pytest.approx(expected, abs=1e-5)
    loaded = script.run(init_from="a", steps=0, sample_tokens=0, device="cpu")
    logits = []
    with loaded.register_forward_hook(lambda _, __, output: logits.append(output[0][0, -1])):
        actual = script.sample(loaded, "Speak", temperature=0, sample_tokens=12, precision="fp32")
    greedy_tokens = decode_greedy(reference_model, tokenizer.encode("Speak"), 12)
    assert actual == tokenizer.decode(greedy_tokens)
    torch.testing.assert_close(
        logits[-1], reference_model(torch.tensor([greedy_tokens[:-1]]))[0][0, -1]
    )

    script.run(**RUN | dict(out="b", steps=3, sample_tokens=3))
    script.run(resume="b", steps=6)
    assert_same_run("a", "b")


def test_edited_forward_runs_for_every_pass(capsys):
    script = import_patched_script(
        replace_head_input("print('pass', self.training, targets is None) or x")
    )
    script.run(**TINY | dict(steps=2, val_fraction=0.05, sample_tokens=1, save=False))
    passes = [x for x in capsys.readouterr().out.splitlines() if x.startswith("pass")]
    training, evaluation, sampling = "pass True False", "pass False False", "pass False True"
    assert [line for line, _ in groupby(passes)] == [training, evaluation] * 2 + [sampling]
    assert passes.count(training) == 2


@pytest.mark.parametrize(
    "optimizer_call", ["AdamW(model.parameters(), 0.02)", "SGD(parameters, 0.02, 0.9)"]
)
def test_edited_optimizer_trains_and_resumes(optimizer_call):
    script = import_patched_script(replace_call("AdamW", optimizer_call))
    script.run(**TINY | dict(out="a", warmup_steps=4))
    assert read_log_column("a", "lr") == pytest.approx([0.005, 0.01, 0.015, 0.02, 0.02, 0.02])
    script.run(**TINY | dict(out="b", warmup_steps=4, steps=2))
    script.run(resume="b", steps=6)
    assert_same_run("a", "b")


def test_resume_restores_optimizer_state_that_is_not_a_tensor():
    adafactor = "Adafactor(parameters, 0.01, relative_step=False)"
    script = import_patched_script(
        add_top_level_code("from transformers.optimization import Adafactor"),
        replace_call("torch.optim.AdamW", adafactor),
    )
    script.run(**TINY | dict(out="a"))
    script.run(**TINY | dict(out="b", steps=3))
    script.run(resume="b", steps=6)
    assert type(read_checkpoint("b")["optimizer"]["state"]["wte.weight"]["step"]) is int
    assert_same_run("a", "b")


@pytest.mark.parametrize("prompt, count", [("Speak", 28), (" a" * 22, 6), (" a" * 29, 1)])
def test_sample_disables_kv_cache_for_sliding_window_attention(prompt, count, tokenizer):
    """Unlike a (T, T) mask, this one accepts any number of cached keys without an error."""
    mask = "attn_mask=torch.ones(T, k.size(2)).tril().triu(-23).bool() if T > 1 else None"
    script = import_patched_script(replace_attention_arguments(mask))
    model = script.run(**TINY | dict(T=32, save=False))
    passes = []
    with model.register_forward_hook(lambda _, __, output: passes.append(output[0][0, -1])):
        text = script.sample(model, prompt, temperature=0, sample_tokens=count)
    tokens = decode_greedy(model, tokenizer.encode(prompt), count)
    assert text == tokenizer.decode(tokens)
    torch.testing.assert_close(passes[-1], model(torch.tensor([tokens[:-1]]))[0][0, -1])


def test_added_setting_has_flag_and_is_inherited(capsys):
    script = import_patched_script(
        add_setting("gain: float = 1.0  # scales the logits"),
        replace_head_input("x * self.config.gain"),
    )
    with pytest.raises(SystemExit):
        script.main(["--help"])
    assert "scales the logits [1.0]" in capsys.readouterr().out
    run_tiny(out="before", steps=3)
    script.run(resume="before", steps=6)
    script.run(**TINY | dict(out="after", steps=3))
    train_gpt.run(resume="after", steps=6)
    assert_same_run("before", "after")
    script.run(**TINY | dict(out="a") | script.parse_flags(["--gain=2"]))
    assert script.run(init_from="a", steps=0).config.gain == 2


def test_edited_lr_schedule_is_logged_and_resumes():
    lr_factor_script = import_patched_script(replace_call("lr_factor", "2 / (step + 1)"))
    loop_script = import_patched_script(
        insert_before_update(
            "for group in optimizer.param_groups: group['lr'] = 0.01 * (2 / (step + 1))"
        )
    )
    for optimizer in ("adamw", "muon"):
        a, b, c = (f"{optimizer}_{name}" for name in "abc")
        lr_factor_script.run(**TINY | dict(out=a, optimizer=optimizer))
        loop_script.run(**TINY | dict(out=b, optimizer=optimizer, steps=3))
        loop_script.run(resume=b, steps=6)
        run_tiny(out=c, optimizer=optimizer, lr=0.02)
        assert read_log_column(b, "lr") == [0.01 * (2 / (step + 1)) for step in range(6)]
        assert_same_run(a, b)
        assert (
            read_log_column(b)[:2] == read_log_column(c)[:2]
            and read_log_column(b)[2] != read_log_column(c)[2]
        )


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "scheduler_call",
    [
        "StepLR(optimizer, 2, 0.5)",
        "CosineAnnealingLR(optimizer, 6)",
        "OneCycleLR(optimizer, 0.03, total_steps=6)",  # which also schedules beta1
    ],
)
def test_edited_scheduler_matches_reference_loop_and_resumes(scheduler_call):
    script = import_patched_script(replace_call("LambdaLR", scheduler_call))
    script.run(**TINY | dict(out="a"))

    torch.manual_seed(42)
    model = script.GPT(script.GPTConfig(**TINY_ARCHITECTURE))
    loader = train_gpt.DataLoaderLite(4, 8, load_tokens(Settings(input="text.txt")))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = eval(f"torch.optim.lr_scheduler.{scheduler_call}")
    losses, learning_rates = run_reference_loop(model, loader, optimizer, 6, scheduler)
    assert read_log_column("a") == pytest.approx(losses, rel=1e-5)
    assert read_log_column("a", "lr") == pytest.approx(learning_rates, rel=1e-5)

    muon_settings = TINY | dict(optimizer="muon", embedding_lr_scale=2)
    script.run(**muon_settings | dict(out="b"))
    script.run(**muon_settings | dict(out="c", steps=3))
    script.run(resume="c", steps=6)
    assert_same_run("b", "c")


def test_train_exposes_logits_loss_and_one_parameter_group(capsys):
    print_edit = insert_before_update(
        "print('seen', *logits.shape, len(optimizer.param_groups), loss.item())"
    )
    import_patched_script(print_edit).run(
        **TINY | dict(input=SCRIPT.with_name("input.txt"), B=64, T=32, steps=1)
    )
    assert f"seen 64 32 50257 1 {read_log_column('runs/1')[0]}\n" in capsys.readouterr().out


def test_train_saves_after_break():
    import_patched_script(insert_after_step("if step == 2: break")).run(**TINY | dict(out="a"))
    assert read_checkpoint("a")["step"] == 3
    train_gpt.run(resume="a")
    run_tiny(out="b")
    assert_same_run("a", "b")


def test_validation_and_saving_keep_each_module_mode():
    script = import_patched_script(insert_before_loop("model.h[0].eval(); model.h[0].mlp.train()"))
    settings = TINY | dict(dropout=0.3, val_fraction=0.2, steps=3)
    script.run(**settings, out="a", eval_every=0)
    script.run(**settings, out="b", eval_every=1, save_every=1)
    assert_same_run("a", "b")
    train_gpt.run(**settings, out="unedited")
    assert read_log_column("a") != read_log_column("unedited")
