"""Download the small wheels that an offline GPU machine may lack, for `make gpu-check` to use."""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

from tools.checkout import ROOT

FOLDER = ROOT / ".gpu-wheels"
# They come with torch or transformers, which need their own versions of them.
_THE_MACHINES_OWN = {"huggingface_hub", "jinja2", "numpy", "pillow", "safetensors", "sympy"}
_THE_MACHINES_OWN |= {"tokenizers", "torch"}
_OTHERS = ("httpx", "nvidia-ml-py", "pytest", "pytest-xdist")
_GLIBC_MINORS = range(17, 32)  # Up to Ubuntu 20.04's.


def requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    listed = [*project["dependencies"], *_OTHERS]
    return [each for each in listed if re.split("[<>=]", each)[0] not in _THE_MACHINES_OWN]


def unpack(folder: Path, target: Path) -> list[str]:
    """Put the wheels for this Python in `target`, which goes on the path. Returns their names."""
    wheels = sorted((folder / "{}.{}".format(*sys.version_info)).glob("*.whl"))
    for wheel in wheels:
        with ZipFile(wheel) as archive:
            archive.extractall(target)
    return [wheel.name for wheel in wheels]


def main() -> int:
    parser = argparse.ArgumentParser("make gpu-wheels", description=__doc__)
    parser.add_argument("--python-version", required=True, help="the GPU machine's, such as 3.12")
    parser.add_argument("--machine", default=platform.machine(), help="x86_64 or aarch64")
    parser.add_argument("--wheels", type=Path, default=FOLDER, help="default: .gpu-wheels")
    options = parser.parse_args()
    if not re.fullmatch(r"3\.\d+", options.python_version):
        parser.error("--python-version takes two numbers, such as 3.12")
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary", ":all:"]
    command += ["--python-version", options.python_version, "-c", str(ROOT / "constraints.txt")]
    command += [f"--platform={tag}_{options.machine}" for tag in tags]
    target = options.wheels / options.python_version
    with TemporaryDirectory() as downloads:
        if status := subprocess.call([*command, "--dest", downloads, *requirements()]):
            return status
        target.mkdir(parents=True, exist_ok=True)
        for old in target.glob("*.whl"):
            old.unlink()
        for wheel in Path(downloads).iterdir():
            if wheel.name.split("-")[0] not in _THE_MACHINES_OWN:
                shutil.move(wheel, target)
    sizes = [wheel.stat().st_size for wheel in target.glob("*.whl")]
    print(f"{len(sizes)} wheels, {sum(sizes) / 2**20:.0f} MiB, are in {target}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
