"""SampledSoftmax against the full softmax, and the edits that disable it."""

import functools
import inspect
from pathlib import Path

import pytest
import torch
from support.edits import (
    HEAD_BIAS,
    UNTIED_HEAD,
    add_setting,
    append_to_init,
    import_patched_script,
    insert_before_update,
    replace_activation,
    replace_attention_arguments,
    replace_call,
    replace_head_input,
    replace_loss,
)
from support.helpers import (
    TINY,
    assert_same_run,
    make_tiny_model,
    read_checkpoint,
    read_log_column,
    run_tiny,
)

import train_gpt

SAMPLED = TINY | dict(sampled_softmax=256)


def make_sampled_softmax(class_count):
    """Return a wrapped model and a batch. Token ids below 100 are frequent."""
    model = make_tiny_model()
    tokens = torch.randint(100, (5000,))
    wrapper = train_gpt.SampledSoftmax(model, tokens.to(torch.uint16), class_count)
    return wrapper, tokens[:32].view(4, 8), tokens[1:33].view(4, 8)


def get_softmax_notice(capsys):
    (line,) = [line for line in capsys.readouterr().out.splitlines() if " softmax: " in line]
    return line


def test_stored_checksum_is_current():
    checksum = train_gpt.compute_checksum(train_gpt.GPT.forward, train_gpt.train)
    assert checksum == train_gpt.UNMODIFIED_CHECKSUM, f"Set UNMODIFIED_CHECKSUM = {checksum:#x}"


@torch.no_grad()
def test_sampled_softmax_denominator_is_unbiased():
    """For one target, exp(loss) is the denominator divided by a constant."""
    wrapper, x, y = make_sampled_softmax(class_count=16)
    x, y = x[:1, :1], y[:1, :1]
    estimates = torch.stack([wrapper(x, y)[1].exp() for _ in range(1500)])
    ratios = estimates / wrapper.model(x, y)[1].exp()
    assert ratios.std() > 0.1
    assert ratios.mean().item() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("class_count, tolerance", [(2048, 0.05), (50257, 1e-3), (10**6, 1e-3)])
def test_sampled_softmax_approximates_loss_and_gradients(class_count, tolerance):
    wrapper, x, y = make_sampled_softmax(class_count)
    logits, loss = wrapper(x, y)
    expected_loss = wrapper.model(x, y)[1]
    assert logits is None and loss.item() == pytest.approx(expected_loss.item(), abs=tolerance)

    parameters = list(wrapper.parameters())
    expected_gradients = torch.autograd.grad(expected_loss, parameters)
    mean_loss = sum(wrapper(x, y)[1] for _ in range(64)) / 64
    gradients = torch.autograd.grad(mean_loss, parameters)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        assert (gradient - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("B, T", [(1, 1), (16, 32)])
def test_sampled_softmax_handles_more_targets_than_classes(B, T):
    wrapper, _, _ = make_sampled_softmax(class_count=1)
    y = torch.randperm(50257)[: B * T].view(B, T)
    tolerance = 0.1 if T > 1 else 3  # one target has one sampled class
    assert wrapper(y, y)[1].item() == pytest.approx(wrapper.model(y, y)[1].item(), abs=tolerance)


@pytest.mark.parametrize("settings", [{}, dict(B=2, grad_accum=2), dict(precision="bf16")], ids=str)
def test_training_loss_estimates_exact_loss(settings, monkeypatch):
    exact_losses = []
    forward = train_gpt.SampledSoftmax.forward

    def record_exact_loss(wrapper, x, y):
        exact_losses.append(wrapper.model(x, y)[1].item())
        return forward(wrapper, x, y)

    monkeypatch.setattr(train_gpt.SampledSoftmax, "forward", record_exact_loss)
    run_tiny(out="a", steps=30, sampled_softmax=2048, **settings)
    expected = torch.tensor(exact_losses).view(30, -1).mean(1).tolist()
    assert read_log_column("a") == pytest.approx(expected, abs=0.15)
    assert expected[-1] < expected[0] - 1


def test_validation_uses_full_softmax():
    run_tiny(out="full", lr=0, val_fraction=0.2)
    run_tiny(out="sampled", lr=0, val_fraction=0.2, sampled_softmax=64)
    assert read_log_column("sampled", "val_loss") == read_log_column("full", "val_loss")


DISABLING_EDITS = {
    "head bias": (HEAD_BIAS, "lm_head"),
    "two-layer head": (
        append_to_init("self.lm_head = nn.Sequential(nn.Tanh(), self.lm_head)"),
        "lm_head",
    ),
    "scaled logits": (replace_head_input("1.001 * x"), "modified"),
    "ignore_index": (
        replace_loss("F.cross_entropy(logits, targets, ignore_index=11)"),
        "modified",
    ),
    "label smoothing in training": (
        replace_loss("F.cross_entropy(logits, targets, label_smoothing=0.1 * self.training)"),
        "modified",
    ),
    "eval mode": (replace_call("model.train", "model.eval()"), "modified"),
}


@pytest.mark.parametrize("name", DISABLING_EDITS)
def test_edit_to_head_loss_or_loop_selects_full_softmax(name, capsys):
    edit, reason = DISABLING_EDITS[name]
    script = import_patched_script(edit)
    script.run(**TINY, out="a")
    script.run(**SAMPLED, out="b")
    notice = get_softmax_notice(capsys)
    assert "full softmax" in notice and reason in notice
    assert_same_run("a", "b")


def test_edited_loop_sees_token_ids_and_all_logits(tokenizer):
    script = import_patched_script(insert_before_update("global captured; captured = y, logits"))
    script.run(**SAMPLED | dict(steps=1, save=False))
    y, logits = script.captured
    assert y.flatten().tolist() == tokenizer.encode(Path("text.txt").read_text())[1:33]
    assert logits.shape == (4, 8, 50257)


COMPATIBLE_EDITS = {
    "MLP": replace_activation("F.relu(x)"),
    "attention": replace_attention_arguments("is_causal=T > 1, scale=1"),
    "block": ("x = x + self.drop(self.attn", "x = self.drop(self.attn"),
    "untied head": UNTIED_HEAD,
    "setting": add_setting("gain: float = 1.0"),
    "unindented comment": ("        for block in", "# a comment\n\n        for block in"),
    "formatting": ("x = block(x)", "x = block(\n    (x),\n)  # a comment"),
    "masked targets": ("return x, y", "return x, y.masked_fill(y == 198, -100)"),
}


@pytest.mark.parametrize("name", COMPATIBLE_EDITS)
def test_other_edit_takes_effect_with_sampled_softmax(name, capsys):
    script = import_patched_script(COMPATIBLE_EDITS[name])
    script.run(**TINY, out="full")
    script.run(**TINY, out="sampled", sampled_softmax=50257)
    assert "estimate" in get_softmax_notice(capsys)
    assert read_log_column("sampled") == pytest.approx(read_log_column("full"), abs=1e-3)


@pytest.mark.parametrize("patch", ["wraps", "partialmethod", "exec"])
def test_monkeypatched_or_unreadable_forward_selects_full_softmax(patch, monkeypatch, capsys):
    forward = train_gpt.GPT.forward
    namespace = dict(vars(train_gpt))
    exec("if True:\n" + inspect.getsource(forward), namespace)
    patches = {
        "wraps": functools.wraps(forward)(lambda *args: forward(*args)),
        "partialmethod": functools.partialmethod(forward),
        "exec": namespace["forward"],
    }
    monkeypatch.setattr(train_gpt.GPT, "forward", patches[patch])
    train_gpt.run(**SAMPLED, save=False)
    assert "full softmax" in get_softmax_notice(capsys)


def test_training_survives_incomplete_edit_saved_during_run():
    script = import_patched_script()
    path = Path(script.__file__)
    finish_step = script.Session.finish_step

    def save_incomplete_edit(*arguments):
        path.write_text(path.read_text().replace("x = block(x)", 'print("x'))
        finish_step(*arguments)

    script.Session.finish_step = save_incomplete_edit
    script.run(**SAMPLED, val_fraction=0.2, out="a")
    train_gpt.run(**SAMPLED, val_fraction=0.2, out="b")
    assert_same_run("a", "b")


def test_init_from_selects_full_softmax(capsys):
    run_tiny(out="source")
    run_tiny(init_from="source", out="a")
    train_gpt.run(**SAMPLED | dict(init_from="source", out="b", steps=3))
    assert "init_from" in get_softmax_notice(capsys)
    train_gpt.run(resume="b", steps=6)
    assert_same_run("a", "b")


def test_sampled_softmax_resumes_exactly_and_exports():
    settings = SAMPLED | dict(optimizer="muon", shuffle=True, val_fraction=0.2, grad_accum=2)
    train_gpt.run(**settings, out="a")
    train_gpt.run(**settings | dict(out="b", steps=3))
    train_gpt.run(resume="b", steps=6, export="hf")
    assert_same_run("a", "b")
    exported = train_gpt.run(init_from="hf", steps=0, sample_tokens=0, device="cpu")
    assert torch.equal(exported.lm_head.weight, read_checkpoint("a")["model"]["lm_head.weight"])
