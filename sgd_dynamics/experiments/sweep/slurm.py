"""A sweep as a job array, through submitit. A job that Slurm stops and requeues has only paused."""

import logging
import math
import re
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sgd_dynamics.experiments.config import TrainConfig
from sgd_dynamics.experiments.sweep.results import Result, failure

log = logging.getLogger(__name__)

# submitit's own limit is five minutes.
_TIME_LIMIT = {"timeout_min": 240}
_WHOLE = {"timeout_min", "nodes", "tasks_per_node", "ntasks_per_node", "signal_delay_s"}
_WHOLE |= {"cpus_per_task", "array_parallelism", "max_num_timeout"}
_SWITCHES = {"use_srun", "stderr_to_stdout", "exclusive"}
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# The executor takes these when it is made, and not as parameters.
_OF_EXECUTOR = {"max_num_timeout", "python"}
# submitit takes these states of Slurm for a job's end, though the job goes on.
_PAUSES = ("SUSPENDED", "STOPPED", "CONFIGURING", "RESIZING", "SIGNALING", "REQUEUE", "RESV_DEL")


def read_parameters(texts: Sequence[str]) -> dict[str, Any]:
    """submitit's parameters from KEY=VALUE. A value stays text unless submitit needs a type."""
    parameters: dict[str, Any] = {}
    for text in texts:
        key, equals, typed = text.partition("=")
        if not equals:
            raise ValueError(f"--submitit takes KEY=VALUE, as in slurm_qos=long, not {text!r}.")
        try:
            value = _value(_bare(key), typed)
        except ValueError as error:
            raise ValueError(f"Cannot read --submitit {text}: {error}.") from error
        if key not in parameters:
            parameters[key] = value
        elif isinstance(value, list | dict):
            earlier = parameters[key]
            parameters[key] = earlier + value if isinstance(value, list) else earlier | value
        else:
            raise ValueError(f"--submitit has {key} twice. Remove one.")
    return parameters


def with_submitit(
    run: Callable[[TrainConfig], Result],
    configs: Sequence[TrainConfig],
    cluster: str,
    logs: Path,
    parameters: Mapping[str, Any],
) -> Iterator[Result]:
    """The results of one job for each run, on "slurm" or on submitit's "local" executor."""
    try:
        import submitit
    except ImportError as error:
        raise ValueError(
            "This executor needs submitit: pip install 'sgd_dynamics[slurm]'"
        ) from error
    own = {key: value for key, value in parameters.items() if _bare(key) in _OF_EXECUTOR}
    rest = {key: value for key, value in parameters.items() if key not in own}
    try:
        executor = submitit.AutoExecutor(logs, cluster=cluster, **own)
        executor.update_parameters(**_TIME_LIMIT | rest)
        jobs = executor.map_array(_Requeued(run), configs)
    except (RuntimeError, NameError, AssertionError, TypeError) as error:
        raise ValueError(f"submitit could not submit the runs: {error}") from error
    log.info("Submitted %d jobs, with logs in %s. Waiting for them.", len(jobs), logs)
    waiting = dict(zip(jobs, configs, strict=True))
    try:
        while waiting:
            time.sleep(1)
            for job in [job for job in waiting if job.done() and not job.state.startswith(_PAUSES)]:
                config, cause = waiting.pop(job), job.exception()
                yield job.result() if cause is None else failure(config, cause)
    finally:
        # Left running, they would hold the folders that the next call needs.
        for job in waiting:
            job.cancel(check=False)


@dataclass(frozen=True)
class _Requeued:
    """submitit requeues a job at its time limit only if it has a method `checkpoint`."""

    run: Callable[[TrainConfig], Result]

    def __call__(self, config: TrainConfig) -> Result:
        return self.run(config)

    def checkpoint(self, config: TrainConfig) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, config)


def _bare(key: str) -> str:
    return re.sub(r"^(slurm|local)_", "", key)


def _value(name: str, text: str) -> Any:
    match name:
        case "setup" | "teardown":
            return [text]
        case "srun_args":
            return shlex.split(text)
        case "additional_parameters":
            flag, equals, value = text.removeprefix("--").partition("=")
            if not re.fullmatch(r"[\w-]+", flag):
                raise ValueError("give one flag of sbatch at a time, as in mail-type=END")
            return {flag: value if equals else True}
        case "visible_gpus":
            return list(map(int, text.split(",")))
        case "time":
            return _minutes(text)
        case "mem_gb":
            return float(text)
        case "gpus_per_node":
            return int(text) if text.isdecimal() else text
        case "exclusive":
            # sbatch has no --exclusive=False, but it has --exclusive=user.
            return _TRUTH.get(text.lower(), text) or None
    if name in _SWITCHES:
        if text.lower() not in _TRUTH:
            raise ValueError("it must be true or false")
        return _TRUTH[text.lower()]
    if name not in _WHOLE:
        return text
    if not text.isdecimal():
        raise ValueError("it must be a whole number")
    if name.endswith(("nodes", "tasks_per_node")) and int(text) != 1:
        raise ValueError("each run is one process, so it must be 1")
    return int(text)


def _minutes(text: str) -> int:
    """A time as sbatch reads it. submitit calculates with it when Slurm stops a job."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        raise ValueError("write a time as MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS")
    days, clock = found[1], list(map(int, found[2].split(":")))
    seconds_in = (3600, 60, 1) if days or len(clock) == 3 else (60, 1)
    seconds = sum(count * unit for count, unit in zip(clock, seconds_in, strict=False))
    return 24 * 60 * int(days or 0) + math.ceil(seconds / 60)
