import threading

from sgd_dynamics import progress


def test_long_work_says_what_it_is_doing_also_in_a_log_file(monkeypatch):
    lines, twice = [], threading.Event()

    def note(console, line, **_):
        lines.append(line)
        if sum("solving" in each for each in lines) == 2:
            twice.set()

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(progress.Console, "print", note)
    with progress.progress_bar("Measuring", 1, delay=2.0) as advance:
        advance(0, "solving")
        assert twice.wait(30)
    assert lines[-1].startswith("Measuring, solving: ") and lines[-1].endswith(" s so far.")
