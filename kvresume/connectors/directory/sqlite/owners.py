"""Tells the running engines of a store from dead ones, by locks that end with their process."""

import fcntl
from pathlib import Path


class Owner:
    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        self._folder = folder
        # Locked before it has its name, so that nobody can take it for a dead engine's.
        unnamed = folder / f".{self.name}"
        self._file = unnamed.open("wb")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        unnamed.rename(folder / self.name)

    def close(self) -> None:
        (self._folder / self.name).unlink(missing_ok=True)
        self._file.close()

    def living(self) -> set[str]:
        """Names from the store are compared with these, and never made into paths."""
        living = set()
        for path in self._folder.glob("[!.]*"):
            try:
                with path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()
            except BlockingIOError:
                living.add(path.name)
            except FileNotFoundError:
                continue
        return living
