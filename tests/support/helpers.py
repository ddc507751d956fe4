"""Helpers that run the trainer on a tiny model and read its output files."""

import csv
import os
import re
from functools import cache
from pathlib import Path

import pytest
import tiktoken
import torch
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str

import train_gpt

SCRIPT = Path(train_gpt.__file__)
TINY_ARCHITECTURE = dict(n_layer=2, n_head=2, n_embd=16, block_size=32)
CPU = dict(device="cpu", precision="fp32", sample_tokens=0)
TINY = TINY_ARCHITECTURE | CPU | dict(input="text.txt", B=4, T=8, steps=6, lr=0.01)
FULL_STEP_COUNT = 20  # steps before the sampled softmax starts
CHAPTER_LOSSES = {
    0: 11.025572,
    10: 7.654313,
    20: 6.965814,
    30: 7.273531,
    40: 5.822755,
    50: 6.045305,
}


@cache
def get_tokenizer_paths():
    """The paths of GPT-2's merges.txt and vocab.json."""
    from huggingface_hub import hf_hub_download

    return [Path(hf_hub_download(train_gpt.GPT2, name)) for name in ("merges.txt", "vocab.json")]


def make_reference_tokenizer():
    """Build the equivalent of tiktoken.get_encoding("gpt2") from the hub's files."""
    ranks = data_gym_to_mergeable_bpe_ranks(*map(str, get_tokenizer_paths()))
    special = {"<|endoftext|>": 50256}
    return tiktoken.Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special
    )


def format_flags(settings):
    def format_flag(name, value):
        name = name.replace("_", "-")
        if isinstance(value, bool):
            return f"--{name}" if value else f"--no-{name}"
        return f"--{name}={value}"

    return [format_flag(*item) for item in settings.items()]


def run_tiny(**settings):
    return train_gpt.run(**TINY | settings)


def make_tiny_model(seed=0):
    """Randomize every parameter, including biases and norms, so that tests detect swapped ones."""
    torch.manual_seed(seed)
    model = train_gpt.GPT(train_gpt.GPTConfig(**TINY_ARCHITECTURE))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def run_reference_loop(model, loader, optimizer, step_count, scheduler=None, grad_clip=0):
    """The chapter's loop, written apart from train. Return each step's loss and lr."""
    losses = []
    learning_rates = []
    for _ in range(step_count):
        _logits, loss = model(*loader.next_batch())
        loss.backward()
        if grad_clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), grad_clip)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        learning_rates.append(optimizer.param_groups[0]["lr"])
        if scheduler:
            scheduler.step()
    return losses, learning_rates


class RunsCode:
    """Unpickling this creates the directory `ran`."""

    def __reduce__(self):
        return os.mkdir, ("ran",)


def decode_greedy(model, tokens, count):
    """Reference greedy decoding, without a KV cache."""
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens]))[0][0, -1, :50257].argmax()))
    return tokens


def contains_words(message, *words):
    """Whether message contains each of words, delimited by word boundaries."""
    return all(re.search(rf"(?<!\w){re.escape(str(word))}(?!\w)", message) for word in words)


def list_filenames(directory):
    return sorted(path.name for path in Path(directory).iterdir() if path.name != ".lock")


def read_log_column(directory, name="loss"):
    with open(Path(directory, "log.csv")) as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def parse_eval_loss(output, name="val loss"):
    """Return the last evaluation loss in the output, and its token count."""
    loss, count = re.findall(rf"(?m)^{name}: ([\d.]+) \D*([\d,]+)", output)[-1]
    return float(loss), int(count.replace(",", ""))


def parse_sample(output):
    return output.split("sample:")[1].split("best val loss:")[0]


def read_checkpoint(directory):
    return torch.load(Path(directory, "checkpoint.pt"), map_location="cpu", weights_only=True)


def assert_same_run(a, b):
    first, second = read_checkpoint(a), read_checkpoint(b)
    assert read_log_column(a, "step") == list(range(second["step"]))
    assert read_log_column(a) == read_log_column(b)
    for key in ("model", "optimizer"):
        torch.testing.assert_close(first[key], second[key], rtol=0, atol=0)


def make_frozen_settings(**settings):
    """Train a run, and return the settings of one that starts from its weights with lr=0.

    The weights are then constant, so rounding errors cannot compound from step to step.
    """
    train_gpt.run(**settings, out="trained")
    return settings | dict(init_from="trained", lr=0)


def assert_close_losses_and_gradients(a, b, loss_tolerance):
    """With lr=0, the optimizer's first moments are weighted sums of the steps' gradients."""
    for name in ("loss", "val_loss"):
        expected = read_log_column(a, name)
        assert read_log_column(b, name) == pytest.approx(expected, abs=loss_tolerance), name

    expected_states, states = (read_checkpoint(run)["optimizer"]["state"] for run in (a, b))
    for name, state in states.items():
        key = "momentum" if "momentum" in state else "exp_avg"
        expected = expected_states[name][key]
        assert (state[key] - expected).norm() <= 0.1 * expected.norm(), name


def load_exported_weights(directory):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(directory).lm_head.weight
