"""One twin's tracked run, trained or read from its folder."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from sgd_dynamics.callbacks import Callback
from sgd_dynamics.experiments.comparison.learner import Learner
from sgd_dynamics.experiments.comparison.problem import Problem
from sgd_dynamics.experiments.comparison.twins import GD, Twin, twin_loop
from sgd_dynamics.experiments.loop import Loop
from sgd_dynamics.objective import untouched
from sgd_dynamics.objective.data.loader import read_batches
from sgd_dynamics.objective.isolation import seed_streams
from sgd_dynamics.progress import training_bar
from sgd_dynamics.run import Outcome, Run, blew_up, holds_run, load_run
from sgd_dynamics.run.folder import HEADER, RECORDS
from sgd_dynamics.seeds import derive_seed
from sgd_dynamics.tracker import Tracker


@dataclass(frozen=True)
class Trainer:
    """Trains twins of one problem to the last of `steps`, measuring at each on the same examples.

    A twin's run goes to `folder`/NAME/seed-SEED, or to `folder`/NAME if it needs no seed. `config`
    is stored with every run.
    """

    problem: Problem
    steps: Sequence[int]
    examples: int | None = None
    folder: Path | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    progress: bool = False

    def run(self, twin: Twin, seed: int, callbacks: Sequence[Callback]) -> Run:
        """Train a twin. One that is in the folder is read, or started over if it was cut off."""
        path, config = self._path(twin, seed), self._config(twin, seed)
        if path is not None and (stored := self.stored(twin, seed)):
            if stored.outcome in ("finished", "diverged"):
                return stored
            for file in (*path.glob("events.out.tfevents.*"), path / RECORDS, path / HEADER):
                file.unlink(missing_ok=True)
        device = self.problem.objective.device
        with untouched(device):
            seed_streams(derive_seed(seed), device)  # Toy data often comes from the plain seed.
            loop, learner = twin_loop(self.problem, twin, seed)
            callbacks = [*callbacks, *twin.callbacks(loop.backward)]
            with self._tracker(twin, loop, learner, callbacks, path, config) as tracker:
                tracker.close(self._train(loop, tracker))
        return tracker.run

    def stored(self, twin: Twin, seed: int) -> Run | None:
        """The twin's run in the folder, if any. One that was made in another way is refused."""
        path = self._path(twin, seed)
        if path is None or not holds_run(path):
            return None
        run, config = load_run(path), self._config(twin, seed)
        changed = [key for key in config | run.config if config.get(key) != run.config.get(key)]
        if changed:
            what = [key for key in changed if key != "checksum"] or ["starting weights or data"]
            raise ValueError(
                f"The run in {path} differs from this one in: {', '.join(what)}. Continue with "
                "the same options, or choose another folder."
            )
        first = run.records[0]["probe/loss"] if run.records else math.nan
        if abs(first - self._first_loss) > 1e-3 * abs(first):
            raise ValueError(
                f"The run in {path} measured another loss or other examples: it starts at a loss "
                f"of {first:.4g}, and this one at {self._first_loss:.4g}. Choose another folder. "
                "`report` still reads that one."
            )
        return run

    @cached_property
    def _first_loss(self) -> float:
        loop, learner = twin_loop(self.problem, GD, seed=0)
        with self._tracker(GD, loop, learner, [], None, {}) as tracker:
            return tracker.measure()["probe/loss"]

    def _path(self, twin: Twin, seed: int) -> Path | None:
        if self.folder is None:
            return None
        return self.folder / twin.name / (f"seed-{seed}" if twin.seeded else "")

    def _config(self, twin: Twin, seed: int) -> dict[str, Any]:
        config = {
            **self.config,
            "twin": twin.name,
            **twin.options,
            "seed": seed if twin.seeded else None,
            "lr": self.problem.lr,
            "batch_size": self.problem.batch_size,
            "steps": self.steps[-1],
            "measurements": len(self.steps),
            "examples": self.examples,
            "checksum": self.problem.checksum,
        }
        return json.loads(json.dumps(config, default=str))

    def _tracker(
        self,
        twin: Twin,
        loop: Loop,
        learner: Learner,
        callbacks: Sequence[Callback],
        path: Path | None,
        config: Mapping[str, Any],
    ) -> Tracker:
        problem, sampler = self.problem, loop.sampler
        tracker = Tracker(
            loop.model,
            loop.optimizer,
            learner.program.loss_fn,
            # With no sampler, the tracker shuffles these into the batches of `problem.objective`.
            read_batches([problem.whole], problem.batch_size),
            every=self.steps,
            log_dir=path,
            callbacks=callbacks,
            examples=self.examples,
            batch_size=problem.batch_size,
            forward=learner.program.forward,
            dropout=False,
            config=config,
            distributed=False,
            check_loop=False,  # A control changes the gradient on purpose.
        )
        if twin.full_batch:
            tracker.describe(scheme=twin.name, batch_size=problem.n, steps_per_epoch=1)
        else:
            order = {"replacement": sampler.replacement, "uniform": sampler.uniform}
            tracker.describe(scheme=sampler.name, **order)
        tracker.note(*problem.notes, *twin.notes(problem))
        return tracker

    def _train(self, loop: Loop, tracker: Tracker) -> Outcome:
        epochs = math.ceil(self.steps[-1] / loop.steps_per_epoch)
        with training_bar(loop, epochs, shown=self.progress) as show:
            for loss in map(float, loop.run(self.steps[-1])):
                show(loss, tracker.records[-1].get("stability/ratio"))
                if not math.isfinite(loss) or tracker.diverged:
                    return "diverged"
        losses = tracker.run.series("probe/loss")[1]
        return "diverged" if losses and blew_up(losses[0], losses[-1]) else "finished"
