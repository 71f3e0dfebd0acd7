"""A study's progress on disk.

The file is an `.npz` archive. Its `header` is JSON text with the format's version, what identifies
the study and how far it got, and `arr_0`, `arr_1`, ... hold the results. It is replaced whole and
atomically, so a killed process leaves the previous one, and any flaw in a file is damage.
"""

import json
import os
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hatrix._simulation.conditions import Cell, combinations
from hatrix._simulation.gather import Stacked, Tallied
from hatrix._simulation.tasks import Study
from hatrix._simulation.traces import digest

FORMAT, VERSION = "hatrix study", 1
INTERVAL = 1.0  # seconds between saves, at least
_PATIENCE = 50  # a save waits this many times as long as the last one took, which makes it 2%


class Checkpoint:
    """Keeps `results`, for the replicates `reps` of a study, in the file at `path`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        identity: dict[str, Any],
        reps: range,
        results: Stacked | Tallied,
    ) -> None:
        self.path, self.reps, self.results = Path(path).expanduser().resolve(), reps, results
        self.identity = identity | {"first replicate": reps.start}
        self.whole: tuple[bool, ...] | None = None
        """`Study.whole`. The engines differ in the last bits, so the same call keeps its choice."""
        self._partial = self.path.with_name(self.path.name + ".partial")
        if self.path.is_dir():
            raise IsADirectoryError(f"checkpoint must name a file, but {self.path} is a folder.")
        if self.path.exists():
            self._restore(*self._read())
        if results.finished < len(reps):  # learn of a bad folder before the work, not after it
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._partial.touch()
            self._partial.unlink()
        self._saved, self._due = results.finished, time.monotonic() + INTERVAL

    def save_if_due(self) -> None:
        start = time.monotonic()
        if start >= self._due:
            self.save()
            end = time.monotonic()
            self._due = end + max(INTERVAL, _PATIENCE * (end - start))

    def save(self) -> None:
        finished = self.results.finished
        if finished == self._saved:
            return
        header = {"format": FORMAT, "version": VERSION, "jax": jax.__version__}
        plan = {"reps": len(self.reps), "whole": self.whole}
        text = json.dumps(header | plan | {"study": self.identity, "finished": finished})
        try:
            with self._partial.open("wb") as file:
                np.savez(file, *self.results.arrays(), header=text)
                file.flush()
                os.fsync(file.fileno())
            self._partial.replace(self.path)
        finally:
            self._partial.unlink(missing_ok=True)
        self._saved = finished

    def _read(self) -> tuple[dict[str, Any], list[np.ndarray]]:
        with self.path.open("rb") as file:
            try:
                with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                    if archive.zip is None or archive.zip.testzip() is not None:
                        raise ValueError("a checksum is wrong")
                    header = json.loads(archive["header"].item())
                    if header["format"] != FORMAT:
                        raise ValueError("it has another format")
                    if header["version"] == VERSION:
                        return header, [archive[f"arr_{i}"] for i in range(len(archive) - 1)]
            except MemoryError:
                raise
            except Exception as error:  # zipfile and NumPy have a dozen kinds for a bad file
                raise self._damaged(error) from error
        raise self._refusal(
            f"has format version {header['version']}, and this hatrix reads version {VERSION}",
            "Upgrade hatrix",
        )

    def _restore(self, header: dict[str, Any], arrays: list[np.ndarray]) -> None:
        for name, value in self.identity.items():
            if (saved := header["study"].get(name)) == value:
                continue
            if name == "replicate":
                raise self._refusal(
                    "belongs to another study: its replicate computed something else, read other "
                    f"data, or ran on other versions of hatrix and JAX ({header['jax']})"
                )
            shown = "" if name == "conditions" else f" ({saved!r}, not {value!r})"
            raise self._refusal(f"belongs to another study: it differs in its {name}{shown}")
        finished = header["finished"]
        if len(arrays) != len(self.results.arrays()):
            raise self._damaged("some results are missing")
        if finished > len(self.reps) and isinstance(self.results, Tallied):
            raise self._refusal(
                f"has averaged {finished:,} replicates, more than the {len(self.reps):,} asked for",
                "Ask for at least as many",
            )
        if header.get("reps") == len(self.reps):
            self.whole = tuple(header["whole"])
        self.results.restore(min(finished, len(self.reps)), arrays)

    def _damaged(self, cause: object) -> ValueError:
        return self._refusal(f"is damaged, or is not a checkpoint ({cause})", "Restore a copy")

    def _refusal(self, fault: str, remedy: str = "Run the study that made it") -> ValueError:
        return ValueError(
            f"The checkpoint {self.path} {fault}. It is left as it is. {remedy}, or start afresh "
            "with another path."
        )


def identify(study: Study, cells: list[Cell], reduce: str | None) -> dict[str, Any]:
    """All that decides a study's results, from the plainest cause of a difference to the least."""
    prints = {program: program.fingerprint() for program in {cell.program for cell in cells}}
    # What a function or an array among the conditions does is in the programs.
    plain = str | int | float | np.number | np.bool_
    settings = [
        {name: str(value) if isinstance(value, plain) else None for name, value in row.items()}
        for row in combinations(study.grid)
    ]
    return {
        "seed": study.seed_number,
        "reduce": reduce,
        "precision": "float64" if study.x64 else "float32",
        "conditions": digest((list(study.grid), settings, [cell.numbers for cell in cells])),
        "replicate": digest([prints[cell.program] for cell in cells]),
    }
