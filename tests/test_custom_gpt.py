"""A GPT that a reader pastes in needs only `config` and the chapter's `forward`."""

from pathlib import Path

import pytest
import torch
from support.edits import import_patched_script, replace_model, replace_returned_logits
from support.helpers import FULL_STEP_COUNT, TINY, assert_same_run, decode_greedy, read_log_column

import train_gpt

CUSTOM_GPT = """
class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        C, T = config.n_embd, config.block_size
        self.norm = nn.LayerNorm(C)
        self.attention = nn.MultiheadAttention(C, config.n_head, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(C, 2 * C), nn.SiLU(), nn.Linear(2 * C, C))
        self.register_buffer("mask", torch.full((T, T), -math.inf).triu(1))

    def forward(self, x):
        y, T = self.norm(x), x.size(1)
        x = x + self.attention(y, y, y, attn_mask=self.mask[:T, :T])[0]
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.position = nn.Embedding(config.block_size, config.n_embd)
        self.words = nn.Embedding(config.vocab_size, config.n_embd)
        self.context = nn.Sequential(*[Layer(config) for _ in range(config.n_layer)])
        self.out = nn.Linear(config.n_embd, config.vocab_size)

    def forward(self, idx, targets=None):
        logits = self.out(self.context(self.words(idx) + self.position.weight[: idx.size(1)]))
        if targets is None:
            return logits[:, -1:], None  # all that sampling needs
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1))


"""
RUN = TINY | dict(val_fraction=0.2, shuffle=True)


@pytest.fixture
def script():
    return import_patched_script(replace_model(CUSTOM_GPT))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_custom_gpt_trains_validates_samples_and_resumes(optimizer, script, tokenizer):
    model = script.run(**RUN, optimizer=optimizer, out="a")
    assert read_log_column("a", "val_loss")[-1] < read_log_column("a", "val_loss")[0]
    tokens = torch.tensor(tokenizer.encode(Path("text.txt").read_text()))
    rows = tokens[int(len(tokens) * 0.8) :].unfold(0, 9, 8)
    expected = model(rows[:, :-1], rows[:, 1:].contiguous())[1].item()
    assert read_log_column("a", "val_loss")[-1] == pytest.approx(expected, abs=1e-5)

    loaded = script.run(init_from="a", steps=0, sample_tokens=3, device="cpu", precision="fp32")
    text = tokenizer.decode(decode_greedy(model, tokenizer.encode("Speak"), 6))
    assert script.sample(loaded, "Speak", temperature=0, sample_tokens=6) == text

    script.run(**RUN | dict(optimizer=optimizer, out="b", steps=3))
    script.run(resume="b", steps=6)
    assert_same_run("a", "b")


def test_sampled_softmax_rejects_custom_gpt(script, run_expecting_error):
    message = run_expecting_error(script=script, sampled_softmax=256, steps=FULL_STEP_COUNT + 1)
    assert "sampled_softmax=256" in message


def test_make_optimizer_classifies_custom_gpt_parameters(script):
    def find_changed_parameters(**settings):
        a, b = (script.run(**RUN | dict(steps=1, save=False) | change) for change in ({}, settings))
        return {k for k, w in a.named_parameters() if not torch.equal(w, b.get_parameter(k))}

    assert find_changed_parameters(embedding_lr_scale=2) == {
        "words.weight",
        "out.weight",
        "out.bias",
    }
    matrices = [
        "attention.in_proj_weight",
        "attention.out_proj.weight",
        "mlp.0.weight",
        "mlp.2.weight",
    ]
    assert find_changed_parameters(optimizer="muon") == {
        f"context.{i}.{k}" for i in (0, 1) for k in matrices
    }


@pytest.mark.parametrize("with_targets_values", [[True], [True, False]])
def test_run_supports_flattened_logits(with_targets_values):
    script = import_patched_script(
        *[
            replace_returned_logits("logits.flatten(0, 1)", with_targets=value)
            for value in with_targets_values
        ]
    )
    script.run(**RUN | dict(out="a", steps=3))
    edited_model = script.run(resume="a", steps=6)
    reference_model = train_gpt.run(**RUN, out="b")
    assert_same_run("a", "b")
    assert read_log_column("a", "val_loss")[-1] == read_log_column("b", "val_loss")[-1]
    assert script.sample(edited_model, "Speak now") == train_gpt.sample(
        reference_model, "Speak now"
    )
