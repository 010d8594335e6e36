"""Brings the steps' numbers to the host in blocks, without waiting for the device."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sgd_dynamics.tracker.watch.sensor import Raw

Entry = tuple[dict[str, Any], Raw]  # What the host knows of a step, and what the device does.


@dataclass
class _Block:
    known: list[dict[str, Any]]
    table: Tensor
    copied: torch.Event | None = None

    def entries(self) -> list[Entry]:
        if self.copied is not None:
            self.copied.synchronize()
        return list(zip(self.known, map(Raw._make, self.table.tolist()), strict=True))


class Transfer:
    """An accelerator's block is read when the next is sent, long after its copy has ended.

    Ranks that work `together` all get the mean of their numbers, and so decide alike.
    """

    def __init__(self, together: bool) -> None:
        self._together = together
        self._waiting: list[Entry] = []
        self._sent: _Block | None = None

    def put(self, known: dict[str, Any], raw: Raw) -> None:
        self._waiting.append((known, raw))

    def send(self, wait: bool = False, alone: bool = False) -> list[Entry]:
        """Start on the waiting steps, and return those that have arrived: with `wait`, all."""
        arrived = self.receive()
        self._sent = self._block(self._together and not alone)
        self._waiting = []
        done = self._sent and (wait or self._sent.copied is None)
        return arrived + self.receive() if done else arrived

    def receive(self) -> list[Entry]:
        """Wait for the steps that were sent."""
        sent, self._sent = self._sent, None
        return sent.entries() if sent else []

    def state_dict(self) -> dict[str, Any]:
        blocks = {"sent": self._sent, "waiting": self._block(reduce=False)}
        return {
            name: [(known, list(raw)) for known, raw in block.entries()] if block else []
            for name, block in blocks.items()
        }

    def load_state_dict(self, state: dict[str, Any], like: Tensor) -> None:
        dtype = torch.promote_types(like.dtype, torch.float32)
        for known, raw in state["waiting"]:
            self.put(known, Raw(*torch.tensor(raw, dtype=dtype, device=like.device)))
        if state["sent"]:
            known, rows = zip(*state["sent"], strict=True)
            self._sent = _Block(list(known), torch.tensor(rows, dtype=dtype, device="cpu"))

    def _block(self, reduce: bool) -> _Block | None:
        if not self._waiting:
            return None
        known = [known for known, _ in self._waiting]
        table = torch.stack([value for _, raw in self._waiting for value in raw])
        table = table.view(len(known), -1)
        if reduce:
            dist.all_reduce(table)
            table /= dist.get_world_size()
        if table.is_cpu:
            return _Block(known, table)
        block = _Block(known, table.to("cpu", non_blocking=True), torch.Event(table.device))
        block.copied.record()  # type: ignore[union-attr]
        return block
