"""The lecture's sliding windows, and training on them."""

import random
from pathlib import Path

import pytest
import torch
from support.helpers import assert_same_run, read_log_column, run_tiny
from torch.utils.data import DataLoader

from train_gpt import (
    GPTDatasetV1,
    Settings,
    create_dataloader_v1,
    make_loader,
    permute_index,
    run,
)


def test_create_dataloader_v1_reproduces_lecture_batches(verdict, tokenizer):
    text = verdict.read_text("utf-8")
    assert len(GPTDatasetV1(text, tokenizer, 4, 1)) == 5145 - 4
    batches = iter(create_dataloader_v1(text, 1, max_length=4, stride=1, shuffle=False))
    assert [t.tolist() for t in next(batches)] == [
        [[40, 367, 2885, 1464]],
        [[367, 2885, 1464, 1807]],
    ]
    assert next(batches)[1].tolist() == [[2885, 1464, 1807, 3619]]
    x, y = next(iter(create_dataloader_v1(text, 8, max_length=4, stride=4, shuffle=False)))
    assert x[[1, 7]].tolist() == [[1807, 3619, 402, 271], [284, 3285, 326, 11]]
    assert y[[1, 7]].tolist() == [[3619, 402, 271, 10899], [3285, 326, 11, 287]]


def test_gpt_dataset_v1_matches_reference_and_shares_storage(tokenizer):
    rng, text = random.Random(0), Path("text.txt").read_text()[:300]
    tokens = tokenizer.encode(text)
    for _ in range(50):
        T, stride = rng.randint(1, len(tokens) - 1), rng.randint(1, 30)
        dataset = GPTDatasetV1(text, tokenizer, T, stride)
        starts = range(0, len(tokens) - T, stride)
        expected = [(tokens[i : i + T], tokens[i + 1 : i + T + 1]) for i in starts]
        assert [(x.tolist(), y.tolist()) for x, y in dataset] == expected
        assert dataset[0][0].untyped_storage().nbytes() == 8 * len(tokens)


def test_create_dataloader_v1_shuffles_with_torch_seed():
    def read_epoch(loader, seed):
        torch.manual_seed(seed)
        return [row for x, _ in loader for row in x.tolist()]

    text = Path("text.txt").read_text()
    ordered_loader = create_dataloader_v1(text, 4, 8, 8, shuffle=False, drop_last=False)
    shuffled_loader = create_dataloader_v1(text, 4, 8, 8, drop_last=False)
    assert isinstance(shuffled_loader, DataLoader)
    assert (
        read_epoch(shuffled_loader, 0)
        == read_epoch(shuffled_loader, 0)
        != read_epoch(shuffled_loader, 1)
    )
    assert sorted(read_epoch(shuffled_loader, 0)) == sorted(read_epoch(ordered_loader, 0))


def test_create_dataloader_v1_supports_workers():
    def read_inputs(num_workers):
        text = Path("text.txt").read_text()
        loader = create_dataloader_v1(text, 4, 8, 8, shuffle=False, num_workers=num_workers)
        return [x.tolist() for x, _ in loader]

    assert read_inputs(num_workers=2) == read_inputs(num_workers=0)


def test_permute_index_is_a_bijection():
    for n in [*range(1, 70), 1023, 1024, 1025]:
        assert sorted(permute_index(i, n, str(n)) for i in range(n)) == list(range(n))


def test_permute_index_is_uniform_for_large_count():
    n = 10**12
    order = torch.tensor([permute_index(i, n, "key") for i in range(4000)], dtype=torch.float64) / n
    assert order.histc(10, 0, 1).sub(400).abs().max() < 80  # four standard deviations
    assert torch.corrcoef(torch.stack([order[1:], order[:-1]]))[0, 1].abs() < 0.06


def test_window_loader_reshuffles_each_epoch():
    def get_epoch_starts(seed):
        loader = make_loader(torch.arange(100), Settings(T=5, stride=3, shuffle=True, seed=seed))
        return [[i for _ in range(8) for i in loader.next_batch()[0][:, 0].tolist()] for _ in "12"]

    first, second = get_epoch_starts(seed=0)
    assert sorted(first) == sorted(second) == list(range(0, 95, 3))
    assert first != second and get_epoch_starts(seed=0) == [first, second] != get_epoch_starts(
        seed=1
    )


def read_epoch_starts(loader):
    batches = [loader.next_batch() for _ in range(loader.windows_per_epoch // loader.B)]
    assert all(torch.equal(y, x + 1) for x, y in batches)
    return [start for x, _ in batches for start in x[:, 0].tolist()]


def test_window_loader_covers_all_tokens_each_epoch():
    rng = random.Random(0)
    for _ in range(100):
        B, T = rng.randint(1, 5), rng.randint(1, 30)
        n = B * T + rng.randint(1, 300)
        loader = make_loader(torch.arange(n), Settings(B=B, T=T, shuffle=True))
        for _ in range(3):
            starts = read_epoch_starts(loader)
            assert {start + t for start in starts for t in range(1, T + 1)} == set(range(1, n))
            assert T < 8 or len(starts) <= 1.1 * n / T + B + 2


@pytest.mark.parametrize("T", [6, 7, 12, 47, 48, 49, 128])
def test_window_loader_starts_at_every_line_offset(T):
    """In a long text within an epoch, and in a short one over several."""
    for token_count, epoch_count in ((2000 * T, 1), (20 * T, 150)):
        loader = make_loader(torch.arange(token_count), Settings(B=12, T=T, shuffle=True))
        starts = [start for _ in range(epoch_count) for start in read_epoch_starts(loader)]
        for line_length in {2, 3, 6, 10, T - 1, T, T + 1}:
            assert {start % line_length for start in starts} == set(range(line_length))


def test_preset_learns_fixed_length_lines_at_any_offset(tokenizer):
    rng = random.Random(0)
    lines = [f"{a}+{a}={2 * a}\n" for a in rng.choices(range(1, 3), k=600)]
    Path("text.txt").write_text("".join(lines))
    tiny_preset = dict(n_layer=2, n_embd=32, B=4, T=12, steps=120, eval_every=0, sample_tokens=0)
    model = run(preset="small", input="text.txt", device="cpu", save=False, **tiny_preset)
    tokens = torch.tensor(tokenizer.encode("".join(lines[:20])))
    for offset in range(6):
        rows = tokens[offset:].unfold(0, 13, 12)
        assert model(rows[:, :-1], rows[:, 1:])[1] < 1


def test_window_loader_with_stride_T_matches_data_loader_lite():
    run_tiny(out="a", steps=30)
    run_tiny(out="b", steps=30, stride=8)
    run_tiny(out="c", steps=3, shuffle=True)
    assert_same_run("a", "b")
    assert read_log_column("c") != read_log_column("a")[:3]


def test_show_batch_prints_contexts_and_targets(capsys, forbid_model_construction):
    Path("text.txt").write_text("one two three\nfour five")
    run_tiny(show_batch=True, B=1, T=3)
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "'one' ----> ' two'",
        "'one two' ----> ' three'",
        "'one two three' ----> '\\n'",
    ]
    assert not Path("runs").exists()
