"""Prints the folder of a virtual environment that holds requirements.txt, made on first use."""

import fcntl
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

requirements = Path(__file__).with_name("requirements.txt")
digest = hashlib.sha256(requirements.read_bytes() + sys.version.encode()).hexdigest()[:12]
cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dstop"
folder = cache / f"python-{digest}"
cache.mkdir(parents=True, exist_ok=True)


def succeeds(*arguments):
    command = [folder / "bin/python", "-m", *arguments]
    return subprocess.run(command, stdout=sys.stderr).returncode == 0


with (cache / "python.lock").open("w") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
    if not (folder / "ready").exists():
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        install = ["pip", "install", "--quiet", "-r", requirements]
        # uv is several times as fast, but knows nothing of the mirrors that pip is set up for.
        has_uv = succeeds("pip", "install", "--quiet", "uv")
        # Without bytecode, every job would spend seconds compiling torch.
        with_uv = has_uv and succeeds("uv", *install, "--compile-bytecode")
        if not (with_uv or succeeds(*install)):
            sys.exit(f"cannot install {requirements}: it takes Python 3.10 or later and 8 GB")
        (folder / "ready").touch()
print(folder)
