"""Training speed against a padded nn.TransformerEncoder and against a large matmul, in one run.

    python benchmarks/training.py [--device cpu|cuda] [--seconds 10] [--rounds 3]

It needs only the libraries of `ehrpipe train`, and runs from a checkout uninstalled.
The contenders take turns, and each ratio is the median of its rounds.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor, nn
from torch.nn import functional

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from ehrpipe.config.model import SIZES, Dimensions, ModelSettings, Size
from ehrpipe.model.behrt.devices import (
    choose_device,
    full_batch_tokens,
    mixed_precision,
    prefetched,
    seed_generators,
    window_rule,
)
from ehrpipe.model.behrt.network import Behrt
from ehrpipe.model.behrt.optimiser import Optimiser
from ehrpipe.model.behrt.survival import SurvivalLoss
from ehrpipe.model.risks import time_bins
from ehrpipe.tensors.batch import Batch
from ehrpipe.tensors.labels import Prepared
from ehrpipe.tensors.loader import Loader, ShardGroup, ShardGroups
from ehrpipe.tensors.shards import Shard, write_shard
from ehrpipe.tensors.vocabulary import SPECIAL_CODES, Vocabulary

MAX_LENGTH = 512
WARM_UP_STEPS = 60  # on a GPU, enough to meet and compile every shape
VOCABULARY_SIZE = 37_000
CODES_PER_VISIT = 20
HORIZONS_DAYS = (30, 90, 365)

Item = TypeVar("Item")
Work = Iterator[tuple[int, float]]  # each step's real tokens and useful FLOPs


def write_workload(folder: Path, shards: int, subjects_per_shard: int) -> Prepared:
    """Records of median 40 and mean 90 tokens, at most 512, with Zipf codes. All are `train`."""
    random = np.random.default_rng(0)
    frequencies = np.cumsum(1 / np.arange(1, VOCABULARY_SIZE - len(SPECIAL_CODES) + 1))
    folders = tuple(folder / f"shard-{number}" for number in range(shards))
    for shard in folders:
        lengths = random.lognormal(np.log(40), 1.44, subjects_per_shard).round().clip(1, 512)
        positions = np.concatenate([np.arange(length) for length in lengths.astype(int)])
        starts = np.flatnonzero(positions % CODES_PER_VISIT == 0)
        ranks = np.searchsorted(frequencies, random.random(len(positions)) * frequencies[-1])
        arrays = {
            "codes": ranks + len(SPECIAL_CODES),
            "ages": 50 + positions // 100,
            "visit_ids": positions // CODES_PER_VISIT,
            "blocks": np.zeros(len(positions)),
            "visit_offsets": np.append(starts, len(positions)),
            "subject_offsets": np.append(np.flatnonzero(positions[starts] == 0), len(starts)),
            "gap_days": np.full(len(starts), 30),
            "sex": np.zeros(subjects_per_shard),
            "split": np.zeros(subjects_per_shard),
        }
        write_shard(Shard(**arrays), shard)
        days = random.exponential(2000, len(starts))
        labels = {
            "visit_index": np.arange(len(starts)),
            "duration_days": days.clip(max=365),
            "event": (days <= 365).astype(np.int8),
        }
        pq.write_table(pa.table(labels), shard / "labels.parquet")
    label_files = tuple(shard / "labels.parquet" for shard in folders)
    return Prepared(folders, label_files, folder, "mortality", HORIZONS_DAYS, ("mortality",), (1,))


def useful_flops(batch: Batch, settings: ModelSettings) -> float:
    """The transformer's matmuls, forward and backward, for real tokens or steps alone.

    Attention is counted over all pairs of a window's real ones, as is usual for causal models.
    """
    size, is_real = settings.dimensions, torch.arange(len(batch.codes)) <= batch.landmark_rows.max()
    by_steps = settings.encoder == "steps"
    lengths = (batch.visit_ids.amax(1) + 1 if by_steps else batch.attention_mask.sum(1))[is_real]
    tokens, pairs = int(lengths.sum()), int(lengths.square().sum())
    weights = 4 * size.width**2 + 2 * size.width * size.mlp_width
    return 6.0 * size.layers * (weights * tokens + 2 * size.width * pairs)


def endless(loader: Loader[Item]) -> Iterator[Item]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def real_tokens(batch: Batch) -> int:
    """Not those of the windows that only fill a batch of fixed shape."""
    return int(batch.attention_mask[: batch.landmark_rows.max() + 1].sum())


def ehrpipe_steps(prepared: Prepared, settings: ModelSettings, device: torch.device) -> Work:
    groups = ShardGroups(prepared, "train", window_rule(settings, device), landmarks_only=True)
    tokens = full_batch_tokens(settings, device)
    loader = Loader(groups, ShardGroup.batch, batch_tokens=tokens, seed=0)
    codes = (*SPECIAL_CODES, *map(str, range(len(SPECIAL_CODES), VOCABULARY_SIZE)))
    model = Behrt(settings, Vocabulary(codes), time_bins(HORIZONS_DAYS), [1]).to(device)
    schedule = {"learning_rate": 1e-3, "steps_per_epoch": len(loader), "epochs": 10}
    optimiser = Optimiser(SurvivalLoss([model]), **schedule)
    for number, batch in enumerate(prefetched(endless(loader), device)):
        seed_generators(device, number)
        optimiser.step((batch,), number, 0.005)
        yield real_tokens(batch), useful_flops(batch, settings)


class PaddedBehrt(nn.Module):
    """The usual way to write the model, at the same size."""

    def __init__(self, size: Dimensions, attention_dropout: float) -> None:
        super().__init__()
        rows = (VOCABULARY_SIZE, 91, 512, 512)
        self.tables = nn.ModuleList(nn.Embedding(count, size.width) for count in rows)
        self.norm = nn.Sequential(nn.LayerNorm(size.width), nn.Dropout(0.1))
        layer = nn.TransformerEncoderLayer(size.width, size.heads, size.mlp_width, batch_first=True)
        layer.self_attn.dropout = attention_dropout
        self.encoder = nn.TransformerEncoder(layer, size.layers, enable_nested_tensor=False)
        self.head = nn.Sequential(
            nn.Linear(size.width, size.width), nn.ReLU(), nn.Linear(size.width, 1)
        )

    def forward(self, batch: Batch) -> Tensor:
        codes, ages, visit_ids, mask = (
            functional.pad(tensor, (0, MAX_LENGTH - tensor.shape[1]))
            for tensor in (batch.codes, batch.ages, batch.visit_ids, batch.attention_mask)
        )
        indices = (codes, ages, visit_ids, torch.arange(codes.shape[1], device=codes.device))
        x = self.norm(sum(table(index) for table, index in zip(self.tables, indices, strict=True)))
        hidden = self.encoder(x, src_key_padding_mask=mask == 0) * mask[..., None]
        sums = hidden.new_zeros(*batch.gap_days.shape, hidden.shape[2])
        sums.scatter_add_(1, visit_ids[..., None].expand_as(hidden), hidden)
        counts = torch.zeros_like(batch.gap_days).scatter_add_(1, visit_ids, mask.float())
        visits = (sums / counts.clamp(min=1)[..., None])[batch.landmark_rows, batch.landmark_visits]
        logits = self.head(visits)[:, 0]
        return functional.binary_cross_entropy_with_logits(logits, batch.event.float())


def padded_steps(
    loader: Loader[Batch], size: Dimensions, device: torch.device, attention_dropout: float
) -> Work:
    """Every step costs the same, so each is credited with a batch's mean number of real tokens."""
    tokens = sum(int(batch.attention_mask.sum()) for batch in loader) // len(loader)
    model = PaddedBehrt(size, attention_dropout).to(device)
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for batch in endless(loader):
        with mixed_precision(device):
            loss = model(batch.to(device))
        loss.backward()
        adamw.step()
        adamw.zero_grad()
        yield tokens, 0.0


def matmul_steps(device: torch.device) -> Work:
    side = 8192 if device.type == "cuda" else 2048
    with mixed_precision(device):
        dtype = (torch.ones(1, 1, device=device) @ torch.ones(1, 1, device=device)).dtype
    left, right, product = torch.randn(3, side, side, device=device, dtype=dtype)
    while True:
        torch.mm(left, right, out=product)
        yield 0, 2.0 * side**3


def rates(work: Work, device: torch.device, seconds: float) -> tuple[float, float]:
    """Real tokens and FLOPs per second."""
    start = time.perf_counter()
    steps = [next(work)]
    while time.perf_counter() - start < seconds:
        steps.append(next(work))
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    tokens, flops = np.sum(steps, axis=0) / (time.perf_counter() - start)
    return tokens, flops


def compare(
    prepared: Prepared, size: Size, device: torch.device, seconds: float, rounds: int
) -> None:
    # The four-embedding model is what the padded one computes.
    four = ModelSettings(
        size, MAX_LENGTH, sex_embedding=False, gap_embedding=False, whole_record=False
    )
    groups = ShardGroups(prepared, "train", four.window, landmarks_only=True)
    lengths = np.concatenate([group.lengths for group in groups])
    print(f"{size}: median {np.median(lengths):.0f} and mean {lengths.mean():.0f} tokens")
    unsorted = Loader(groups, ShardGroup.batch, batch_size=32, seed=0)
    contenders = {
        "ehrpipe": ehrpipe_steps(prepared, ModelSettings(size), device),
        "ehrpipe over tokens": ehrpipe_steps(prepared, four, device),
        "padded": padded_steps(unsorted, SIZES[size], device, 0.1),
        "padded, dropout alike": padded_steps(unsorted, SIZES[size], device, 0.0),
        "matmul": matmul_steps(device),
    }
    for work in contenders.values():
        for _ in range(WARM_UP_STEPS if device.type == "cuda" else 1):
            next(work)
    results = [
        {name: rates(work, device, seconds) for name, work in contenders.items()}
        for _ in range(rounds)
    ]

    for name in list(contenders)[:-1]:
        rate = statistics.median(result[name][0] for result in results)
        ratio = statistics.median(result["ehrpipe"][0] / result[name][0] for result in results)
        beside = "" if name == "ehrpipe" else f"   ehrpipe is {ratio:.1f}x as fast"
        print(f"{name:<22}{rate:>12,.0f} real tokens/s{beside}")
    ceiling = statistics.median(result["matmul"][1] for result in results)
    shares = [
        statistics.median(result[name][1] / result["matmul"][1] for result in results)
        for name in list(contenders)[:2]
    ]
    reached = f"ehrpipe reaches {shares[0]:.0%}, and over tokens {shares[1]:.0%}"
    print(f"{'matmul':<22}{ceiling / 1e9:>12,.0f} GFLOP/s         {reached}")


def benchmark(device: torch.device, seconds: float, rounds: int) -> None:
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    print(f"torch {torch.__version__} on {gpu or f'the CPU, {torch.get_num_threads()} threads'}")
    with tempfile.TemporaryDirectory() as folder:
        prepared = write_workload(Path(folder), shards=8, subjects_per_shard=5000)
        for size in ("medium", "huge") if gpu else ("medium",):
            compare(prepared, size, device, seconds, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--seconds", type=float, default=10, help="per contender and round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    benchmark(choose_device(arguments.device), arguments.seconds, arguments.rounds)


if __name__ == "__main__":
    main()
