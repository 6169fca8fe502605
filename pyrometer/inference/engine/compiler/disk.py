"""Files on disk that save compiling again. Losing them costs time, and nothing else."""

import contextlib
import os
import tempfile
from hashlib import sha256
from pathlib import Path

from platformdirs import user_cache_path

_MOST_FILES = 2000  # most are under 50 kB


def _path(key: str) -> Path:
    folder = Path(os.environ.get("PYROMETER_CACHE") or user_cache_path("pyrometer"))
    return folder / f"{sha256(key.encode()).hexdigest()}.bin"


def read(key: str) -> bytes | None:
    """What was written under `key`, unless it is missing or damaged: LLVM would crash on a damaged file."""
    with contextlib.suppress(OSError):
        stored = _path(key).read_bytes()
        if sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    return None


def write(key: str, content: bytes) -> bytes:
    """Keep `content` if the disk allows, and return it."""
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(sha256(content).digest() + content)
        os.replace(file.name, path)
        files = list(path.parent.glob("?" * len(path.stem) + path.suffix))
        if len(files) > _MOST_FILES:
            for old in sorted(files, key=os.path.getmtime)[: _MOST_FILES // 2]:
                old.unlink()
    return content
