import csv
from dataclasses import replace

import pytest

from sgd_dynamics import plotting
from sgd_dynamics.charts import draw
from sgd_dynamics.cli import main
from sgd_dynamics.experiments.analysis.comparison import Comparison
from sgd_dynamics.experiments.analysis.curves import curve_charts
from sgd_dynamics.experiments.analysis.groups import find_runs, group_runs
from sgd_dynamics.experiments.analysis.report import report
from tests.experiments.analysis.made_up import made_up, saved

# With η = 0.1 the edge is at 19, first reached at step 30.
RISE = [5, 10, 15, 20, 20, 20, 20, 20]


@pytest.fixture
def drawn(monkeypatch):
    """The figures of a report by name, kept in memory since rendering is slow."""
    kept = {}

    def keep(figure, stem):
        stem.parent.mkdir(exist_ok=True)
        kept[stem.name] = figure
        return stem

    monkeypatch.setattr(plotting, "save", keep)
    return kept


def rows(file):
    with file.open(encoding="utf-8-sig", newline="") as lines:
        return list(csv.DictReader(lines))


def test_one_run_gets_its_verdict_figure_and_records(tmp_path, capsys):
    folder = saved(made_up(RISE, outcome="running"), tmp_path / "run")
    assert main(["report", str(folder)]) == 0
    assert "Edge of stability: first met between steps 20 and 30" in capsys.readouterr().out
    assert (folder / "report/run.png").read_bytes().startswith(b"\x89PNG")
    assert (folder / "report/run.pdf").read_bytes().startswith(b"%PDF")
    assert [float(row["hessian/lambda_1"]) for row in rows(folder / "report/records.csv")] == RISE


def test_a_runs_plot_and_data_frame_hold_its_numbers():
    run = made_up(RISE)
    del run.records[1]["fisher/trace"]
    lines = run.plot().axes[1].lines
    labelled = {line.get_label(): list(line.get_ydata()) for line in lines}
    assert labelled["sharpness λ₁"] == RISE and labelled["stability limit 2/η"] == [20] * 8
    assert [30, 30] in [list(line.get_xdata()) for line in lines]
    frame = run.to_dataframe()
    assert frame["hessian/lambda_1"].tolist() == RISE
    assert frame["fisher/trace"].isna().tolist() == [False, True, *[False] * 6]


def test_a_comparison_sets_the_observed_point_beside_the_criteria(tmp_path, drawn):
    saved(made_up(RISE, twin="full-batch", seed=None, steps=70), tmp_path / "gd")
    for seed in (0, 1):
        run = made_up([5, 10, *[12 + seed / 10] * 6], twin="random-reshuffle", seed=seed, steps=70)
        saved(run, tmp_path / f"sgd-{seed}")
    result = report(tmp_path)

    assert "between steps 10 and 20" in result.verdict
    assert "12.1 ± 0.071" in result.verdict
    table = rows(tmp_path / "report/runs.csv")
    columns = ("seed", "observed_break_even/step", "edge_of_stability/step")
    expected = [("", "", "30"), ("0", "20", ""), ("1", "20", "")]
    assert [tuple(row[name] for name in columns) for row in table] == expected
    (star,) = (
        x for x in drawn["curves"].axes[0].lines if x.get_marker() == "*" and len(x.get_xdata())
    )
    assert star.get_xydata().tolist() == [[20, pytest.approx(12.05)]]
    (bar,) = drawn["events"].axes[0].patches
    assert (bar.get_x(), bar.get_width()) == (10, 10)
    report(tmp_path, margin=0.3)
    steps = [row["observed_break_even/step"] for row in rows(tmp_path / "report/runs.csv")]
    assert steps == ["", "30", "30"]


def test_a_sweep_is_drawn_against_lr_over_batch_size(tmp_path, drawn, caplog):
    for batch_size, delays in {8: (0, 1, 3), 32: (2, 2, 4)}.items():
        for seed, delay in enumerate(delays):
            run = made_up([5] * delay + RISE, batch_size=batch_size, seed=seed)
            saved(run, tmp_path / f"{batch_size}-{seed}")
    (saved(made_up(RISE), tmp_path / "damaged") / "run.json").write_text("{")
    assert report(tmp_path).verdict.startswith("6 runs of 2 settings: 6 finished.")

    assert "damaged" in caplog.text
    panels = {ax.get_label(): ax for ax in drawn["events"].axes}
    edge, plateau = (panels[title].lines[-1] for title in ("Edge of stability", "Plateau"))
    assert edge.get_xydata().tolist() == [[0.1 / 32, 50], [0.1 / 8, 40]]
    assert plateau.get_ydata().tolist() == [20, 20]


def test_only_different_seeds_of_one_config_are_pooled(tmp_path):
    configs = {"a": {}, "b": {}, "c": {"seed": 0}, "d": {"seed": 1}, "e": {"seed": 1}}
    for name, config in (configs | {"f": {"seed": 2, "width": 9}}).items():
        saved(made_up(RISE, **config), tmp_path / name)
    groups = group_runs(find_runs(tmp_path))
    pooled = {"".join(run.path.name for run in group.runs) for group in groups}
    assert pooled == {"a", "b", "cd", "e", "f"}
    assert len({group.label for group in groups}) == 5


def test_users_text_stays_text(tmp_path, drawn):
    for i, name in enumerate(["=1+1", r"$\oops$"]):
        saved(made_up(RISE, model=name, shift=-i), tmp_path / str(i))
    report(tmp_path)
    table = rows(tmp_path / "report/runs.csv")
    cells = {(row["config/model"], row["config/shift"]) for row in table}
    assert cells == {("'=1+1", "0"), (r"$\oops$", "-1")}
    drawn["curves"].legends[0].get_window_extent()


def test_a_diverged_run_does_not_flatten_the_others():
    runs = [made_up(RISE), made_up([5, 1e20], outcome="diverged", lr=9.0)]
    chart = curve_charts(group_runs(runs), {})["sharpness"]
    assert draw([chart]).axes[0].get_ylim() == (0, 30)


def twins(**curves):
    """A comparison with GD on `RISE`, and two seeds of each other twin around its curve."""
    runs = {"full-batch": [made_up(RISE, twin="full-batch", seed=None, steps=70)]}
    for key, curve in curves.items():
        name = key.replace("_", "-")
        shifted = ([value + shift for value in curve] for shift in (-0.1, 0.1))
        runs[name] = [made_up(one, twin=name, seed=seed) for seed, one in enumerate(shifted)]
        for run in runs[name] if name.endswith("shuffle") else ():
            run.setting = replace(run.setting, scheme=name)
    return Comparison(runs)


LOWER, LOWEST = [5, 10, *[12] * 6], [5, 10, *[9] * 6]


@pytest.mark.parametrize(
    ("curves", "phrases"),
    [
        (
            {"random_reshuffle": RISE, "single_shuffle": RISE},
            ["SGD did not clearly leave", "within 1% of GD's", "order made no clear difference"],
        ),
        (
            {"random_reshuffle": LOWER, "single_shuffle": LOWEST},
            ["between steps 10 and 20", "40% to 55% below GD's", "25% below random"],
        ),
        (
            {"random_reshuffle": RISE, "single_shuffle": LOWER},
            ["(GD) under single-shuffle between", "It did not under random-reshuffle"],
        ),
        (
            {"random_reshuffle": LOWER, "regularizer": [5, 10, *[16] * 6]},
            ["SGD left the path", "regularizer 50%"],
        ),
        ({"random_reshuffle": [*RISE[:-1], 9]}, ["cannot be told: apart from step 70"]),
    ],
)
def test_a_comparison_opens_with_its_conclusion(curves, phrases):
    verdict = str(twins(**curves))
    opening = verdict.partition("\n\n")[0]
    assert all(phrase in opening for phrase in phrases), opening
    assert "not seen" not in verdict


def test_the_difference_from_gd_is_drawn_with_its_spread_at_the_size_asked_for():
    comparison = twins(random_reshuffle=LOWER)
    figure = comparison.plot(["loss", "sharpness-gap"], size=(5.5, 2))
    assert figure.get_size_inches().tolist() == [5.5, 2]
    titles = [ax.get_title("left") for ax in figure.axes]
    assert titles == ["(a) Loss", "(b) Sharpness against GD"]
    assert figure.axes[1].lines[0].get_ydata() == pytest.approx([0, 0, -20, *[-40] * 5])
    (band,) = figure.axes[1].collections[0].get_paths()
    assert band.vertices[:, 1].min() == pytest.approx(-40 - 100 * 0.1 * 2**0.5 / 20)
    with pytest.raises(ValueError, match="sharpness, fisher, loss"):
        comparison.plot(["sharpnes"])
    with pytest.raises(ValueError, match="1 to 100 inches"):
        comparison.plot(size=(1200, 800))


@pytest.mark.parametrize(("name", "message"), [(".", "holds no run"), ("gone", "not a folder")])
def test_a_folder_without_runs_is_refused(name, message, tmp_path, capsys):
    assert main(["report", str(tmp_path / name)]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_seed_that_is_added_to_an_older_run_is_pooled_with_it():
    old, new = (made_up(RISE, seed=seed) for seed in (0, 1))
    old.setting = replace(old.setting, edition=1)
    new.setting = replace(new.setting, formula="2/η")
    assert len(group_runs([old, new])) == 1


def test_a_run_that_was_measured_again_is_still_one_run(tmp_path):
    first = saved(made_up(RISE), tmp_path / "run")
    again = saved(made_up(RISE), first / "measured")
    assert [[run.path for run in find_runs(path)] for path in (first, again)] == [[first], [again]]
