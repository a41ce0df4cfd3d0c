"""Copies the chat page's libraries, unchanged and with their licences, from their npm packages.

They are kept in the repository so that building the wheel needs no Node.js. To upgrade one, change
its version here and run `python -m tools.page_libraries`.
"""

import subprocess
import tarfile
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "core/engine/server/page/static/libraries"
LIBRARIES = {  # Our name for each, its package, and the script in that.
    "dompurify": ("dompurify@3.5.2", "dist/purify.min.js"),
    "highlight": ("@highlightjs/cdn-assets@11.13.0", "es/highlight.min.js"),
    "idb-keyval": ("idb-keyval@6.3.0", "dist/index.js"),
    "markdown-it": ("markdown-it@15.2.2", "dist/browser/markdown-it.esm.min.mjs"),
    "temml": ("temml@0.14.0", "dist/temml.min.js"),
}


def copy(name: str, package: str, module: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["npm", "pack", "--silent", package], cwd=scratch, check=True)
        with tarfile.open(next(Path(scratch).glob("*.tgz"))) as archive:
            archive.extractall(scratch, filter="data")
        files = Path(scratch, "package")
        (FOLDER / f"{name}.js").write_bytes((files / module).read_bytes())
        licence = next(files.glob("LICEN[CS]E")).read_bytes()
        (FOLDER / f"{name}.LICENSE").write_bytes(f"{package}\n\n".encode() + licence)


if __name__ == "__main__":
    for name, (package, module) in LIBRARIES.items():
        copy(name, package, module)
