"""Run one implementation for benchmark.py: benchmark_worker.py JOB NAME [flags].

It prints `time: Xms` for each repetition of the job, and then its peak memory.
"""

import ctypes
import platform
import resource
import runpy
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))
from support.helpers import make_reference_tokenizer

import train_gpt

job, name, *flags = sys.argv[1:]
overrides = train_gpt.parse_flags(flags + ["--precision=fp32"] * (name == "chapter"))
settings = train_gpt.resolve_settings(overrides, train_gpt.Checkpoint())
train_gpt.init_device(settings)
device = settings.device
dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
architecture = dict(n_layer=settings.n_layer, n_head=settings.n_head, n_embd=settings.n_embd)


def time_calls(function, repeat_count):
    for _ in range(repeat_count):
        start = time.perf_counter()
        function()
        torch.get_device_module(device).synchronize()
        print(f"time: {(time.perf_counter() - start) * 1000:.2f}ms", flush=True)


def load_chapter_tokens():
    text = Path(settings.input or train_gpt.SCRIPT.with_name("input.txt")).read_text()
    return torch.tensor(make_reference_tokenizer().encode(text))


def make_transformers_model():
    import transformers

    sizes = architecture | dict(n_positions=settings.block_size)
    config = transformers.GPT2Config(**sizes, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    return transformers.GPT2LMHeadModel(config)


def time_stock_training():
    """The chapter's loop on the unwrapped model. All baselines except the chapter are tuned."""
    torch.manual_seed(settings.seed)
    if name.startswith("transformers"):
        model = make_transformers_model().to(device)

        def compute_loss(x, y):
            return model(x, labels=y, shift_labels=y, use_cache=False).loss
    else:
        vocab_size = 50257 if name == "chapter" else 50304
        model = train_gpt.GPT(
            train_gpt.GPTConfig(settings.block_size, vocab_size, **architecture)
        ).to(device)

        def compute_loss(x, y):
            return model(x, y)[1]

    if name.endswith("allocator") and platform.libc_ver()[0] == "glibc":
        for option, value in ((-1, -1), (-4, 0)):  # M_TRIM_THRESHOLD and M_MMAP_MAX
            ctypes.CDLL("libc.so.6").mallopt(option, value)
    if name.endswith(("compiled", "graphs")):
        compute_loss = torch.compile(
            compute_loss, mode="reduce-overhead" if "graphs" in name else "default"
        )
    loader = train_gpt.DataLoaderLite(settings.B, settings.T, load_chapter_tokens())
    optimizer = torch.optim.AdamW(model.parameters(), settings.lr, fused=name != "chapter" or None)

    def run_step():
        x, y = loader.next_batch()
        with train_gpt.autocast(device, settings.precision):
            loss = compute_loss(x.to(device), y.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    time_calls(run_step, settings.steps)


def time_lower_bound():
    """Only each weight matrix's three matrix multiplications, into preallocated outputs."""
    C = settings.n_embd
    token_count = settings.B * settings.T
    head = [2048] * 24 + [1152] if device == "cpu" else [50304]  # tiles are faster on a CPU
    sizes = [(C, 3 * C), (C, C), (C, 4 * C), (4 * C, C)] * settings.n_layer + [(C, n) for n in head]

    def make_random_tensor(*size):
        return torch.randn(size, device=device, dtype=dtype)

    weights = [make_random_tensor(n, k) for k, n in sizes]
    buffers = {
        (n, k): (
            make_random_tensor(token_count, k),
            make_random_tensor(token_count, n),
            make_random_tensor(token_count, k),
            make_random_tensor(n, k),
        )
        for k, n in set(sizes)
    }

    def run_step():
        for w in weights:
            x, y, grad_x, grad_w = buffers[w.shape]
            torch.mm(x, w.T, out=y)
            torch.mm(y, w, out=grad_x)
            torch.mm(y.T, x, out=grad_w)

    time_calls(run_step, settings.steps)


def time_sampling():
    if name == "train_gpt":
        torch.manual_seed(settings.seed)
        model = train_gpt.GPT(settings).to(device)
        return time_calls(lambda: train_gpt.print_samples(model, settings), settings.steps)
    model, prompt = make_transformers_model().to(device).eval(), torch.tensor([[198]]).to(device)
    options = dict(
        min_new_tokens=settings.sample_tokens,
        max_new_tokens=settings.sample_tokens,
        top_k=settings.top_k,
    )
    options |= dict(cache_implementation="static") if name.endswith("static") else {}
    time_calls(lambda: model.generate(prompt, do_sample=True, **options), settings.steps)


if job == "sample":
    time_sampling()
elif job == "tokenize":
    time_calls(
        (lambda: train_gpt.load_tokens(settings)) if name == "train_gpt" else load_chapter_tokens, 1
    )
elif name.startswith("train_gpt"):
    sys.argv[1:] = flags + ["--compile"] * name.endswith("compiled")
    runpy.run_path(train_gpt.__file__, run_name="__main__")
elif name == "lower bound":
    time_lower_bound()
else:
    time_stock_training()

resident_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
    1 if sys.platform == "darwin" else 1024
)
on_gpu = device.startswith("cuda") and job != "tokenize"
print(f"peak bytes: {torch.cuda.max_memory_reserved() if on_gpu else resident_bytes}")
