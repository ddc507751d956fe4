"""Train GPT-2 on a text file: edit the settings below, or pass them as flags (see --help).

The defaults are the chapter's experiment. For readable samples, set preset = "small".
Shapes: B micro-batch size, T sequence length, C embedding dimension, H heads, V vocabulary size.
"""

from dataclasses import dataclass

# ---- 1. Settings ---------------------------------------------------------------------------------


@dataclass
class GPTConfig:
    """The model's architecture. The defaults are GPT-2 small."""

    block_size: int = 1024  # maximum context length, in tokens
    vocab_size: int = 50257  # GPT-2's vocabulary; any further ids are padding
    n_layer: int = 12  # transformer blocks
    n_head: int = 12  # attention heads in a block
    n_embd: int = 768  # embedding dimension
    dropout: float = 0.0  # fraction of activations to zero at random, in training only


@dataclass
class Settings(GPTConfig):
    # The chapter's experiment needs only this first group.
    input: str = ""  # a text file, a directory or a glob; empty is input.txt
    B: int = 4  # sequences in a micro-batch
    T: int = 128  # tokens in a sequence
    steps: int = 100  # optimizer updates to run
    lr: float = 1e-3  # learning rate; init_from inherits a run's, or uses 5e-5 for Hugging Face
    seed: int = 42  # seeds the initialization, shuffling and sampling
    log_every: int = 10  # steps between progress lines
    device: str = "auto"  # auto (cuda, then mps, then cpu), or a name such as cuda:1

    # Data
    encoding: str = "utf-8"  # the text's character encoding
    tokenizer: str = ""  # directory with merges.txt and vocab.json; empty downloads them
    stride: int = 0  # tokens between window starts; 0 is T, or about T when shuffled
    shuffle: bool = False  # read the windows in a new random order each epoch
    show_batch: bool = False  # print the first window's inputs and targets, and exit

    # Optimization
    optimizer: str = "adamw"  # adamw, or muon for the blocks' matrices with AdamW for the rest
    grad_accum: int = 1  # gradient accumulation: micro-batches in each update
    warmup_steps: float = 0.0  # steps of linear lr warmup; below 1, a fraction of steps
    decay: str = "none"  # lr decay after the warmup: none, linear or cosine
    embedding_lr_scale: float = 1.0  # multiplies lr for the token embedding and lm_head
    grad_clip: float = 0.0  # gradient clipping: the maximum gradient norm; 0 disables it
    weight_decay: float = 0.01  # each update multiplies the weights by 1 - lr * weight_decay
    beta1: float = 0.9  # decay rate of AdamW's first moment, and Muon's momentum
    beta2: float = 0.999  # decay rate of AdamW's second moment

    # Performance
    precision: str = "auto"  # fp32, bf16 (mixed precision), or auto: bf16 where it is native
    compile: bool = False  # use torch.compile: a slow start, for long runs
    sampled_softmax: int = 0  # classes in a training step's softmax, for speed; 0 is all of them

    # Validation and sampling
    val_fraction: float = 0.0  # validation split: the fraction of the text, at its end
    eval_every: int = 50  # steps between validations; 0 is only after the last step
    eval_batches: int = 8  # tokens to validate on, in units of 512; steps = 0 evaluates all
    prompt: str = "\n"  # text for the sample to continue
    sample_tokens: int = 40  # maximum new tokens in a sample; 0 disables sampling
    samples: int = 1  # number of samples
    temperature: float = 1.0  # divides the logits: higher gives more entropy; 0 is greedy decoding
    top_k: int = 50  # sample among this many most probable tokens; 0 is all

    # Files
    save: bool = True  # write a run directory with checkpoint.pt and log.csv
    out: str = ""  # the run directory; empty creates one under runs/
    save_every: int = 500  # steps between checkpoints; 0 is only at the end
    plot: bool = False  # write loss.png to the run directory
    resume: str = ""  # run directory to resume, with its settings
    init_from: str = ""  # initial weights: a run, a Hugging Face directory or a hub name
    export: str = ""  # new directory to write the model to, for transformers
    preset: str = ""  # a key of PRESETS, such as small: overrides every value left at its default


PRESETS = {
    "small": dict(
        n_layer=5, n_head=2, n_embd=64, B=10, T=64, shuffle=True, sampled_softmax=2048,
        optimizer="muon", lr=5e-3, embedding_lr_scale=5.5, weight_decay=0.18, beta1=0.85,
        steps=1500, warmup_steps=0.04, decay="linear", log_every=100,
        val_fraction=0.1, eval_batches=4, sample_tokens=200, temperature=0.8,
    ),
}  # fmt: skip

import math
import os
import sys
import time

if sys.version_info < (3, 15):  # noqa: UP036
    sys.exit("error: this script needs Python 3.15 or later. See README.md.")

# Idle OpenMP threads stop spinning early. OpenMP reads this once, when torch is imported.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

# ---- 2. The model --------------------------------------------------------------------------------


class CausalSelfAttention(nn.Module):
    """Multi-head self-attention: each position attends to itself and to earlier positions."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.n_head = config.n_head
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)  # query, key, value projections
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)
        self.kv_cache = None  # KV cache: sampling sets it, to reuse earlier keys and values

    def forward(self, x: Tensor) -> Tensor:
        B, T, C = x.shape
        qkv = self.c_attn(x).view(B, T, 3, self.n_head, C // self.n_head)
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))  # each (B, H, T, C/H)
        if self.kv_cache:
            k, v = self.kv_cache.extend(k, v)

        # softmax(q @ k.T / sqrt(C/H)) @ v, by flash attention where available. The causal mask
        # hides later positions. A single new token has none, and must see the whole KV cache.
        y = F.scaled_dot_product_attention(q, k, v, is_causal=T > 1)
        return self.c_proj(y.transpose(1, 2).reshape(B, T, C))


class MLP(nn.Module):
    """The feed-forward network, which transforms each position independently."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.c_fc = nn.Linear(config.n_embd, 4 * config.n_embd)
        self.c_proj = nn.Linear(4 * config.n_embd, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    """A pre-norm transformer block. Each `x +` is a residual connection around a sublayer."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.n_embd)
        self.attn = CausalSelfAttention(config)
        self.ln_2 = nn.LayerNorm(config.n_embd)
        self.mlp = MLP(config)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop(self.attn(self.ln_1(x)))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT(nn.Module):
    """GPT-2, a decoder-only transformer: at each position, it predicts the next token."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.trained_length = config.block_size  # positions trained on: sampling's context length
        self.cache_position = 0  # tokens in the KV cache; only sampling sets it
        self.estimate_loss = None  # a SampledSoftmax; only training with sampled_softmax sets it

        # The chapter's losses depend on the order in which the weights are created and initialized.
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)  # token embedding
        self.wpe = nn.Embedding(config.block_size, config.n_embd)  # position embedding
        self.drop = nn.Dropout(config.dropout)
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.wte.weight = self.lm_head.weight  # weight tying: both share one (V, C) matrix

        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                # GPT-2 initialization: scale residual projections by 1/sqrt(2 * n_layer).
                scale = (2 * config.n_layer) ** -0.5 if name.endswith("c_proj") else 1
                nn.init.normal_(module.weight, std=0.02 * scale)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def forward(self, idx: Tensor, targets: Tensor | None = None) -> tuple:
        positions = self.cache_position + torch.arange(idx.size(1), device=idx.device)
        x = self.drop(self.wte(idx) + self.wpe(positions))  # (B, T) -> (B, T, C)
        for block in self.h:
            x = block(x)
        x = self.ln_f(x)

        # In training, the sampled softmax replaces the rest. To edit the rest, set it to 0.
        if self.estimate_loss and self.training and targets is not None:
            return None, self.estimate_loss(x, self.lm_head.weight, targets)

        logits = self.lm_head(x)  # (B, T, V): unnormalized log-probabilities
        if targets is None:
            return logits, None
        # Cross-entropy is the targets' mean negative log-probability. exp(loss) is the perplexity.
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


# ---- 3. Data -------------------------------------------------------------------------------------


def load_tokens(settings: Settings) -> Tensor:
    """Read input.txt, or settings.input, and apply GPT-2's BPE tokenizer."""
    enc = load_tokenizer(settings.tokenizer)  # equals tiktoken.get_encoding("gpt2")
    tokens = encode_chunks(enc, read_text(settings))  # torch.tensor(enc.encode(text)), in parallel
    print_rank0(f"loaded {len(tokens)} tokens")  # print, in the first process only
    return tokens


class DataLoaderLite:
    """Returns consecutive batches of B*T tokens, and wraps around after each epoch."""

    def __init__(self, B: int, T: int, tokens: Tensor | None = None) -> None:
        self.B = B
        self.T = T
        self.tokens = load_tokens(Settings()).long() if tokens is None else tokens
        self.current_position = 0
        print_rank0(f"1 epoch = {(len(self.tokens) - 1) // (B * T)} batches")

    def next_batch(self) -> tuple[Tensor, Tensor]:
        B = self.B
        T = self.T
        buf = self.tokens[self.current_position : self.current_position + B * T + 1].long()
        x = buf[:-1].view(B, T)  # inputs
        y = buf[1:].view(B, T)  # targets: the next token at each position

        self.current_position += B * T
        if self.current_position + (B * T + 1) > len(self.tokens):  # too few left for a batch
            self.current_position = 0
        return x, y


# ---- 4. The device -------------------------------------------------------------------------------

# Data parallelism (DDP): torchrun starts one process for each GPU, and they split each batch.
IS_DISTRIBUTED = dist.is_torchelastic_launched()


def pick_device(name: str) -> str:
    if name != "auto":
        return name
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available() and not IS_DISTRIBUTED:
        return "mps"
    return "cpu"


def autocast(device: str, precision: str) -> torch.autocast:
    """Mixed precision: matrix multiplications use bf16, while weights and updates stay in fp32."""
    return torch.autocast(torch.device(device).type, torch.bfloat16, enabled=precision == "bf16")


# ---- 5. The training loop ------------------------------------------------------------------------


def make_model(settings: Settings, checkpoint: Checkpoint) -> GPT:
    torch.manual_seed(settings.seed)  # on every device
    model = GPT(settings).to(settings.device)  # Settings is a GPTConfig
    if checkpoint.model:  # with resume or init_from
        load_model_weights(model, checkpoint, settings)
    return model


def make_optimizer(model: GPT, settings: Settings) -> Optimizer:
    has_one_lr = settings.embedding_lr_scale == 1
    parameters = model.parameters() if has_one_lr else make_parameter_groups(model, settings)
    betas = (settings.beta1, settings.beta2)
    options: dict = dict(lr=settings.lr, betas=betas, weight_decay=settings.weight_decay)
    if settings.optimizer == "muon":
        return Muon(parameters, model, settings, **options, fused=True)
    return torch.optim.AdamW(parameters, **options, fused=True)


def lr_factor(step: int, settings: Settings) -> float:
    """The learning rate schedule, as a multiplier of lr. With no warmup and no decay, it is 1."""
    warmup = settings.warmup_steps
    warmup = round(warmup * settings.steps if warmup < 1 else warmup)
    if step < warmup:
        return (step + 1) / warmup

    progress = (step - warmup) / max(1, settings.steps - warmup)
    factors = {"none": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return factors[settings.decay]


def train(settings: Settings, session: Session) -> GPT:
    """The chapter's listing. The session adds resuming, validation, logging and checkpoints."""
    device = settings.device  # run() has resolved "auto", with pick_device and pick_precision
    print_rank0(f"using device: {device}, precision: {settings.precision}")

    model = make_model(settings, session.checkpoint)
    print_rank0(f"{sum(p.numel() for p in model.parameters()):,} parameters")
    tokens = load_tokens(settings)
    training_loader = make_loader(tokens, settings)  # by default, DataLoaderLite(B, T)
    optimizer = make_optimizer(model, settings)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: lr_factor(step, settings))

    session.set_dataset(tokens)
    session.start_run(model=model, loader=training_loader, optimizer=optimizer, scheduler=scheduler)
    model = wrap_for_training(model, session)  # torch.compile and DDP, if enabled
    model.train()

    for step in session.iter_steps():  # range(settings.steps), unless resumed or interrupted
        start = time.perf_counter()
        batch = training_loader.next_batch()
        losses = []
        for x, y in iter_micro_batches(batch, model, settings):  # in the chapter, just one
            x = x.to(device)
            y = y.to(device)
            with autocast(device, settings.precision):
                # With the sampled softmax, logits is None from step 20. Use session.model(x)[0].
                logits, loss = model(x, y)
            (loss / settings.grad_accum).backward()  # gradient accumulation: adds to each .grad
            losses.append(loss.detach())

        if settings.grad_clip:
            nn.utils.clip_grad_norm_(model.parameters(), settings.grad_clip)
        optimizer.step()
        optimizer.zero_grad()

        torch.get_device_module(device).synchronize()  # kernel launches are asynchronous
        step_ms = (time.perf_counter() - start) * 1000  # the chapter's epoch_time
        tokens_per_second = (training_loader.B * training_loader.T) / (step_ms / 1000)
        step_loss = all_reduce(torch.stack(losses).mean().item(), device) / WORLD_SIZE
        if step % settings.log_every == 0 or step == settings.steps - 1:
            speed = f"step time: {step_ms:.2f}ms, tokens/sec: {tokens_per_second:.0f}"
            print_rank0(f"step {step}, loss: {step_loss:.6f}, {speed}, eta: {session.get_eta()}")

        session.finish_step(step, step_loss, step_ms, tokens_per_second)
        scheduler.step()  # last, so that the log has the lr that was used
        del logits, loss  # so that the next step can reuse their memory
    return session.finish_run()


# ==== The chapter ends here, and you may stop. The rest starts with run(), which calls train(). ===

import codecs
import csv
import ctypes
import errno
import hashlib
import io
import json
import random
import re
import shutil
import signal
import textwrap
import threading
import zipfile
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, get_type_hints

import filelock
import numpy as np
import tiktoken
import torch.distributed.nn  # if imported after init_process_group, gloo's threads never exit
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader, TensorDataset

# Under torchrun, each process has a rank. Only rank 0 prints and writes files.
RANK = int(os.environ["RANK"]) if IS_DISTRIBUTED else 0
WORLD_SIZE = int(os.environ["WORLD_SIZE"]) if IS_DISTRIBUTED else 1  # number of processes

SCRIPT = Path(globals().get("__file__", "cell"))  # a notebook cell has no file
SOURCE = SCRIPT.read_text("utf-8") if SCRIPT.is_file() else ""  # for --help and script.py

GPT2 = "openai-community/gpt2"  # the published model's name on the Hugging Face hub
GPT2_VOCAB_SIZE = 50257

# Not a `type` statement, which Python 3.11 would reject before it reaches the version check.
Values = dict[str, Any]  # settings by name

# ---- 6. The run ----------------------------------------------------------------------------------


@torch.random.fork_rng(devices=[])  # restores the caller's CPU random state
def run(**flags: object) -> GPT | None:
    """Run the command and return the model: run(steps=20) is --steps 20."""
    with ExitStack() as exit_stack:  # releases locks, files and signal handlers, even on an error
        checkpoint = load_source_checkpoint(make_settings(flags), exit_stack)
        settings = resolve_settings(flags, checkpoint)
        exit_stack.enter_context(report_out_of_memory(settings))
        if settings.show_batch:
            show_batch(settings)
            return None

        session = Session(
            settings=settings,
            setting_values=get_setting_values(settings),
            checkpoint=checkpoint,
            exit_stack=exit_stack,
            completed_steps=checkpoint.step,
        )
        del checkpoint  # so that the session can free its tensors once they are loaded

        init_device(settings)
        if RANK == 0:
            check_outputs(settings, exit_stack)
        if settings.steps > session.completed_steps:
            model = train(settings, session)
        else:
            model = load_without_training(settings, session)

    if IS_DISTRIBUTED:
        dist.destroy_process_group()  # after train() frees the DDP wrapper, or this can hang
    if settings.export and RANK == 0:
        export_model(model, settings)
    if settings.sample_tokens and RANK == 0:
        print_samples(model, settings)
    session.print_best_loss()
    return model.eval()


def check_outputs(settings: Settings, exit_stack: ExitStack) -> None:
    """Reject an invalid out, plot or export early, as tokenizing a large text takes minutes."""
    if settings.out and settings.save and settings.steps and not settings.resume:
        reserve_run_directory(Path(settings.out), exit_stack)
    if settings.plot:
        with reraise_as_user_error("plot=True needs a working matplotlib: pip install matplotlib."):
            import matplotlib.figure  # noqa: F401
    if settings.export:
        load_hf_tokenizer(settings)
        with reraise_as_user_error(f"export={settings.export} must be a new or empty directory."):
            os.makedirs(settings.export, exist_ok=True)
            os.rmdir(settings.export)  # fails unless it is empty


def load_without_training(settings: Settings, session: Session) -> GPT:
    """With steps = 0 or a finished run, load the model, and evaluate or plot if requested."""
    model = make_model(settings, session.checkpoint)
    session.free_checkpoint_tensors()
    if settings.resume:
        print_rank0(f"To continue training, raise steps above {session.completed_steps}.")
        if settings.plot and RANK == 0:
            plot_losses(Path(settings.resume))
    elif settings.val_fraction:
        session.set_dataset(load_tokens(settings))
        evaluate_loss(model, session.val_batches, settings, session.metric_name)
    return model


# ---- 7. Resolving the settings -------------------------------------------------------------------

# The unedited defaults. A value at the top of the file that differs from these is an override.
DEFAULT_SETTINGS = dict(
    block_size=1024, vocab_size=50257, n_layer=12, n_head=12, n_embd=768, dropout=0.0,
    input="", B=4, T=128, steps=100, lr=1e-3, seed=42, log_every=10, device="auto",
    encoding="utf-8", tokenizer="", stride=0, shuffle=False, show_batch=False,
    optimizer="adamw", grad_accum=1, warmup_steps=0.0, decay="none", embedding_lr_scale=1.0,
    grad_clip=0.0, weight_decay=0.01, beta1=0.9, beta2=0.999,
    precision="auto", compile=False, sampled_softmax=0,
    val_fraction=0.0, eval_every=50, eval_batches=8,
    prompt="\n", sample_tokens=40, samples=1, temperature=1.0, top_k=50,
    save=True, out="", save_every=500, plot=False, resume="", init_from="", export="", preset="",
)  # fmt: skip

ARCHITECTURE_KEYS = ("block_size", "vocab_size", "n_layer", "n_head", "n_embd")
WINDOW_KEYS = ("T", "stride", "shuffle", "val_fraction", "eval_batches")
FIXED_ON_RESUME = (*ARCHITECTURE_KEYS, *WINDOW_KEYS, "optimizer", "seed", "init_from")
INHERITED_BY_INIT_FROM = (
    *ARCHITECTURE_KEYS, *WINDOW_KEYS, "dropout", "input", "tokenizer", "B", "grad_accum",
    "optimizer", "lr", "embedding_lr_scale", "warmup_steps", "decay",
    "grad_clip", "weight_decay", "beta1", "beta2",
)  # fmt: skip

CHOICES = {
    "precision": ("auto", "fp32", "bf16"),
    "decay": ("none", "linear", "cosine"),
    "optimizer": ("adamw", "muon"),
    "preset": ("", *PRESETS),
}
# Every other number must be finite and at least 0.
POSITIVE_KEYS = (*ARCHITECTURE_KEYS, "B", "T", "log_every", "grad_accum", "eval_batches")
MIN_VALUES = dict.fromkeys(POSITIVE_KEYS, 1) | {"vocab_size": GPT2_VOCAB_SIZE}
EXCLUSIVE_MAX_VALUES = dict(dropout=1, beta1=1, beta2=1, val_fraction=1 + 1e-15, seed=2**64)


def resolve_settings(flags: Values, checkpoint: Checkpoint) -> Settings:
    """Precedence: a flag, an edit in the file, the checkpoint, the preset, the default."""
    requested = make_settings(flags)  # the file and the flags only
    values = find_file_overrides(requested, checkpoint) | flags

    sources = {requested.resume or requested.init_from: inherit_settings(requested, checkpoint)}
    if not requested.resume:
        sources[f"preset {requested.preset}"] = PRESETS.get(requested.preset, {})
        if requested.init_from:  # the sampled softmax degrades trained weights
            values.setdefault("sampled_softmax", 0)
        if not requested.steps:  # so that sampling needs no text
            values.setdefault("val_fraction", 0.0)

    for source, source_values in sources.items():
        applied_overrides = ""
        for name, value in source_values.items():
            if name not in values and value != getattr(requested, name):
                applied_overrides += f" {name}={value!r}"
        if applied_overrides:
            print_rank0(f"from {source}:{applied_overrides}")
        values = source_values | values

    settings = make_settings(values)
    check_against_checkpoint(settings, checkpoint)
    require(settings.steps or settings.init_from, "steps=0 needs init_from, to sample or evaluate.")
    require(
        settings.n_embd % settings.n_head == 0,
        f"n_embd={settings.n_embd} must be a multiple of n_head={settings.n_head}.",
    )
    if settings.steps or settings.val_fraction:
        require(
            settings.T <= settings.block_size,
            f"T={settings.T} exceeds block_size={settings.block_size}.",
        )
    return settings


def find_file_overrides(requested: Settings, checkpoint: Checkpoint) -> Values:
    """Return the settings that were edited at the top of the file."""
    # An added setting is not in DEFAULT_SETTINGS, so compare it with its value at the last save.
    unedited_values = checkpoint.defaults | DEFAULT_SETTINGS
    overrides = {}
    for name, value in get_setting_values(Settings).items():
        # A resumed run already reflects an edit from before its last save, or a flag overrode it.
        is_applied = requested.resume and value == checkpoint.defaults.get(name)
        if value != unedited_values.get(name, value) and not is_applied:
            overrides[name] = value
    return overrides


def inherit_settings(requested: Settings, checkpoint: Checkpoint) -> Values:
    """resume inherits all of a run's settings, and init_from its model, data and optimizer."""
    values = {name: value for name, value in checkpoint.settings.items() if hasattr(Settings, name)}
    if requested.resume:
        if Path(values["export"], "model.safetensors").exists():  # the run is already exported
            del values["export"]
        return values | {"resume": requested.resume, "out": requested.resume}

    # An added setting is inherited too, as the model may read it.
    for name in DEFAULT_SETTINGS.keys() - INHERITED_BY_INIT_FROM:
        values.pop(name, None)
    return values


def check_against_checkpoint(settings: Settings, checkpoint: Checkpoint) -> None:
    """Reject settings that are incompatible with the saved model, or with the resumed run."""
    source = settings.resume or settings.init_from
    for name in FIXED_ON_RESUME if settings.resume else ARCHITECTURE_KEYS:
        value = getattr(settings, name)
        expected = checkpoint.settings.get(name, value)
        require(value == expected, f"{name}={value!r}, but {source} needs {expected!r}.")

    if source and settings.steps > checkpoint.step:
        require(
            settings.preset in ("", checkpoint.settings.get("preset")),
            f"{source} was not trained with preset={settings.preset}. Unset preset.",
        )
        if settings.resume:
            require(Path(settings.out) == Path(source), f"out={settings.out} must be {source}.")
            batch_size = get_global_batch_size(settings)
            require(
                batch_size == checkpoint.batch,
                f"B * grad_accum * processes is {batch_size}, expected {checkpoint.batch}.",
            )


def make_settings(overrides: Values) -> Settings:
    """Apply overrides to the values at the top of the file, and validate them all."""
    settings = Settings()
    types = get_setting_types()
    for name, value in (get_setting_values(Settings) | overrides).items():
        require(name in types, f"Unknown setting {name}={value!r}. See --help.")
        value = validate_setting(name, value, types[name])
        if name in ("input", "tokenizer", "out", "resume", "init_from", "export"):
            value = os.path.expanduser(value)
        if value and name in ("input", "tokenizer", "export"):  # to resume from any directory
            value = os.path.abspath(value)
        setattr(settings, name, value)
    return settings


def validate_setting(name: str, value: Any, expected_type: type) -> Any:
    """Return value as a built-in type: torch.load rejects a Path or a numpy scalar."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Path):
        value = str(value)
    if type(value) is int and expected_type is float:
        value = float(value)

    prefix = f"{name}={value!r} must be"
    require(type(value) is expected_type, f"{prefix} of type {expected_type.__name__}.")
    if name in CHOICES:
        require(value in CHOICES[name], f"{prefix} one of {CHOICES[name]}.")
    if expected_type in (int, float):
        minimum = MIN_VALUES.get(name, 0)
        maximum = EXCLUSIVE_MAX_VALUES.get(name, math.inf)
        require(minimum <= value < maximum, f"{prefix} in the range [{minimum}, {maximum}).")
    return value


def get_setting_types() -> dict[str, type]:
    """Return the type of every setting at the top of the file, including added ones."""
    types = {name: type(value) for name, value in DEFAULT_SETTINGS.items()}  # for `lr = 1`
    types |= get_type_hints(Settings)
    return {name: types[name] for name in types if types[name] in (bool, int, float, str)}


def get_setting_values(config: object) -> Values:
    """Return config's settings by name. For the class Settings, these are the file's values."""
    return {name: getattr(config, name) for name in get_setting_types() if hasattr(config, name)}


# ---- 8. The session: the state of a run, around the training loop --------------------------------


@dataclass(kw_only=True)
class Session:
    """Resuming, validation, logging, checkpointing and stopping on a signal."""

    settings: Settings
    setting_values: Values  # to save: device and precision stay "auto", for another machine
    checkpoint: Checkpoint  # the state that the run starts from
    exit_stack: ExitStack
    completed_steps: int
    stop_signal: int = 0  # the signal that interrupted training, if any
    start_time: float = 0  # of the first step in this process

    # Set by set_dataset
    tokens: Any = None
    dataset_hash: str = ""
    held_out: Any = None  # see Checkpoint
    val_batches: Any = None
    metric_name: str = ""

    # Set by start_run
    model: Any = None  # the unwrapped GPT
    loader: Any = None
    optimizer: Any = None
    run_directory: Path | None = None  # only on rank 0, and only with save
    log_file: Any = None
    best_loss: float = math.inf  # the lowest val loss so far
    best_step_count: int = 0  # completed_steps at that time

    def set_dataset(self, tokens: Tensor) -> None:
        """Identify the text, and record the fraction of it that no run has trained on."""
        settings = self.settings
        self.tokens = tokens
        self.dataset_hash = hashlib.sha256(tokens.numpy()).hexdigest()
        if settings.resume:
            require(
                self.dataset_hash == self.checkpoint.text,
                f"input={settings.input!r} is not the text of {settings.resume}. "
                "Set input to that text, or use init_from for a new one.",
            )

        fraction = min(self.checkpoint.held_out.get(self.dataset_hash, 1), settings.val_fraction)
        self.held_out = self.checkpoint.held_out | {self.dataset_hash: fraction}
        if settings.val_fraction:
            self.val_batches = make_eval_batches(tokens, settings)
        is_held_out = fraction == settings.val_fraction
        self.metric_name = "val loss" if is_held_out else "loss on training text"

    def start_run(self, *, model: GPT, loader: Any, optimizer: Optimizer, scheduler: Any) -> None:
        """Open the run directory, and restore the training state of a resumed run."""
        settings = self.settings
        self.model = model
        self.loader = loader
        self.optimizer = optimizer

        if settings.save and RANK == 0:
            self.open_run_directory()
        if settings.resume:
            loader.current_position = self.checkpoint.position
            load_optimizer_state(optimizer, model, self.checkpoint)
            for _ in range(self.completed_steps):
                scheduler.step()
        self.free_checkpoint_tensors()

        if settings.init_from and settings.val_fraction and not settings.resume:
            self.validate_model()

        # Fine-tuning at a shorter T degrades the later positions. A Hugging Face source has no T.
        T = settings.T
        is_shorter = T < self.checkpoint.settings.get("T", 0)
        model.trained_length = T if is_shorter else max(self.checkpoint.context, T)

    def free_checkpoint_tensors(self) -> None:
        self.checkpoint = self.checkpoint._replace(model={}, optimizer={})

    def open_run_directory(self) -> None:
        directory = Path(self.settings.out or reserve_numbered_directory(self.exit_stack))
        self.run_directory = directory

        # A checkpoint has the weights and two moments, and each save writes a temporary copy.
        # A new run also needs space for checkpoint.pt itself, and for the weights in best.pt.
        copy_count = 3 if self.settings.resume else 7
        required_mb = copy_count * sum(p.nbytes for p in self.model.parameters()) / 1e6
        free_mb = shutil.disk_usage(directory).free / 1e6
        require(
            required_mb < free_mb,
            f"{directory} has {free_mb:.0f} MB free, but saving needs {required_mb:.0f} MB.",
        )

        write_run_metadata(directory, self.completed_steps, self.setting_values)
        if self.settings.plot:
            self.exit_stack.callback(plot_losses, directory)  # even if the loss diverges
        if (directory / "best.pt").exists():
            best = load_checkpoint(directory / "best.pt")
            self.best_loss = best.val_loss
            self.best_step_count = best.step

        # The log stays open, or on Windows a spreadsheet that opens it would block later writes.
        self.log_file = open(directory / "log.csv", "a", buffering=1, newline="")
        self.exit_stack.callback(self.close_log)

    def close_log(self) -> None:
        with reraise_as_user_error(f"Cannot write {self.log_file.name}."):
            self.log_file.close()  # retries a failed write, and raises its error again

    def iter_steps(self) -> Iterator[int]:
        """Yield the remaining steps. After Ctrl-C, kill or a hangup, finish the step and stop."""
        self.install_signal_handlers()
        self.start_time = time.monotonic()
        for step in range(self.completed_steps, self.settings.steps):
            # Each step has its own seed, so that a resumed run equals an uninterrupted one.
            # Existing checkpoints depend on this formula: the high 64 of 96 random bits.
            step_seed = random.Random(f"{self.settings.seed} {step} {RANK}").getrandbits(96) >> 32
            if self.settings.sampled_softmax and step >= FULL_SOFTMAX_STEPS:
                if not getattr(self.model, "estimate_loss", None):  # a pasted GPT may lack it
                    enable_sampled_softmax(self.model, self.tokens, self.settings)
                self.model.estimate_loss.sample_noise(step_seed)
            torch.manual_seed(step_seed)

            self.completed_steps += 1  # before the yield, in case the loop exits with a break
            yield step

            if self.sync_stop_signal():
                break
            configure_malloc()  # after step 0, whose new optimizer state would fragment the heap

    def install_signal_handlers(self) -> None:
        def record_signal(number: int, _frame: object) -> None:
            self.stop_signal = number

        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            with suppress(KeyError, ValueError):  # Windows has no SIGHUP, and a thread no signals
                number = signal.Signals[name]
                if name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
                    previous_handler = signal.signal(number, record_signal)
                    self.exit_stack.callback(signal.signal, number, previous_handler)

    def sync_stop_signal(self) -> int:
        """Wait for all ranks, and return the signal that any of them has received, or 0."""
        return int(all_reduce(self.stop_signal, self.settings.device, dist.ReduceOp.MAX))

    def get_eta(self) -> timedelta:
        """The remaining time at the mean rate so far, which includes validation and saving."""
        step_count = self.completed_steps - self.checkpoint.step
        step_seconds = (time.monotonic() - self.start_time) / step_count
        return timedelta(seconds=round(step_seconds * (self.settings.steps - self.completed_steps)))

    def finish_step(
        self, step: int, loss: float, step_ms: float, tokens_per_second: float, **metrics: Any
    ) -> None:
        """Validate and save if they are due, and log the step. metrics are further LOG_COLUMNS."""
        settings = self.settings
        require(math.isfinite(loss), f"The loss is {loss} at step {step}. Lower lr={settings.lr}.")
        is_last = step == settings.steps - 1
        validation_is_due = settings.eval_every and step % settings.eval_every == 0
        save_is_due = settings.save_every and self.completed_steps % settings.save_every == 0

        row = dict(
            step=step,
            loss=loss,
            lr=self.optimizer.param_groups[0]["lr"],
            step_ms=f"{step_ms:.2f}",
            tokens_per_sec=round(tokens_per_second),
        )
        for name, value in metrics.items():
            require(name in LOG_COLUMNS, f"Add {name!r} to LOG_COLUMNS, to log it.")
            row[name] = format(value)  # unlike str, this gives a scalar tensor's number
        if settings.val_fraction and (validation_is_due or is_last):
            row["val_loss"] = self.validate_model()
        if self.log_file:  # close_log reports a failed write
            csv.DictWriter(self.log_file, LOG_COLUMNS, lineterminator="\n").writerow(row)
        if save_is_due and not is_last:
            self.save_training_state()

    def validate_model(self) -> float:
        label = f"{format_step(self.completed_steps)}, {self.metric_name}"
        val_loss = evaluate_loss(self.model, self.val_batches, self.settings, label)
        if val_loss < self.best_loss:
            self.best_loss = val_loss
            self.best_step_count = self.completed_steps
            self.save_checkpoint("best.pt", val_loss=val_loss)
        return val_loss

    def save_training_state(self) -> None:
        state = {name: self.optimizer.state[p] for name, p in self.model.named_parameters()}
        self.save_checkpoint("checkpoint.pt", optimizer={"state": state})

    def save_checkpoint(self, filename: str, **extra_fields: Any) -> None:
        fingerprint = compute_fingerprint(self.model, self.settings.T)
        # Weights that have diverged must not replace a valid checkpoint, or be sampled.
        require(fingerprint.isfinite().all(), f"Non-finite logits. Lower lr={self.settings.lr}.")

        checkpoint = Checkpoint(
            settings=self.setting_values,
            defaults=get_setting_values(Settings),
            model=self.model.state_dict(),
            fingerprint=fingerprint,
            context=self.model.trained_length,
            text=self.dataset_hash,
            held_out=self.held_out,
            step=self.completed_steps,
            batch=get_global_batch_size(self.settings),
            position=self.loader.current_position,
            **extra_fields,
        )
        if self.run_directory:
            path = self.run_directory / filename
            with open_atomic(path) as file:
                torch.save(checkpoint._asdict(), file)
            print_rank0(f"saved {path} after {checkpoint.step} steps")

    def finish_run(self) -> GPT:
        """Save, and return the unwrapped model. If a signal interrupted training, exit instead."""
        self.save_training_state()
        self.model.estimate_loss = None
        del self.optimizer  # frees its state before sampling and export
        if signal_number := self.sync_stop_signal():  # all ranks wait here for rank 0's save
            sys.exit(128 + signal_number)  # the shell's convention
        return self.model

    def print_best_loss(self) -> None:
        if self.best_loss < math.inf:
            step = format_step(self.best_step_count)
            location = f", saved in {self.run_directory / 'best.pt'}" if self.run_directory else ""
            print_rank0(f"best {self.metric_name}: {self.best_loss:.6f} ({step}){location}")


def format_step(step_count: int) -> str:
    return f"step {step_count - 1}" if step_count else "before training"


# ---- 9. Reading and batching text ----------------------------------------------------------------

MERGES_SHA256 = "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5"
VOCAB_SHA256 = "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"
BYTE_ORDER_MARK = "\ufeff"  # some editors start a file with it
CHUNK_SIZE = 2**17  # characters or tokens to process at a time

# GPT-2's pre-tokenizer splits text into contractions, words, numbers, punctuation and whitespace.
# This is tiktoken's pattern, with most alternatives in one group, which tiktoken matches faster.
PRETOKENIZER_PATTERN = (
    r"(?:'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+$)|\s+(?!\S)|\s"
)
# No GPT-2 token crosses from a non-space to a space, or from a letter or digit to punctuation.
CHUNK_BOUNDARY_PATTERN = re.compile(r"(?<=\S)[ \t\n]|(?<=[^\W_])[!-/:-@，。、；：！？]")

# An integer stride can align with lines of equal length, and the model then overfits to positions.
# The golden ratio is irrational, so the window starts align with no period.
MEAN_OVERLAP = (5**0.5 - 1) / 2  # tokens that a window shares with the next, with stride = 0


@cache
def load_tokenizer(directory: str = Settings.tokenizer) -> tiktoken.Encoding:
    """tiktoken.get_encoding("gpt2"), but from the hub, as many networks block tiktoken's host."""
    directory = os.path.expanduser(directory)
    if not directory:  # tiktoken downloads, verifies and caches the files
        endpoint = os.getenv("HF_ENDPOINT") or "https://huggingface.co"
        directory = f"{endpoint.rstrip('/')}/{GPT2}/resolve/main"

        # tiktoken's default cache is in the temporary directory, which a reboot may clear.
        cache_directory = os.path.expanduser("~/.cache/train_gpt")
        with suppress(OSError):
            os.makedirs(cache_directory, exist_ok=True)
            if os.access(cache_directory, os.W_OK) or os.listdir(cache_directory):
                os.environ.setdefault("TIKTOKEN_CACHE_DIR", cache_directory)

    with reraise_as_user_error(
        f"Cannot load {directory}. Set tokenizer to a directory with merges.txt and vocab.json."
    ):
        ranks = data_gym_to_mergeable_bpe_ranks(
            f"{directory}/merges.txt", f"{directory}/vocab.json", MERGES_SHA256, VOCAB_SHA256
        )
    special_tokens = {"<|endoftext|>": GPT2_VOCAB_SIZE - 1}
    enc = tiktoken.Encoding(
        "gpt2", pat_str=PRETOKENIZER_PATTERN, mergeable_ranks=ranks, special_tokens=special_tokens
    )
    enc.encode("a  b")  # if a worker thread made the first call, all would run at half speed
    return enc


def encode_chunks(enc: tiktoken.Encoding, chunks: Iterator[str]) -> Tensor:
    """Tokenize the chunks in parallel, and join them in a tensor of two bytes for each token."""
    encode = partial(enc.encode_to_numpy, allowed_special="all")  # enc.encode, returning an array
    token_bytes = bytearray()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for ids in pool.map(encode, chunks, buffersize=64):
            token_bytes += ids.astype(np.uint16, casting="same_value").data
    return torch.from_numpy(np.frombuffer(token_bytes, np.uint16))


def read_text(settings: Settings) -> Iterator[str]:
    """Yield the input in chunks, with <|endoftext|> between files."""
    bundled_path = SCRIPT.with_name("input.txt")
    default_path = bundled_path if bundled_path.exists() else "input.txt"
    path = Path(settings.input or default_path).expanduser()
    files = [path] if path.exists() and not path.is_dir() else sorted(find_files(path))
    require(files, f"input={path} must be a file, a matching glob, or a directory of .txt or .md.")
    gigabytes = sum(map(os.path.getsize, files)) / 1e9
    require(gigabytes <= 8, f"input={path} has {gigabytes:.1f} GB, over the limit of 8 GB.")
    print_rank0(f"reading {path} (files: {len(files)})")

    for file_path in files:
        if file_path != files[0]:
            yield "<|endoftext|>"
        with reraise_as_user_error(f"Cannot read {file_path}."):
            with open(file_path, encoding=settings.encoding) as file:
                yield from read_chunks(file)


def read_chunks(file: Any) -> Iterator[str]:
    """Yield the text, split only at boundaries that cannot change its tokens."""
    try:
        chunk = file.read(CHUNK_SIZE).removeprefix(BYTE_ORDER_MARK)
        while text := file.read(CHUNK_SIZE):
            if boundary := CHUNK_BOUNDARY_PATTERN.search(text):
                yield chunk + text[: boundary.start()]
                chunk = text[boundary.start() :]
            else:
                chunk += text
                require(  # tiktoken fails at a million, and the next boundary may be a chunk away
                    len(chunk) <= 850_000,
                    f"{file.name} has {len(chunk):,} characters without a break, "
                    "over the tokenizer limit of 850,000.",
                )
        yield chunk
    except UnicodeDecodeError as error:
        remainder = error.object[error.start :]  # from the invalid byte to the file's position
        offset = file.buffer.tell() - len(remainder)
        raise UserError(
            f"{file.name} is not {file.encoding}: byte {remainder[0]:#04x} at offset {offset}. "
            "Fix that character, or set encoding, such as utf-16 or cp1252."
        ) from None


def find_files(path: Path) -> Iterator[Path]:
    """Yield a directory's .txt and .md files, or a glob's matches, except hidden and run files."""
    root = next(filter(Path.is_dir, (path, *path.parents)))
    is_glob = root != path
    for file in root.glob(str(path.relative_to(root)) if is_glob else "**/*"):
        relative_path = file.relative_to(root)
        is_text = is_glob or file.suffix.lower() in (".txt", ".md")
        is_hidden = any(part.startswith(".") for part in relative_path.parts)
        # If root itself is a run directory, exclude only its copies of the script.
        is_copy = re.fullmatch(r"script(_step\d+_*)?\.py", str(relative_path))
        directories = [root] if is_copy else relative_path.parents[:-1]
        is_run_file = any(is_run_directory(root / directory) for directory in directories)
        if file.is_file() and is_text and not is_hidden and not is_run_file:
            yield file


def get_training_split(tokens: Tensor, settings: Settings) -> Tensor:
    return tokens[: int(len(tokens) * (1 - settings.val_fraction))]  # the rest is for validation


def make_loader(tokens: Tensor, settings: Settings) -> DataLoaderLite:
    tokens = get_training_split(tokens, settings)
    B = get_global_batch_size(settings)
    T = settings.T
    stride = settings.stride or T
    required_count = (B - 1) * stride + T + 1
    require(
        len(tokens) >= required_count,
        f"input has {len(tokens)} training tokens, but {B} sequences of {T=} at {stride=} need "
        f"{required_count}. Add text, or lower B, T, stride or val_fraction.",
    )

    if settings.stride or settings.shuffle:
        return WindowLoader(B, T, tokens, settings)
    return DataLoaderLite(B, T, tokens)


class WindowLoader(DataLoaderLite):
    """Batches of sliding windows, in order or shuffled."""

    def __init__(self, B: int, T: int, tokens: Tensor, settings: Settings) -> None:
        self.B = B
        self.T = T
        self.settings = settings
        self.tokens = tokens
        self.windows = tokens.unfold(0, T + 1, 1)  # row i is the T + 1 tokens that start at i
        self.current_position = 0  # in batches, not tokens

        if settings.stride:
            self.windows_per_epoch = len(self.windows[:: settings.stride])
        else:  # covers the text plus T tokens (see get_window_start), rounded up to whole batches
            self.windows_per_epoch = B * math.ceil((len(tokens) + T) / (T - MEAN_OVERLAP) / B)
        print_rank0(f"1 epoch = {self.windows_per_epoch // B} batches")

    def next_batch(self) -> tuple[Tensor, Tensor]:
        epoch, batch_index = divmod(self.current_position, self.windows_per_epoch // self.B)
        self.current_position += 1

        epoch_seed = f"{self.settings.seed} {epoch}"
        starts = []
        for index in range(batch_index * self.B, (batch_index + 1) * self.B):
            if self.settings.shuffle:
                index = permute_index(index, self.windows_per_epoch, epoch_seed)
            starts.append(self.get_window_start(index, epoch_seed))

        return split_windows(self.windows[starts], "cpu")

    def get_window_start(self, index: int, epoch_seed: str) -> int:
        if self.settings.stride:
            return index * self.settings.stride

        # Each epoch starts at a random offset, and wraps around to cover the tokens that it skips.
        # Offsets are counted from T before the text, so that the first tokens are covered too.
        offset = random.Random(epoch_seed).randrange(self.T) + int(index * (self.T - MEAN_OVERLAP))
        start = offset % (self.T + len(self.tokens)) - self.T
        return min(max(0, start), len(self.windows) - 1)  # clamp a window that is out of range


def split_windows(rows: Tensor, device: str) -> tuple:
    """Return the inputs and the targets of windows of T + 1 tokens."""
    return rows[:, :-1].long().to(device), rows[:, 1:].long().to(device)


def permute_index(index: int, count: int, seed: str) -> int:
    """Apply a pseudorandom permutation of range(count) to index, without storing the permutation.

    Each round is invertible, so no two indices have the same result.
    """
    bits = count.bit_length()
    rng = random.Random(seed)
    rounds = [(rng.getrandbits(bits) | 1, rng.getrandbits(bits)) for _ in range(6)]

    while True:  # cycle walking: repeat until the result is below count
        for odd_factor, offset in rounds:
            index = (index * odd_factor + offset) % 2**bits  # mixes low bits into high bits
            index ^= index >> ((bits + 1) // 2)  # mixes high bits into low bits
        if index < count:
            return index


class GPTDatasetV1(TensorDataset):
    """For a custom loop: the companion lecture's (input, target) windows, `stride` tokens apart."""

    def __init__(self, txt: str, tokenizer: tiktoken.Encoding, max_length: int, stride: int):
        tokens = tokenizer.encode_to_numpy(txt.removeprefix(BYTE_ORDER_MARK), allowed_special="all")
        windows = torch.tensor(tokens, dtype=torch.long).unfold(0, max_length + 1, stride)
        super().__init__(windows[:, :-1], windows[:, 1:])  # views, not copies


def create_dataloader_v1(
    txt: str,
    batch_size: int = 4,
    max_length: int = 256,
    stride: int = 128,
    shuffle: bool = True,
    drop_last: bool = True,
    num_workers: int = 0,
) -> DataLoader:
    """With num_workers, the calling code must be under `if __name__ == "__main__":`."""
    dataset = GPTDatasetV1(txt, load_tokenizer(), max_length, stride)
    return DataLoader(dataset, batch_size, shuffle, drop_last=drop_last, num_workers=num_workers)


def show_batch(settings: Settings) -> None:
    """Print the context and the target at each position of the first window."""
    enc = load_tokenizer(settings.tokenizer)
    x, y = make_loader(load_tokens(settings), settings).next_batch()
    for t, target in enumerate(y[0].tolist()):
        print_rank0(f"{enc.decode(x[0, : t + 1].tolist())!r} ----> {enc.decode([target])!r}")


# ---- 10. Parameter groups and the Muon optimizer -------------------------------------------------


def make_parameter_groups(model: GPT, settings: Settings) -> list[dict]:
    """Give the parameters with V rows (the token embedding, an untied head) their own lr."""
    embeddings = []
    other_parameters = []
    for p in model.parameters():
        if p.dim() and len(p) >= settings.vocab_size:
            embeddings.append(p)
        else:
            other_parameters.append(p)
    embedding_lr = settings.lr * settings.embedding_lr_scale
    return [{"params": other_parameters}, {"params": embeddings, "lr": embedding_lr}]


class Muon(torch.optim.AdamW):
    """Updates the blocks' matrices with orthogonalized momentum, and the rest with AdamW."""

    def __init__(self, parameters: Any, model: GPT, settings: Settings, **options: Any) -> None:
        super().__init__(parameters, **options)
        self.settings = settings
        self.embeddings = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices = [
                p
                for p in group["params"]
                if p.grad is not None
                and p.dim() == 2
                and p not in self.embeddings
                and len(p) < self.settings.vocab_size  # not lm_head
            ]
            for shape in {p.shape for p in matrices}:  # batching matrices of one shape is faster
                self.update_matrices([p for p in matrices if p.shape == shape], group)
        super().step()

    def update_matrices(self, matrices: list, group: dict) -> None:
        beta1, _beta2 = group["betas"]
        gradients = torch.stack([self.apply_momentum(matrix, beta1) for matrix in matrices])
        with autocast(gradients.device.type, self.settings.precision):
            updates = orthogonalize(gradients)

        lr = group["lr"]
        row_count, column_count = matrices[0].shape
        step_size = 10 * lr * max(1, row_count / column_count) ** 0.5  # Muon needs 10x AdamW's lr
        for matrix, update in zip(matrices, updates, strict=True):
            matrix.mul_(1 - lr * group["weight_decay"])
            matrix.sub_(update, alpha=step_size)
            matrix.grad = None  # so that AdamW skips it

    def apply_momentum(self, matrix: Any, beta1: float) -> Tensor:
        """Nesterov momentum: interpolate the gradient with its exponential moving average."""
        state = self.state[matrix]
        if not state:
            state.update(momentum=torch.zeros_like(matrix), step=torch.zeros(()))

        state["momentum"].lerp_(matrix.grad, 1 - beta1)  # a.lerp_(b, w) is a += w * (b - a)
        return matrix.grad.lerp_(state["momentum"], beta1)


def orthogonalize(x: Tensor) -> Tensor:
    """Newton-Schulz iteration: bring the singular values of each matrix in x close to 1."""
    _matrix_count, row_count, column_count = x.shape
    if row_count > column_count:  # the transpose has a smaller Gram matrix
        return orthogonalize(x.mT.contiguous()).mT

    x /= x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)  # all singular values are now at most 1
    for _ in range(5):
        gram = x @ x.mT
        # baddbmm(a, b, c) is beta * a + alpha * b @ c.
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


# ---- 11. Sampled softmax -------------------------------------------------------------------------

FULL_SOFTMAX_STEPS = 20  # a run's first steps, which lower the logits of all unseen tokens at once


@dataclass
class SampledSoftmax:
    """Estimates the loss from the logits of the targets, and of a sample of the other tokens.

    Most of a small model's work is the logits of the whole vocabulary, which this avoids.
    """

    sampling_weights: Tensor  # (V,)
    min_class_count: int
    noise: Any = None  # (V,), uniform in [0, 1)

    def sample_noise(self, step_seed: int) -> None:
        """Call once for each step, so that an added forward pass does not change the classes."""
        rng = torch.Generator().manual_seed(step_seed)
        weights = self.sampling_weights
        self.noise = torch.rand(len(weights), generator=rng).to(weights.device)

    def __call__(self, x: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        """x is (B, T, C), and head is the (V, C) weight of lm_head."""
        y = targets.flatten()
        weights = self.sampling_weights.index_fill(0, y, math.inf)  # include all targets
        class_count = max(self.min_class_count, 2 * len(y))  # at most half are targets

        # Priority sampling, without replacement. The highest excluded priority is the threshold.
        priorities, ids = (weights / self.noise).topk(min(class_count + 1, len(weights)))
        classes = ids[:-1].sort().values
        inclusion_probabilities = (weights[classes] / priorities[-1]).clamp(max=1)

        # Use only those rows of lm_head. The bias is the importance weight that makes the
        # softmax's denominator an unbiased estimate.
        logits = F.linear(x, F.embedding(classes, head), -inclusion_probabilities.log())
        y = y.where(y < 0, torch.searchsorted(classes, y))  # cross_entropy ignores a target of -100
        return F.cross_entropy(logits.flatten(0, 1), y)


@torch.no_grad()
def enable_sampled_softmax(model: Any, tokens: Tensor, settings: Settings) -> None:
    """Set model.estimate_loss, or reject an edit that its branch in GPT.forward would bypass."""

    def compute_plain_loss(x: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, head).flatten(0, 1), targets.flatten())

    # Evaluate the text's first batch, without the branch and with it.
    rows = tokens.unfold(0, settings.T + 1, settings.T)[: settings.B]
    losses = []
    for estimate_loss in (None, compute_plain_loss):
        model.estimate_loss = estimate_loss
        torch.manual_seed(0)  # the same dropout masks in both passes
        logits, loss = model(*split_windows(rows, settings.device))
        losses.append(loss)

    took_branch = logits is None
    require(  # a fallback to the full softmax would change the results
        took_branch and torch.isclose(*losses),
        f"sampled_softmax={settings.sampled_softmax} needs the unedited lm_head and loss, with no "
        "hooks. Set it to 0, in PRESETS or by flag, for this run and for its baseline.",
    )

    # Frequent tokens have large logits, so sample them more often. Any token can be sampled.
    counts = torch.zeros(len(model.lm_head.weight))
    for chunk in get_training_split(tokens, settings).split(CHUNK_SIZE):
        counts += chunk.int().bincount(minlength=len(counts))  # bincount rejects uint16
    sampling_weights = (counts.to(settings.device) + 0.3) ** 0.75
    model.estimate_loss = SampledSoftmax(sampling_weights, settings.sampled_softmax)
    print_rank0("using sampled softmax: the training loss is an estimate")


# ---- 12. Validation ------------------------------------------------------------------------------

EVAL_BATCH_TOKENS = 512  # the unit of eval_batches, so that the val loss is independent of B


def make_eval_batches(tokens: Tensor, settings: Settings) -> list[Tensor]:
    """Return windows of T + 1 tokens from the validation split, in batches of B."""
    tokens = tokens[len(get_training_split(tokens, settings)) :]
    T = settings.T
    require(
        len(tokens) > T,
        f"val_fraction={settings.val_fraction} leaves {len(tokens)} validation tokens, "
        f"but {T=} needs {T + 1}.",
    )

    windows = tokens.unfold(0, T + 1, T)
    if settings.steps:  # in training, evaluate the same evenly spaced subset each time
        count = min(len(windows), math.ceil(settings.eval_batches * EVAL_BATCH_TOKENS / T))
        return list(windows[torch.arange(count) * len(windows) // count].split(settings.B))

    batches = list(windows.split(settings.B))
    remainder = tokens[len(windows) * T :]
    if len(remainder) > 1:
        batches.append(remainder.unsqueeze(0))
    return batches


def evaluate_loss(model: GPT, batches: list[Tensor], settings: Settings, label: str) -> float:
    """Print and return the plain cross-entropy, without any penalty in forward's loss."""
    device = settings.device
    total_loss = 0.0
    with eval_mode(model), autocast(device, settings.precision):
        for rows in batches[RANK::WORLD_SIZE]:
            x, y = split_windows(rows, device)
            logits, _loss = model(x, y)  # without targets, a GPT may omit some logits
            logits = logits.flatten(0, -2).float()  # (B*T, V)
            total_loss += F.cross_entropy(logits, y.flatten(), reduction="sum").item()

    token_count = sum(rows[:, 1:].numel() for rows in batches)
    loss = all_reduce(total_loss, device) / token_count
    print_rank0(f"{label}: {loss:.6f} (from {token_count:,} tokens)")
    return loss


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Disable dropout and gradients, and restore each module's own mode afterwards."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


# ---- 13. Sampling --------------------------------------------------------------------------------

SAMPLING_LOCK = threading.RLock()  # the KV cache is model state, so one thread samples at a time


def print_samples(model: GPT, settings: Settings) -> None:
    rng = torch.Generator().manual_seed(settings.seed)
    for _ in range(settings.samples):
        print_rank0("sample:")
        for text in stream_text(model, settings, rng):
            print_rank0(text, end="")
        print_rank0("")


def sample(model: GPT, prompt: str, **flags: object) -> str:
    """For custom code: return the prompt and its continuation. flags are settings, such as seed."""
    settings = make_settings(get_setting_values(model.config) | flags)
    settings.prompt = prompt
    settings.sample_tokens = settings.sample_tokens or Settings.sample_tokens  # a run may have 0
    return "".join(stream_text(model, settings, torch.Generator().manual_seed(settings.seed)))


def stream_text(model: Any, settings: Settings, rng: torch.Generator) -> Iterator[str]:
    """Yield the prompt, and then its continuation as it is generated, in whole characters."""
    yield settings.prompt
    attention_modules = [module for module in model.modules() if hasattr(module, "kv_cache")]
    with SAMPLING_LOCK, eval_mode(model):  # no autocast: bf16 rounds large logits too coarsely
        for attention in attention_modules:
            attention.kv_cache = KVCache(model)
        try:
            yield from codecs.iterdecode(generate(model, settings, rng), "utf-8", "replace")
        finally:
            model.cache_position = 0
            for attention in attention_modules:
                attention.kv_cache = None


def generate(model: GPT, settings: Settings, rng: torch.Generator) -> Iterator[bytes]:
    """Autoregressive generation: sample a token, append it and repeat, until <|endoftext|>."""
    enc = load_tokenizer(settings.tokenizer)
    prompt = settings.prompt or "<|endoftext|>"
    tokens = enc.encode(prompt.removesuffix("\n"), allowed_special="all")
    if prompt.endswith("\n"):  # before more text, as in training, a newline is a token of its own
        tokens += enc.encode("\n")

    has_text = bool(settings.prompt.strip())
    # A custom GPT from outside run() has no trained_length.
    context_length = getattr(model, "trained_length", model.config.block_size)
    max_length = min(context_length, len(tokens) + settings.sample_tokens)
    use_kv_cache = supports_kv_cache(model, max_length)
    cache_position = 0

    for _ in range(settings.sample_tokens):
        if len(tokens) > context_length:  # sliding the window shifts positions, so reset the cache
            tokens = tokens[-context_length:]
            cache_position = 0

        logits = compute_next_logits(model, tokens, cache_position)
        if use_kv_cache:
            cache_position = len(tokens)
        token = sample_token(logits[: enc.n_vocab], settings, rng)  # further ids are padding
        tokens.append(token)

        if token != enc.eot_token:
            token_bytes = enc.decode_single_token_bytes(token)
            has_text |= not token_bytes.isspace()
            yield token_bytes
        elif has_text:  # before any text, <|endoftext|> only starts a document
            return


def compute_next_logits(model: GPT, tokens: list[int], cache_position: int) -> Tensor:
    """Return the next token's logits. The KV cache already holds tokens[:cache_position]."""
    model.cache_position = cache_position
    logits, _loss = model(torch.tensor([tokens[cache_position:]], device=get_device(model)))
    return logits.flatten(0, -2)[-1].cpu()  # (V,), at the last position


def sample_token(logits: Tensor, settings: Settings, rng: torch.Generator) -> int:
    """Top-k sampling with temperature."""
    logits, tokens = logits.topk(min(settings.top_k or len(logits), len(logits)))  # descending
    if settings.temperature == 0:  # greedy decoding
        return int(tokens[0])

    probabilities = F.softmax(logits.double() / settings.temperature, dim=0)
    return int(tokens[torch.multinomial(probabilities, 1, generator=rng)])


@dataclass
class KVCache:
    """One layer's earlier keys and values, so that a new token computes only its own position."""

    model: GPT
    k: Any = None  # (B, H, T, C/H)
    v: Any = None

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Append the new tokens' k and v at the model's cache_position."""
        if position := self.model.cache_position:
            k = torch.cat([self.k[:, :, :position], k], dim=2)
            v = torch.cat([self.v[:, :, :position], v], dim=2)
        self.k = k
        self.v = v
        return k, v


def supports_kv_cache(model: GPT, max_length: int) -> bool:
    """Test that the KV cache preserves the logits, which rotary positions or a local mask break."""
    tokens = list(range(max_length))  # the last one attends to every position of the sample
    with suppress(RuntimeError, IndexError), disable_tf32():
        expected = compute_next_logits(model, tokens, 0)
        compute_next_logits(model, tokens[:-1], 0)  # fills the cache, without the last token
        actual = compute_next_logits(model, tokens, max_length - 1)
        return is_close(actual, expected)
    return False


# ---- 14. Checkpoints, their migrations and the run directory -------------------------------------

CHECKPOINT_FORMAT = 5  # raise it when a field changes meaning, and extend migrate_checkpoint
FINGERPRINT_TOKENS = slice(0, None, 3200)  # 16 token ids, evenly spaced in the vocabulary
LOG_COLUMNS = ("step", "loss", "val_loss", "lr", "step_ms", "tokens_per_sec")


class Checkpoint(NamedTuple):
    """The keys of a .pt file, read-only. A new run starts from an empty Checkpoint."""

    format: int = CHECKPOINT_FORMAT
    settings: Values = {}  # the run's settings
    defaults: Values = {}  # the values at the top of the file, to detect later edits
    model: dict = {}  # state_dict
    fingerprint: Tensor | None = None  # see compute_fingerprint
    context: int = 0  # the model's trained_length
    text: str = ""  # dataset hash: SHA-256 of the tokens
    held_out: dict = {}  # for each dataset hash, the fraction that no run has trained on
    step: int = 0  # completed steps
    batch: int = 0  # global batch size
    position: int = 0  # the loader's current_position
    optimizer: dict = {}  # optimizer state, in checkpoint.pt only
    val_loss: float = math.inf  # in best.pt only


def load_source_checkpoint(settings: Settings, exit_stack: ExitStack) -> Checkpoint:
    """Load the checkpoint that resume or init_from names."""
    if settings.resume:
        path = Path(settings.resume)
        if RANK == 0 and path.is_dir():
            lock_directory(path, exit_stack)  # first, or an active run could save after the load
        return load_checkpoint(path / "checkpoint.pt")

    if not settings.init_from:
        return Checkpoint()
    if not is_run_path(settings.init_from):
        return load_pretrained(settings.init_from)
    path = Path(settings.init_from)
    checkpoint = load_checkpoint(path / "checkpoint.pt" if path.is_dir() else path)
    return checkpoint._replace(step=0, optimizer={})  # a new run, with the source's weights


def is_run_path(source: str) -> bool:
    """Whether init_from names a run of this script, rather than a Hugging Face model."""
    if os.path.exists(source):
        return not Path(source, "config.json").exists()
    return source.startswith("runs/")  # any other missing path is a name on the hub


def load_checkpoint(path: Path) -> Checkpoint:
    with reraise_as_user_error(f"Cannot load {path}."), zipfile.ZipFile(path) as archive:
        require(not archive.testzip(), f"{path} is corrupt.")  # torch.load ignores the checksums
        fields = torch.load(path, map_location="cpu", weights_only=True)
        require(
            fields["format"] <= CHECKPOINT_FORMAT,
            f"{path} has format {fields['format']}, above {CHECKPOINT_FORMAT}. Update this script.",
        )
        migrate_checkpoint(fields)
        return Checkpoint(**{key: fields[key] for key in Checkpoint._fields if key in fields})


def migrate_checkpoint(fields: dict) -> None:
    """Add the fields and settings that formats 1 to 4 lack."""
    settings = fields["settings"]
    fields.setdefault("held_out", {}).setdefault(fields["text"], settings["val_fraction"])
    if fields["format"] < 5 and settings["init_from"]:
        settings["sampled_softmax"] = 0  # such a run used the full softmax, whatever this value was
    if fields["format"] < 4 and settings["shuffle"] and not settings["stride"]:
        settings["stride"] = settings["T"]  # the meaning of stride = 0 in those formats

    if fields["format"] == 1:
        settings.update(
            vocab_size=len(fields["model"]["wte.weight"]), dropout=0.0, optimizer="adamw"
        )
        # A Hugging Face model was trained on all of its positions. A missing source may be a
        # deleted run, so treat it as a hub name only if it contains "gpt".
        source = settings["init_from"]
        is_pretrained = not is_run_path(source) and (os.path.exists(source) or "gpt" in source)
        fields["context"] = settings["block_size" if is_pretrained else "T"]


def load_model_weights(model: GPT, checkpoint: Checkpoint, settings: Settings) -> None:
    mismatch = (
        f"This script's code changes the predictions of {settings.resume or settings.init_from}. "
        "To keep them, undo your edits, or use the run's script.py."
    )
    with reraise_as_user_error(mismatch):
        model.load_state_dict(checkpoint.model, strict=False)
    model.trained_length = checkpoint.context

    if checkpoint.fingerprint is not None:
        fingerprint = compute_fingerprint(model, len(checkpoint.fingerprint))
        if not is_close(fingerprint, checkpoint.fingerprint):
            require(not settings.resume and not settings.export, mismatch)
            print_rank0(f"warning: {mismatch}")


def load_optimizer_state(optimizer: Optimizer, model: GPT, checkpoint: Checkpoint) -> None:
    optimizer.step()  # a no-op without gradients, but a scheduler warns if it steps first
    parameters: Any = model.named_parameters()
    if checkpoint.format < 3:  # keyed by index, with wte last
        parameters = enumerate(sorted(model.parameters(), key=lambda p: p is model.wte.weight))

    for name, p in parameters:
        for key, value in checkpoint.optimizer["state"].get(name, {}).items():
            if torch.is_tensor(value):
                value = value.to(p.device, copy=True)
            optimizer.state[p][key] = value


def compute_fingerprint(model: nn.Module, length: int) -> Tensor:
    """A few fp32 log-probabilities at each position of a fixed input, to detect edited code."""
    idx = torch.arange(length, device=get_device(model)).unsqueeze(0)
    with eval_mode(model), disable_tf32():
        # Without targets, some GPTs return only the last logits. A transformers model takes none.
        outputs = model(idx, idx) if isinstance(model, GPT) else model(idx)

    logits = outputs[0].flatten(0, -2)[:, :GPT2_VOCAB_SIZE]  # (T, V), without any padding
    return logits.log_softmax(-1)[:, FINGERPRINT_TOKENS].cpu().contiguous()


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Equal up to fp32 rounding, which differs between devices."""
    return bool((actual - expected).abs().max() <= 1e-3 * expected.std())


def lock_directory(directory: Path, exit_stack: ExitStack) -> None:
    """Create the directory, and lock it against other runs."""
    with reraise_as_user_error(f"Cannot lock {directory}. It must be writable, and not in use."):
        try:
            exit_stack.enter_context(filelock.FileLock(directory / ".lock", timeout=0))
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOTSUP):  # some file systems have no locks
                raise


def reserve_run_directory(directory: Path, exit_stack: ExitStack) -> None:
    """A new run may overwrite only the metadata of an earlier run that saved no checkpoint."""
    lock_directory(directory, exit_stack)
    protected_filenames = ["checkpoint.pt", "best.pt"]
    if not is_run_directory(directory):
        protected_filenames += ["log.csv", "settings.json", "script.py"]
    for name in protected_filenames:
        require(not (directory / name).exists(), f"out={directory} has a {name}. Set a new out.")


def reserve_numbered_directory(exit_stack: ExitStack) -> Path:
    """Create the first of runs/1, runs/2, ... that does not exist."""
    run_number = 1
    while True:
        directory = Path(f"runs/{run_number}")
        with suppress(FileExistsError):
            os.makedirs(directory)  # atomic, so that concurrent runs get different numbers
            lock_directory(directory, exit_stack)
            return directory
        run_number += 1


def is_run_directory(directory: Path) -> bool:
    path = directory / "settings.json"
    return path.is_file() and b"embedding_lr_scale" in path.read_bytes()


def write_run_metadata(directory: Path, completed_steps: int, setting_values: Values) -> None:
    """Write the settings, a copy of this script, and the log up to completed_steps."""
    log = trim_log(directory / "log.csv", completed_steps)
    settings_json = json.dumps(setting_values, indent=2)
    for name, text in {"settings.json": settings_json, "script.py": SOURCE, "log.csv": log}.items():
        path = directory / name
        if text:  # a notebook has no SOURCE
            if name != "settings.json" and path.exists() and path.read_bytes() != text.encode():
                back_up_file(path, completed_steps)
            with open_atomic(path) as file:
                file.write(text.encode())


def trim_log(path: Path, completed_steps: int) -> str:
    """Return the log without the steps that a killed run has logged, but not saved."""
    log = io.StringIO()
    writer = csv.DictWriter(log, LOG_COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()

    with suppress(FileNotFoundError):
        for row in csv.DictReader(path.read_text("utf-8-sig", "replace").splitlines()):
            with suppress(KeyError, ValueError):  # the row has no step
                if row["loss"] and float(row["step"]) < completed_steps:
                    writer.writerow(row)
    return log.getvalue()


def back_up_file(path: Path, completed_steps: int) -> None:
    new_path = path.with_stem(f"{path.stem}_step{completed_steps}")
    while new_path.exists():
        new_path = new_path.with_stem(new_path.stem + "_")
    shutil.copy(path, new_path)
    print_rank0(f"kept the earlier {path} as {new_path}")


def plot_losses(directory: Path) -> None:
    from matplotlib.figure import Figure  # an optional dependency

    path = directory / "log.csv"  # a full disk may have truncated its last row
    with reraise_as_user_error(f"Cannot plot {path}."):
        log: Any = np.genfromtxt(
            path, delimiter=",", names=True, ndmin=1, invalid_raise=False, encoding="utf-8-sig"
        )
        val_rows = log[log["val_loss"] >= 0]  # the other rows have nan

    figure = Figure()
    axes = figure.add_subplot(xlabel="step", ylabel="loss", title=directory)
    axes.plot("step", "loss", data=log, label="training")
    if len(val_rows):
        axes.plot("step", "val_loss", "o-", data=val_rows, label="val loss")
    axes.legend()
    with open_atomic(directory / "loss.png") as file:
        figure.savefig(file, format="png")


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Write atomically: write to a temporary file, fsync it, and rename it to path."""
    temporary_path = Path(f"{path}.partial")
    try:
        with reraise_as_user_error(f"Cannot write {path}."), temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file)
    except UserError:
        temporary_path.unlink(missing_ok=True)
        raise
    temporary_path.replace(path)


# ---- 15. Importing and exporting Hugging Face models ---------------------------------------------

FINE_TUNING_LR = 5e-5  # the chapter's lr degrades a pretrained model
HF_FINGERPRINT_LENGTH = 64  # all 1,024 positions would add seconds to every load
SUPPORTED_HF_CONFIG: dict = {
    "activation_function": ["gelu_new", "gelu_pytorch_tanh"],
    "layer_norm_epsilon": [1e-5],
    "tie_word_embeddings": [True],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
}


def import_transformers() -> Any:
    with reraise_as_user_error("Hugging Face models need transformers: pip install transformers"):
        import transformers

        transformers.logging.set_verbosity_error()
        _model_class = transformers.GPT2LMHeadModel  # a lazy import: a broken install fails here
    return transformers


def load_hf_tokenizer(settings: Settings) -> Any:
    load_tokenizer(settings.tokenizer)  # verifies the files, which transformers does not
    source = settings.tokenizer or GPT2
    with reraise_as_user_error(f"Cannot load the tokenizer of {source}."):
        return import_transformers().GPT2Tokenizer.from_pretrained(source)


def load_pretrained(source: str) -> Checkpoint:
    """Convert a Hugging Face directory or hub name to a Checkpoint."""
    hf = import_transformers()
    with reraise_as_user_error(f"init_from={source} is not a valid directory or hub name."):
        tokenizer = hf.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        ids = tokenizer.encode("Hello world", add_special_tokens=False)  # [] with no tokenizer
        require(
            ids in ([15496, 995], []), f"{source} lacks GPT-2's tokenizer: Hello world is {ids}."
        )

        # These arguments override config.json, whose attn_implementation can name code on the hub.
        hf_model, loading_info = hf.GPT2LMHeadModel.from_pretrained(
            source, attn_implementation="eager", dtype=torch.float32, output_loading_info=True
        )
    missing_keys = loading_info["missing_keys"]  # which transformers initializes at random
    require(not missing_keys, f"{source} has missing keys: {missing_keys}")

    config = hf_model.config
    config.block_size = config.n_positions
    config.tie_word_embeddings = hf_model.lm_head.weight is hf_model.transformer.wte.weight
    for name, allowed_values in SUPPORTED_HF_CONFIG.items():
        value = getattr(config, name)
        require(
            value in allowed_values,
            f"{source} has {name}={value!r}, expected {allowed_values[0]!r}.",
        )

    weights = transpose_conv1d_weights(hf_model.transformer.state_dict())
    weights["lm_head.weight"] = weights["wte.weight"]
    architecture = {name: getattr(config, name) for name in ARCHITECTURE_KEYS}
    return Checkpoint(
        settings=architecture | {"lr": FINE_TUNING_LR},
        model=weights,
        fingerprint=compute_fingerprint(hf_model, min(config.block_size, HF_FINGERPRINT_LENGTH)),
        context=config.block_size,
    )


def transpose_conv1d_weights(weights: dict) -> dict:
    """Convert to or from transformers' Conv1D layers, which store the transpose of nn.Linear's."""
    return {name: w.t() if name.startswith("h.") else w for name, w in weights.items()}


def convert_to_transformers(model: GPT, settings: Settings) -> Any:
    """Return the same model as a GPT2LMHeadModel, with only the positions that were trained."""
    hf = import_transformers()
    length = model.trained_length
    config = hf.GPT2Config(
        vocab_size=settings.vocab_size,
        n_positions=length,
        n_ctx=length,  # llama.cpp's name for n_positions
        n_layer=settings.n_layer,
        n_head=settings.n_head,
        n_embd=settings.n_embd,
    )
    hf_model = hf.GPT2LMHeadModel(config)
    hf_model.generation_config.max_length = length

    weights = transpose_conv1d_weights(model.state_dict())
    weights["wpe.weight"] = model.wpe.weight[:length]
    del weights["lm_head.weight"]  # tied to wte
    hf_model.transformer.load_state_dict(weights)

    require(
        is_close(compute_fingerprint(model, length), compute_fingerprint(hf_model, length)),
        f"export={settings.export} needs a standard GPT-2, but edits change the model's logits.",
    )
    return hf_model


def export_model(model: GPT, settings: Settings) -> None:
    """Write the model and its tokenizer to a new directory."""
    tokenizer = load_hf_tokenizer(settings)
    tokenizer.model_max_length = model.trained_length

    directory = Path(settings.export)
    with reraise_as_user_error(f"Cannot export to {directory}."):
        hf_model = convert_to_transformers(model, settings)
        tokenizer.save_pretrained(directory)
        hf_model.save_pretrained(directory)  # the weights are last, so a partial export cannot load
        # safetensors makes its file readable only by the owner.
        shutil.copymode(directory / "config.json", directory / "model.safetensors")
    print_rank0(f"exported {directory}")


# ---- 16. Devices, performance and data parallelism -----------------------------------------------

MAX_GRAPH_TOKENS = 2048  # in a larger batch, kernel launches are too small a part of the step


def init_device(settings: Settings) -> None:
    """Resolve "auto" in device and precision, test the device, and join the process group."""
    settings.device = pick_device(settings.device)
    device = settings.device
    if ":" not in device:
        device += ":" + os.getenv("LOCAL_RANK", "0")  # torchrun's process index on this machine
    with reraise_as_user_error(f"Cannot use device={device}. Set another, such as cpu."):
        torch.ones(1, device=device)

    if "cuda" in device:
        torch.cuda.set_device(device)
    if settings.precision == "auto":
        settings.precision = pick_precision(settings.device)
    if IS_DISTRIBUTED:
        dist.init_process_group(device_id=torch.device(device))  # nccl for GPUs, gloo for CPUs


def pick_precision(device: str) -> str:
    """bf16 is faster than the chapter's fp32 only on hardware with native bf16 instructions."""
    has_native_bf16 = "cuda" in device and torch.cuda.is_bf16_supported(including_emulation=False)
    if device == "cpu" and torch.backends.mkldnn.is_available():
        has_native_bf16 = any(
            map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16"))
        )
    return "bf16" if has_native_bf16 else "fp32"


def get_device(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def wrap_for_training(model: Any, session: Session) -> Any:
    """Apply the optimizations and DDP. Validation and checkpoints use the unwrapped model."""
    settings = session.settings
    if "cpu" in settings.device and settings.precision == "bf16" and settings.T <= 256:
        # Here the math kernel is faster than flash attention, if it computes in bf16.
        session.exit_stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        allow_bf16 = torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp  # applies to CPUs too
        allow_bf16(True)
        session.exit_stack.callback(allow_bf16, False)

    if settings.compile and "mps" not in settings.device:  # compiling has given NaN losses on MPS
        # reduce-overhead replays CUDA graphs, which launch all of a pass's kernels in one call.
        # Each call overwrites the previous loss and gradients, so use session.model for an extra
        # pass. For the same reason, gradient accumulation cannot use this mode.
        is_launch_bound = "cuda" in settings.device and settings.B * settings.T <= MAX_GRAPH_TOKENS
        use_graphs = is_launch_bound and settings.grad_accum == 1 and not IS_DISTRIBUTED
        model = torch.compile(model, mode="reduce-overhead" if use_graphs else None)
    if IS_DISTRIBUTED:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return model


def get_global_batch_size(settings: Settings) -> int:
    return settings.B * settings.grad_accum * WORLD_SIZE


def iter_micro_batches(batch: tuple, model: Any, settings: Settings) -> Iterator[tuple]:
    """Yield this rank's rows of x and y, B at a time."""
    xs, ys = (rows.chunk(WORLD_SIZE)[RANK].chunk(settings.grad_accum) for rows in batch)
    *earlier_batches, last_batch = zip(xs, ys, strict=True)

    # DDP all-reduces the gradients once, in the last backward pass.
    with model.no_sync() if IS_DISTRIBUTED else nullcontext():
        yield from earlier_batches
    yield last_batch


def all_reduce(value: float, device: str, operation: Any = dist.ReduceOp.SUM) -> float:
    """Wait for all ranks, and combine their values."""
    if not IS_DISTRIBUTED:
        return value
    tensor = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(tensor, operation)
    return tensor.item()


def configure_malloc() -> None:
    """Make glibc keep freed memory, until the process exits. Page faults would slow every step."""
    with suppress(OSError):  # not every system has glibc
        glibc = ctypes.CDLL("libc.so.6")
        glibc.mallopt(-1, -1)  # M_TRIM_THRESHOLD: never shrink the heap
        glibc.mallopt(-4, 0)  # M_MMAP_MAX: allocate large tensors on the heap too


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Use IEEE fp32, even if the caller has enabled TF32, which is faster but less precise."""
    backends: Any = torch.backends
    with ExitStack() as exit_stack:
        for matmul in (backends.cuda.matmul, backends.mkldnn.matmul):
            exit_stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "ieee"
        yield


# ---- 17. Errors, output and the command line -----------------------------------------------------

# The out-of-memory errors of the CPU, CUDA and MPS.
OOM_PATTERN = "(out of|allocate|enough) memory|ALLOC_FAILED|Invalid buffer size|MemoryError"
UNPRINTABLE_PATTERN = r"[\0-\b\v-\x1f\x7f-\x9f\ud800-\udfff]"  # control codes and surrogates


class UserError(ValueError):
    """An error that the user can fix. It is printed as one line, without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextmanager
def reraise_as_user_error(message: str) -> Iterator[None]:
    """Convert a library's exception to a UserError that includes the library's message."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{message} Reason:{format_exception_chain(error)}") from error


@contextmanager
def report_out_of_memory(settings: Settings) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        require(
            not re.search(OOM_PATTERN, repr(error)),
            f"Out of memory with B={settings.B} and T={settings.T}. "
            f"Lower B (and raise grad_accum), T or the model's size. {error}",
        )
        raise


def format_exception_chain(error: Any) -> str:
    return f"{format_exception_chain(error.__cause__)} {error}" if error else ""


def print_rank0(text: str, end: str = "\n") -> None:
    """Print and flush on rank 0, replacing control codes and characters that stdout lacks."""
    if RANK == 0:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        text = re.sub(UNPRINTABLE_PATTERN, "\ufffd", text)
        try:
            print(text.encode(encoding, "replace").decode(encoding), end=end, flush=True)
        except OSError:  # the terminal or pipe is closed, and Python would flush again at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def parse_flags(argv: Any) -> Values:
    """Return the flags in argv. Each setting has a flag, with its comment as the help text."""
    parser = ArgumentParser(usage=SUPPRESS, argument_default=SUPPRESS)
    comments = dict(re.findall(r"(?m)^    (\w+): (?:bool|int|float|str) .*  # (.*)", SOURCE))
    for name, setting_type in get_setting_types().items():
        flag = "--" + name.replace("_", "-")
        text = f"{comments.get(name, '')} [{getattr(Settings, name)!r}]"
        text = text.replace("%", "%%")  # argparse treats % as a format specifier
        if setting_type is bool:
            parser.add_argument(flag, help=text, action=BooleanOptionalAction)
        else:
            parser.add_argument(flag, help=text, type=setting_type)
    return vars(parser.parse_args(argv))


def main(argv: Any = None) -> None:
    try:
        run(**parse_flags(argv))
    except KeyboardInterrupt:
        sys.exit(130)  # the shell's convention for Ctrl-C
    except (UserError, OSError, torch._dynamo.exc.ShortenTraceback) as error:
        sys.exit(textwrap.shorten(f"error: {error}", 600))  # torch.compile raises ShortenTraceback


if __name__ == "__main__":
    if Path(sys.argv[0]).name == SCRIPT.name:
        main()
    else:  # in a notebook, sys.argv holds the kernel's flags
        model = run()
