"""Against the real submitit, with stand-ins for Slurm's own programs."""

import os
import signal
from types import SimpleNamespace

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

import sgd_dynamics as sgd
from sgd_dynamics.experiments.config import TrainConfig
from sgd_dynamics.experiments.sweep import slurm
from sgd_dynamics.experiments.sweep.launch import run_one
from sgd_dynamics.experiments.sweep.results import Result

pytestmark = pytest.mark.skipif(os.name != "posix", reason="submitit needs POSIX signals")


@pytest.fixture
def submit(tmp_path, monkeypatch):
    """Submits one job. Its `sacct` goes through `states`, and its result comes with the last."""
    import submitit

    (tmp_path / "sbatch").write_text(f'#!/bin/sh\ncp "$1" "{tmp_path}/script"\necho job 7\n')
    for name in ("sbatch", "srun"):
        (tmp_path / name).touch()
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def run(config, typed=(), states=("COMPLETED",)):
        coming, now = list(states), []

        def a_second_passes(_):
            now[:] = [coming.pop(0)]
            if not coming:
                result = ("success", Result(config.out, "finished"))
                submitit.core.utils.cloudpickle_dump(result, tmp_path / "logs/7_0_result.pkl")

        monkeypatch.setattr(slurm, "time", SimpleNamespace(sleep=a_second_passes))
        watcher = submitit.slurm.slurm.SlurmInfoWatcher
        monkeypatch.setattr(watcher, "get_state", lambda *_, **__: now[0])
        parameters = slurm.read_parameters(typed)
        return list(slurm.with_submitit(run_one, [config], "slurm", tmp_path / "logs", parameters))

    return run


@pytest.mark.parametrize(
    ("typed", "present", "absent"),
    [
        (
            ["slurm_setup=module load x", "slurm_setup=cd /a"],
            "\nmodule load x\ncd /a\n",
            None,
        ),
        (["slurm_srun_args=--mpi=none -v"], " --mpi=none -v ", None),
        (["slurm_use_srun=False"], "submitit.core._submit", "\nsrun"),
        (["slurm_exclusive=True"], "#SBATCH --exclusive\n", None),
        (["slurm_exclusive=user"], "#SBATCH --exclusive=user\n", None),
        (["slurm_exclusive=false"], "#SBATCH --time=240\n", "--exclusive"),
        (["slurm_account=007", "name=12"], "#SBATCH --account=007\n", None),
        (["mem_gb=1.5"], "#SBATCH --mem=1536MB\n", None),
        (["slurm_time=1-02:30:00"], "#SBATCH --time=1590\n", None),
        (["slurm_time=90:30"], "#SBATCH --time=91\n", None),
        (["slurm_additional_parameters=mail-type=END"], "#SBATCH --mail-type=END\n", None),
        (["slurm_python=/my/python", "slurm_max_num_timeout=9"], " /my/python ", None),
    ],
)
def test_options_reach_the_script_as_typed(submit, tmp_path, typed, present, absent):
    submit(TrainConfig(out=tmp_path / "run"), typed)
    script = (tmp_path / "script").read_text()
    assert present in script
    assert absent is None or absent not in script


def test_a_job_that_is_suspended_or_requeued_is_waited_for(submit, tmp_path):
    states = ["RUNNING", "SUSPENDED", "PREEMPTED", "REQUEUE_HOLD", "PENDING", "COMPLETED"]
    (result,) = submit(TrainConfig(out=tmp_path / "run"), states=states)
    assert result.status == "finished"


@pytest.mark.parametrize("minutes", ["240", "0:01"], ids=["pre-empted", "out of time"])
def test_a_stopped_job_is_requeued_and_goes_on(submit, tmp_path, minutes):
    from submitit.core.job_environment import SignalHandler
    from submitit.core.utils import DelayedSubmission, JobPaths

    out = tmp_path / "run"
    config = TrainConfig(
        train_size=16, batch_size=8, epochs=2, width=2, every=9, out=out, resume=True
    )
    submit(config, [f"slurm_time={minutes}"])
    paths, requeues = JobPaths(tmp_path / "logs", "7"), []
    job = DelayedSubmission.load(paths.submitted_pickle)
    handler = SignalHandler(SimpleNamespace(global_rank=0, _requeue=requeues.append), paths, job)

    stop = register_optimizer_step_post_hook(
        lambda *_: handler.checkpoint_and_try_requeue(signal.SIGUSR2)
    )
    with stop, pytest.raises(SystemExit):
        job.result()
    assert (len(requeues), sgd.load_run(out).outcome) == (1, "interrupted")
    assert not (out / "error.txt").exists()
    assert DelayedSubmission.load(paths.submitted_pickle).result() == Result(out, "finished")
