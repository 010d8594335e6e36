"""A run's folder: run.json and the files of records. docs/run-format.md describes them."""

import json
import math
import os
from pathlib import Path
from typing import Any

from sgd_dynamics.run.history import Record
from sgd_dynamics.run.run import Run

FORMAT_VERSION = 1
HEADER = "run.json"
RECORDS = "records.jsonl"
WATCHED = "watched.jsonl"


def holds_run(log_dir: str | os.PathLike[str]) -> bool:
    """Whether a tracker has written to this folder."""
    return any(Path(log_dir, name).exists() for name in (HEADER, RECORDS))


def load_run(log_dir: str | os.PathLike[str]) -> Run:
    """Read a run, also one that is still going or was cut off in the middle of a line."""
    path = Path(log_dir)
    header = read_header(path)
    rows = {"records": _read_records(path / RECORDS), "watched": _read_records(path / WATCHED)}
    try:
        fields = {name: header[name] for name in ("config", "outcome")}
        return Run.from_state(header | rows, path=path, **fields)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path / HEADER} is damaged: {error!r}") from error


def read_header(path: Path) -> dict[str, Any]:
    file = path / HEADER
    if not file.is_file():
        below = sorted(str(found.parent) for found in path.glob(f"*/{HEADER}"))
        hint = f" Did you mean {below[0]}?" if below else ""
        raise FileNotFoundError(f"{path} holds no run: it has no {HEADER}.{hint}")
    header = _parse(file.read_bytes(), str(file))
    if header.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"{file} has format version {header.get('format_version')!r}, and this release reads "
            f"version {FORMAT_VERSION}. Read it with the release of sgd_dynamics that wrote it."
        )
    return header


def write_header(path: Path, run: Run, *, identity: str, resumable: bool) -> None:
    header: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "id": identity,
        "resumable": resumable,
        "outcome": run.outcome,
        "config": run.config,
        **run.facts(),
    }
    header["spikes"] = [_plain(spike) for spike in header["spikes"]]
    _replace(path / HEADER, json.dumps(header, indent=2) + "\n")


def write_rows(path: Path, run: Run) -> None:
    _replace(path / RECORDS, "".join(map(_line, run.records)))
    if run.watched or (path / WATCHED).exists():
        _replace(path / WATCHED, "".join(map(_line, run.watched)))


def append_record(path: Path, record: Record) -> None:
    _append(path / RECORDS, record)


def append_watched(path: Path, row: Record) -> None:
    _append(path / WATCHED, row)


def _append(file: Path, row: Record) -> None:
    with file.open("a", encoding="utf-8") as opened:
        opened.write(_line(row))


def _replace(file: Path, text: str) -> None:
    """Atomic, so that a reader or a crash finds either the old text or the new."""
    partial = file.with_name(f"{file.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(file)


def _line(record: Record) -> str:
    return json.dumps(_plain(record)) + "\n"


def _plain(record: Record) -> Record:
    return {key: _to_json(value) for key, value in record.items()}


def _read_records(file: Path) -> list[Record]:
    if not file.exists():
        return []
    # What follows the last newline is empty, or a line that its writer has not finished.
    *lines, _ = file.read_bytes().split(b"\n")
    parsed = (
        _parse(line, f"Line {number} of {file}")
        for number, line in enumerate(lines, start=1)
        if line.strip()
    )
    return [{key: _from_json(value) for key, value in record.items()} for record in parsed]


def _parse(text: bytes, where: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{where} is damaged: {error}") from error
    if not isinstance(parsed, dict):
        raise ValueError(f"{where} is damaged: it is not a JSON object")
    return parsed


def _to_json(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_from_json(item) for item in value]
    return math.nan if value is None else value
