"""DistributedDataParallel in two processes that talk over loopback and share one cache."""

from pathlib import Path

import pytest
import sateen
import torch
import torch.distributed as distributed
from checks import graphs
from torch import Tensor, nn

STEPS = 3


class Model(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(512, 512) for _ in range(3))
        self.calls = nn.Buffer(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x).tanh()
            # Each part of the graph changes an argument, as with a batch norm.
            self.calls.add_(1)
        return x


def start() -> tuple[nn.Module, Tensor]:
    """The model, and a batch for each step and rank."""
    torch.manual_seed(0)
    return Model(), torch.randn(STEPS, 2, 8, 512)


def train(model: nn.Module, batches: Tensor) -> None:
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    for batch in batches:
        optimizer.zero_grad()
        model(batch.clone()).square().mean().backward()
        optimizer.step()


def work(rank: int, folder: Path) -> None:
    distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    model, batches = start()
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    train(torch.compile(parallel, backend="sateen", options={"fallback": False}), batches[:, rank])
    torch.save((model.state_dict(), graphs(), sateen.kernels_compiled()), folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.cpu
def test_two_ranks_train_as_one_and_compile_each_kernel_once(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("SATEEN_CACHE_DIR", str(tmp_path / "cache"))
    torch.multiprocessing.spawn(work, (tmp_path,), nprocs=2)
    model, batches = start()
    train(model, batches)
    weights, pieces, compiled = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(2)), strict=True)
    torch.testing.assert_close(weights, (model.state_dict(),) * 2)
    assert min(pieces) > 1, "the graph was not split by bucket"
    entries = (entry.read_bytes() for entry in (tmp_path / "cache").rglob("*") if entry.is_file())
    assert sum(compiled) == sum(b"\x7fELF" in entry for entry in entries) > 0
