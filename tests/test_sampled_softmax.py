"""The sampled softmax against the full softmax, and the edits that it keeps or rejects."""

import itertools
import json
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from support.edits import (
    HEAD_BIAS,
    SOURCE,
    UNTIED_HEAD,
    add_setting,
    append_to_init,
    import_patched_script,
    insert_before_forward,
    insert_before_loop,
    insert_before_update,
    replace_activation,
    replace_attention_arguments,
    replace_block_input,
    replace_call,
    replace_head_input,
    replace_loss,
)
from support.helpers import (
    FULL_STEP_COUNT,
    TINY,
    assert_same_run,
    contains_words,
    make_tiny_model,
    read_checkpoint,
    read_log_column,
    run_tiny,
)

import train_gpt

FULL = TINY | dict(steps=FULL_STEP_COUNT + 3, B=2)
SAMPLED = FULL | dict(sampled_softmax=256)


def make_estimator(class_count):
    """Return a model, a function that estimates its loss, and a batch of frequent token ids."""
    model = make_tiny_model()
    tokens = torch.randint(100, (5000,))
    settings = train_gpt.Settings(device="cpu", T=8, sampled_softmax=class_count)
    train_gpt.enable_sampled_softmax(model, tokens.to(torch.uint16), settings)
    sampled_softmax = model.estimate_loss
    model.estimate_loss = None
    seeds = itertools.count()

    def estimate_loss(x, y):
        sampled_softmax.sample_noise(next(seeds))
        with patch.object(model, "estimate_loss", sampled_softmax):
            return model(x, y)[1]

    return model, estimate_loss, tokens[:32].view(4, 8), tokens[1:33].view(4, 8)


@torch.no_grad()
def test_sampled_softmax_denominator_is_unbiased():
    """For one target, exp(loss) is the denominator divided by a constant."""
    model, estimate_loss, x, y = make_estimator(class_count=16)
    x, y = x[:1, :1], y[:1, :1]
    estimates = torch.stack([estimate_loss(x, y).exp() for _ in range(1500)])
    ratios = estimates / model(x, y)[1].exp()
    assert ratios.std() > 0.1
    assert ratios.mean().item() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("class_count, tolerance", [(2048, 0.05), (50257, 1e-3), (10**6, 1e-3)])
def test_sampled_softmax_approximates_loss_and_gradients(class_count, tolerance):
    model, estimate_loss, x, y = make_estimator(class_count)
    expected_loss = model(x, y)[1]
    assert estimate_loss(x, y).item() == pytest.approx(expected_loss.item(), abs=tolerance)

    parameters = list(model.parameters())
    expected_gradients = torch.autograd.grad(expected_loss, parameters)
    draw_count = 64 if class_count < 50257 else 1
    mean_loss = sum(estimate_loss(x, y) for _ in range(draw_count)) / draw_count
    gradients = torch.autograd.grad(mean_loss, parameters)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        assert (gradient - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("B, T", [(1, 1), (16, 32)])
def test_sampled_softmax_handles_more_targets_than_classes(B, T):
    model, estimate_loss, _, _ = make_estimator(class_count=1)
    y = torch.randperm(50257)[: B * T].view(B, T)
    tolerance = 0.1 if T > 1 else 3  # one target has one sampled class
    assert estimate_loss(y, y).item() == pytest.approx(model(y, y)[1].item(), abs=tolerance)


@pytest.mark.parametrize("settings", [{}, dict(B=2, grad_accum=2), dict(precision="bf16")], ids=str)
def test_training_loss_estimates_exact_loss(settings, monkeypatch):
    exact_losses = []
    estimate_loss = train_gpt.SampledSoftmax.__call__

    def record_exact_loss(self, x, head, targets):
        exact_losses.append(F.cross_entropy((x @ head.T).flatten(0, 1), targets.flatten()).item())
        return estimate_loss(self, x, head, targets)

    monkeypatch.setattr(train_gpt.SampledSoftmax, "__call__", record_exact_loss)
    run_tiny(input="", out="a", steps=FULL_STEP_COUNT + 10, sampled_softmax=2048, **settings)
    losses = read_log_column("a")
    expected = torch.tensor(exact_losses).view(10, -1).mean(1).tolist()
    assert losses[FULL_STEP_COUNT:] == pytest.approx(expected, abs=0.15)
    assert expected[-1] < losses[0] - 1


def test_first_steps_and_validation_use_full_softmax():
    for out, settings in dict(full=FULL, sampled=SAMPLED).items():
        train_gpt.run(**settings, out=out)
        train_gpt.run(**settings | dict(lr=0, val_fraction=0.2, out=f"constant_{out}"))
    pairs = zip(read_log_column("full"), read_log_column("sampled"), strict=True)
    assert [a == b for a, b in pairs] == [True] * FULL_STEP_COUNT + [False] * 3
    expected = read_log_column("constant_full", "val_loss")
    assert read_log_column("constant_sampled", "val_loss") == expected


HALVE_LOGITS = "lm_head.register_forward_hook(lambda _, __, logits: logits / 2)"
REJECTED_EDITS = {
    "head bias": HEAD_BIAS,
    "scaled logits": ("self.lm_head(x)", "self.lm_head(x) / 2"),
    "tanh": ("self.lm_head(x)", "self.lm_head(x).tanh()"),
    "label smoothing": replace_loss("F.cross_entropy(logits, targets, label_smoothing=0.1)"),
    "head hook": append_to_init(f"self.{HALVE_LOGITS}"),
    "head hook in train": insert_before_loop(f"model.{HALVE_LOGITS}"),
    "forward without the branch": ("if self.estimate_loss and", "if False and"),
    "eval mode": replace_call("model.train", "model.eval()"),
}


def assert_rejected(message):
    assert contains_words(message, "sampled_softmax=256", 0, "PRESETS", "flag", "baseline")
    assert not list(Path().glob("runs/*/*.pt"))


@pytest.mark.parametrize("name", REJECTED_EDITS)
def test_edit_to_head_or_loss_is_rejected_before_first_sampled_step(name, run_expecting_error):
    script = import_patched_script(REJECTED_EDITS[name])
    assert_rejected(run_expecting_error(SAMPLED, script))
    assert read_log_column("runs/1", "step") == list(range(FULL_STEP_COUNT))


def test_script_without_source_file_trains_with_sampled_softmax():
    namespace = dict(__name__="train_gpt")
    exec(SOURCE, namespace)
    namespace["run"](**SAMPLED, out="a")
    train_gpt.run(**SAMPLED, out="b")
    assert_same_run("a", "b")


def test_edited_loss_samples_and_resumes_with_full_softmax(run_expecting_error):
    script = import_patched_script(REJECTED_EDITS["label smoothing"])
    train_gpt.run(**SAMPLED, out="a")
    script.run(resume="a", sample_tokens=1)
    steps = SAMPLED["steps"] + 1
    assert_rejected(run_expecting_error({}, script, resume="a", steps=steps))
    script.run(resume="a", steps=steps, sampled_softmax=0)
    assert read_checkpoint("a")["settings"]["sampled_softmax"] == 0


NEUTRAL_EDITS = [
    insert_before_update("print(step, loss.item(), model.h[0].mlp.c_fc.weight.grad.norm())"),
    insert_before_update("print(model(x)[0].max(), sample(model, 'a', sample_tokens=1))"),
    insert_before_forward("print(model(x, targets=y)[1], torch.rand(()))"),
    append_to_init("self.lm_head.register_forward_hook(lambda _, __, logits: logits)"),
    ("self.lm_head(x)", "F.linear(x, self.wte.weight)"),
    ("return DataLoaderLite(B, T, tokens)", "return make_opaque_loader(B, T, tokens)"),
    (
        "def load_tokens",
        """def make_opaque_loader(B, T, tokens):
    methods = dict(B=B, T=T, current_position=0, next_batch=DataLoaderLite(B, T, tokens).next_batch)
    return type("LoaderWithoutTokens", (), methods)

def load_tokens""",
    ),
]


def test_prints_probes_and_equivalent_code_leave_run_bit_identical():
    train_gpt.run(**SAMPLED, out="a")
    import_patched_script(*NEUTRAL_EDITS).run(**SAMPLED, out="b")
    assert_same_run("a", "b")


def test_train_gets_logits_only_from_full_softmax():
    probe = "shapes.append((getattr(logits, 'shape', None), session.model(x)[0].shape))"
    script = import_patched_script(insert_before_update(probe))
    script.shapes = []
    script.run(**SAMPLED, save=False)
    shape = (2, 8, 50257)
    assert script.shapes == [(shape, shape)] * FULL_STEP_COUNT + [(None, shape)] * 3


def test_run_trains_plain_gpt_and_returns_it_with_full_softmax():
    script = import_patched_script(insert_before_update("assert type(model) is GPT"))
    model = script.run(**SAMPLED, save=False).train()
    x = torch.zeros(1, 8, dtype=torch.long)
    assert model(x, x)[0].shape == (1, 8, 50257)


COMPATIBLE_EDITS = {
    "model": [
        replace_activation("F.relu(x)"),
        replace_attention_arguments("is_causal=T > 1, scale=1"),
        ("x = x + self.drop(self.attn", "x = self.drop(self.attn"),
    ],
    "forward before the head": [
        add_setting("gain: float = 1.5"),
        replace_block_input("x.tanh()"),
        replace_head_input("x * self.config.gain"),
    ],
    "untied head": [UNTIED_HEAD],
    "masked targets": [("return x, y", "return x, y.masked_fill(y == 198, -100)")],
}


@pytest.mark.parametrize("name", COMPATIBLE_EDITS)
def test_other_edit_takes_effect_with_sampled_softmax(name):
    script = import_patched_script(*COMPATIBLE_EDITS[name])
    script.run(**FULL, out="full")
    script.run(**FULL, out="sampled", sampled_softmax=50257)
    expected = read_log_column("full")
    assert expected != read_log_column("sampled") == pytest.approx(expected, abs=1e-3)


def test_init_from_resolves_preset_to_full_softmax_unless_overridden(capsys):
    train_gpt.run(**TINY | dict(preset="small", out="source", steps=1))
    settings = dict(preset="small", init_from="source", steps=1, sample_tokens=0)
    for out, overrides, expected in [("a", {}, 0), ("b", dict(sampled_softmax=256), 256)]:
        capsys.readouterr()
        train_gpt.run(**settings, **overrides, out=out)
        train_gpt.run(resume=out, steps=FULL_STEP_COUNT + 2)
        assert json.loads(Path(out, "settings.json").read_text())["sampled_softmax"] == expected
        assert capsys.readouterr().out.count("using sampled softmax") == bool(expected)


def test_sampled_softmax_resumes_exactly_and_exports():
    settings = SAMPLED | dict(optimizer="muon", shuffle=True, val_fraction=0.2, grad_accum=2)
    train_gpt.run(**settings, out="a")
    train_gpt.run(**settings | dict(out="b", steps=3))
    train_gpt.run(resume="b", steps=FULL_STEP_COUNT + 1)
    train_gpt.run(resume="b", steps=SAMPLED["steps"], export="hf")
    assert_same_run("a", "b")
    exported = train_gpt.run(init_from="hf", steps=0, sample_tokens=0, device="cpu")
    assert torch.equal(exported.lm_head.weight, read_checkpoint("a")["model"]["lm_head.weight"])
