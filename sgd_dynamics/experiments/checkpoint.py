"""Checkpoints that a kill at any moment leaves whole, and that load without running code."""

import io
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

CHECKPOINT_FILE = "checkpoint.pt"
KEPT_FOLDER = "checkpoints"
FORMAT = 1
_OF_DAMAGE = (RuntimeError, EOFError, OSError, LookupError, ValueError)


def save_checkpoint(folder: Path, state: dict[str, Any]) -> None:
    """Replace the folder's checkpoint in one step, once the new one is on the disk."""
    _write(folder / CHECKPOINT_FILE, state)


def keep_checkpoint(folder: Path, state: dict[str, Any]) -> None:
    """Add `state` to the folder's checkpoints/, less the tracker's, which only resuming needs."""
    (folder / KEPT_FOLDER).mkdir(exist_ok=True)
    _write(folder / KEPT_FOLDER / f"step-{state['step']:08d}.pt", state | {"tracker": None})


def load_checkpoint(path: str | Path) -> dict[str, Any]:
    """The checkpoint in a run's folder, or the file `path`, with its tensors on the CPU."""
    file = Path(path, CHECKPOINT_FILE) if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise FileNotFoundError(f"There is no checkpoint at {file}. `train` writes one in --out.")
    refusal = f"{file} is damaged, or is not a checkpoint of this version of `sgd-dynamics train`."
    with file.open("rb") as opened:
        try:
            # torch.load does not look at the checksums that torch.save wrote.
            if broken := zipfile.ZipFile(opened).testzip():
                raise zipfile.BadZipFile(broken)
            opened.seek(0)
            state = torch.load(opened, map_location="cpu", weights_only=True)
        except (zipfile.BadZipFile, pickle.UnpicklingError, *_OF_DAMAGE) as error:
            raise ValueError(refusal) from error
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise ValueError(refusal)
    return state


def _write(file: Path, state: dict[str, Any]) -> None:
    # Writing by itself, torch.save would hide a full disk behind an error about offsets.
    torch.save({"format": FORMAT, **state}, content := io.BytesIO())
    partial = file.with_name(f"{file.name}.partial")
    try:
        with partial.open("wb") as opened:
            opened.write(content.getbuffer())
            opened.flush()
            os.fsync(opened.fileno())
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(file)) from error
    partial.replace(file)
