"""Runs the configs of a sweep side by side, so that one that fails loses no other."""

from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor

from joblib import Parallel, delayed

from sgd_dynamics.experiments.config import TrainConfig
from sgd_dynamics.experiments.sweep.results import (
    ERROR_FILE,
    Result,
    failure,
    folder_of,
    without_exit,
)
from sgd_dynamics.experiments.train import train
from sgd_dynamics.run import FolderInUse, hold_folder


def run_one(config: TrainConfig) -> Result:
    """Train or continue one run. A failure is returned, with its traceback left in the folder.

    SystemExit passes: that is how submitit leaves a job that it has requeued.
    """
    out = folder_of(config)
    try:
        with hold_folder(out):
            (out / ERROR_FILE).unlink(missing_ok=True)
            return Result(out, train(config).status)
    except FolderInUse as error:
        return Result(out, "failed", str(error))
    except Exception as error:
        return failure(config, error)


def with_joblib(configs: Sequence[TrainConfig], jobs: int) -> Iterator[Result]:
    """The results as they come, from `jobs` worker processes, or from this one if `jobs` is 1."""
    pending = {folder_of(config): config for config in configs}
    while pending:
        # With one job, joblib would run it in this process.
        workers = min(jobs, max(len(pending), 2))
        parallel = Parallel(workers, return_as="generator_unordered", batch_size=1)
        try:
            tasks = [delayed(without_exit)(run_one, config) for config in pending.values()]
            for result in parallel(tasks):
                del pending[result.out]
                yield result
        except BrokenExecutor:
            # A worker that is killed, as for memory, takes the pool with it. The runs that were
            # under way go on from their checkpoints one by one, which shows the guilty one.
            for out in list(pending)[:jobs]:
                yield _alone(pending.pop(out))


def _alone(config: TrainConfig) -> Result:
    try:
        return Parallel(2)([delayed(without_exit)(run_one, config)])[0]
    except BrokenExecutor as error:
        return failure(config, error)
