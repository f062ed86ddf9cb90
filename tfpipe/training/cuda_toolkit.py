"""The CUDA compiler that Horovod's GPU build needs: the site's, or else conda-forge's."""

import asyncio
import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from tfpipe.errors import Error

FETCHER = "py-rattler>=0.15"  # conda's solver and installer as a library, so no conda is needed
_HOMES = ("HOROVOD_CUDA_HOME", "CUDA_HOME", "CUDA_PATH", "CUDA_ROOT")
_PACKAGES = ("cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cudart-static", "cuda-driver-dev")


def at_site(major: int) -> Path | None:
    """An installed toolkit of that major version, found through the environment or PATH."""
    homes = [Path(os.environ[name]) for name in _HOMES if os.environ.get(name)]
    homes += [Path(nvcc).resolve().parents[1] for nvcc in [shutil.which("nvcc")] if nvcc]
    for home in dict.fromkeys([*homes, Path("/usr/local/cuda").resolve()]):
        with suppress(OSError):
            answer = subprocess.run(
                [home / "bin/nvcc", "--version"], capture_output=True, check=False
            )
            if release := re.search(rb"release (\d+)\.", answer.stdout):
                if int(release[1]) == major:
                    return home.absolute()
                print(f"{home} is CUDA {int(release[1])}, and TensorFlow needs {major}.")
    return None


def fetch(major: int, folder: Path) -> Path:
    """Installs the toolkit into `folder`, laid out as NVIDIA's own is."""
    import rattler

    async def install() -> None:
        wanted = [f"cuda-version {major}.*", *_PACKAGES]
        machine = rattler.VirtualPackage.detect()
        found = await rattler.solve(["conda-forge"], wanted, virtual_packages=machine)
        await rattler.install(found, home, cache_dir=folder / "packages", show_progress=False)

    home = folder / "cuda"
    try:
        asyncio.run(install())
    except Exception as error:  # its exceptions share no base class
        raise Error(
            f"CUDA {major} can't be fetched from conda-forge ({error}). Load your site's CUDA "
            f"{major} module, or point CUDA_HOME to it."
        ) from error
    (target,) = home.glob("targets/*")
    (home / "include").mkdir(exist_ok=True)
    for header in (target / "include").iterdir():
        with suppress(FileExistsError):
            (home / "include" / header.name).symlink_to(header)
    (home / "lib64").symlink_to(target / "lib")
    return home
