"""A reader's edit takes effect everywhere, or is rejected with a one-line error."""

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
    contains_words,
    decode_greedy,
    read_checkpoint,
    read_log_column,
    run_tiny,
)

import train_gpt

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
    "custom Linear": [add_top_level_code(CUSTOM_LINEAR), replace_layer("c_fc", "CustomLinear")],
}


@pytest.mark.parametrize("name", EDITS)
def test_edit_applies_to_training_validation_sampling_and_resume(name, tokenizer):
    script = (
        import_patched_script(*EDITS[name])
        if name == "n_layer"
        else import_patched_script(*EDITS[name], n_layer=2)
    )
    run_tiny(**RUN, lr=1e-3, out="unedited")
    model = script.run(**RUN, out="a")
    assert read_log_column("a") != read_log_column("unedited")

    # Training: the chapter's loop, on a separately built reference model.
    torch.manual_seed(42)
    reference_model = script.GPT(
        script.GPTConfig(block_size=32, n_head=2, n_embd=16) if name != "n_layer" else model.config
    )
    tokens = torch.tensor(tokenizer.encode(Path("text.txt").read_text()))
    train_token_count = int(len(tokens) * 0.8)
    loader = script.DataLoaderLite(4, 16, tokens[:train_token_count])
    optimizer = torch.optim.AdamW(reference_model.parameters(), script.Settings.lr)
    for logged in read_log_column("a"):
        loss = reference_model(*loader.next_batch())[1]
        assert logged == pytest.approx(loss.item(), abs=0.05 if "dropout" in name else 1e-4)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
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
    text = decode_greedy(reference_model, tokenizer.encode("Speak"), 12)
    assert actual == tokenizer.decode(text)
    torch.testing.assert_close(logits[-1], reference_model(torch.tensor([text[:-1]]))[0][0, -1])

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
    "custom", ["AdamW(model.parameters(), 0.02)", "SGD(parameters, 0.02, 0.9)"]
)
def test_edited_optimizer_trains_and_resumes(custom):
    script = import_patched_script(replace_call("AdamW", custom))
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


def test_earlier_edit_applies_to_init_from_but_not_resume(run_expecting_error):
    script = import_patched_script(n_layer=6, lr=0.5)
    script.run(**TINY | dict(out="a"))
    script.run(resume="a", steps=7)
    assert read_log_column("a", "lr") == [0.01] * 7
    for steps in (0, 1):
        assert contains_words(
            run_expecting_error({}, script, init_from="a", steps=steps), "n_layer", 2
        )


def test_run_keeps_settings_after_edits_are_reverted():
    import_patched_script(**TINY).run(out="a")
    train_gpt.run(resume="a", steps=7)
    train_gpt.run(init_from="a", out="b", steps=1)
    assert read_log_column("a", "lr") == [0.01] * 7 and read_log_column("b", "lr") == [0.01]
    assert read_checkpoint("b")["text"] == read_checkpoint("a")["text"]


def test_edited_lr_overrides_inherited_lr():
    script = import_patched_script(patch_setting("lr", 3e-4))
    script.run(**TINY | dict(out="a"))
    script.run(init_from="a", out="b", steps=1)
    assert read_log_column("b", "lr") == [3e-4]


def test_sample_excludes_padding_ids():
    model = run_tiny(vocab_size=50304, steps=1, save=False)
    model.lm_head.register_forward_hook(
        lambda _, __, output: output + 99 * (torch.arange(50304) > 50256)
    )
    assert len(train_gpt.sample(model, "", sample_tokens=9)) >= 9  # a padding id has no text


@pytest.mark.parametrize("annotated", [True, False])
@pytest.mark.parametrize(
    "name, value", [("T", 1e3), ("lr", "3e-4"), ("prompt", None), ("shuffle", "no")]
)
def test_validate_setting_rejects_edit_of_wrong_type(name, value, annotated, run_expecting_error):
    assert contains_words(
        run_expecting_error({}, import_patched_script(patch_setting(name, value, annotated))), name
    )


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


def test_resume_works_from_file_edits():
    run_tiny(out="a", steps=3)
    import_patched_script(patch_setting("steps", 5), resume="a").main([])
    assert read_checkpoint("a")["step"] == 5


@pytest.mark.parametrize("init_from", ["a", ""])
def test_resume_works_for_init_from_set_in_file(init_from):
    def script(**settings):
        return import_patched_script(
            *[patch_setting(name, value) for name, value in settings.items()]
        )

    run_tiny(out="a")
    script(init_from="a").run(out="b", steps=2)
    script(init_from=init_from, resume="b").run(steps=4)
    train_gpt.run(init_from="a", out="c", steps=4)
    assert_same_run("b", "c")


def test_resume_prefers_flag_then_edit_then_checkpoint():
    run_tiny(out="a", steps=2)
    script = import_patched_script(patch_setting("lr", 0.005))
    script.run(resume="a", steps=3)
    script.run(resume="a", steps=4, lr=0.002)
    script.run(resume="a", steps=5)  # the edit is now older than the saved run
    assert read_log_column("a", "lr") == [0.01, 0.01, 0.005, 0.002, 0.002]


def test_edited_lr_schedule_is_logged_and_resumes():
    function = import_patched_script(replace_call("lr_factor", "2 / (step + 1)"))
    loop = import_patched_script(
        insert_before_update(
            "for group in optimizer.param_groups: group['lr'] = 0.01 * (2 / (step + 1))"
        )
    )
    for optimizer in ("adamw", "muon"):
        a, b, c = (f"{optimizer}_{name}" for name in "abc")
        function.run(**TINY | dict(out=a, optimizer=optimizer))
        loop.run(**TINY | dict(out=b, optimizer=optimizer, steps=3))
        loop.run(resume=b, steps=6)
        run_tiny(out=c, optimizer=optimizer, lr=0.02)
        assert read_log_column(b, "lr") == [0.01 * (2 / (step + 1)) for step in range(6)]
        assert_same_run(a, b)
        assert (
            read_log_column(b)[:2] == read_log_column(c)[:2]
            and read_log_column(b)[2] != read_log_column(c)[2]
        )


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "custom",
    [
        "StepLR(optimizer, 2, 0.5)",
        "CosineAnnealingLR(optimizer, 6)",
        "OneCycleLR(optimizer, 0.03, total_steps=6)",  # which also schedules beta1
    ],
)
def test_edited_scheduler_matches_reference_loop_and_resumes(custom):
    script = import_patched_script(replace_call("LambdaLR", custom))
    script.run(**TINY | dict(out="a", input=SCRIPT.with_name("input.txt")))

    torch.manual_seed(42)
    model, loader = (
        script.GPT(script.GPTConfig(**TINY_ARCHITECTURE)),
        train_gpt.DataLoaderLite(4, 8),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = eval(f"torch.optim.lr_scheduler.{custom}")
    for logged, lr in zip(read_log_column("a"), read_log_column("a", "lr"), strict=True):
        loss = model(*loader.next_batch())[1]
        assert (logged, lr) == pytest.approx((loss.item(), *scheduler.get_last_lr()), rel=1e-5)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    muon = TINY | dict(optimizer="muon", embedding_lr_scale=2)
    script.run(**muon | dict(out="b"))
    script.run(**muon | dict(out="c", steps=3))
    script.run(resume="c", steps=6)
    assert_same_run("b", "c")


def test_train_exposes_logits_loss_and_one_parameter_group(capsys):
    shown = insert_before_update(
        "print('seen', *logits.shape, len(optimizer.param_groups), loss.item())"
    )
    import_patched_script(shown).run(
        **TINY | dict(input=SCRIPT.with_name("input.txt"), B=64, T=32, steps=1)
    )
    assert f"seen 64 32 50257 1 {read_log_column('runs/1')[0]}\n" in capsys.readouterr().out


def test_train_saves_after_break():
    import_patched_script(insert_after_step("if step == 2: break")).run(**TINY | dict(out="a"))
    assert read_checkpoint("a")["step"] == 3
    train_gpt.run(resume="a")
    run_tiny(out="b")
    assert_same_run("a", "b")


def test_run_preserves_float32_matmul_precision(add_pre_forward_hook):
    seen = set()
    add_pre_forward_hook(lambda *_: seen.add(torch.get_float32_matmul_precision()))
    torch.set_float32_matmul_precision("high")
    try:
        run_tiny(save=False)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {"high"}


def test_validation_and_saving_keep_each_module_mode():
    script = import_patched_script(insert_before_loop("model.h[0].eval(); model.h[0].mlp.train()"))
    settings = TINY | dict(dropout=0.3, val_fraction=0.2, steps=3)
    script.run(**settings, out="a", eval_every=0)
    script.run(**settings, out="b", eval_every=1, save_every=1)
    assert_same_run("a", "b")
    train_gpt.run(**settings, out="unedited")
    assert read_log_column("a") != read_log_column("unedited")
