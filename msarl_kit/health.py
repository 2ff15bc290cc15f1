"""The figures by which to tell whether an update went well."""

import torch
from torch import Tensor

from generate import Pack
from rollout import Row


class Health:
    def __init__(self, rows: list[Row], updates: int) -> None:
        self._rows, self._updates = rows, updates
        self._packs: list[Tensor] = []  # left on the device, so that the host need not wait
        self._grad_norm = 0.0
        self._skipped = 0

    def add_pack(self, pack: Pack, logprobs: Tensor, loss: Tensor, clipped: Tensor) -> None:
        sampled = [logprob for i in pack.paths for logprob in self._rows[i].logprobs]
        gap = loss.new_zeros(())
        if len(sampled) == len(logprobs):  # rows that were made by hand may have none
            gap = (logprobs - logprobs.new_tensor(sampled)).abs().sum()
        self._packs.append(torch.stack([loss.detach(), clipped, gap]))

    def add_step(self, grad_norm: Tensor) -> None:
        if grad_norm.isfinite():
            self._grad_norm = grad_norm.item()
        else:
            self._skipped += 1

    def figures(self) -> dict[str, float]:
        totals = torch.stack(self._packs).sum(0) if self._packs else torch.zeros(3)
        loss, clipped, gap = (totals.nan_to_num() / self._updates).tolist()
        tokens = max(1, sum(len(row.advantages) for row in self._rows))
        return {
            "loss": loss,
            "clip_share": clipped / tokens,
            "sampler_gap": gap / tokens,
            "grad_norm": self._grad_norm,
            "skipped": self._skipped,
        }
