"""Rewrite the record of what is public: the Python stubs, and the list of all else."""

import argparse
import re
import sys

from tools.surface import listing
from tools.surface.facts import CURRENT, RELEASED, gather, write


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.surface", description=__doc__)
    parser.add_argument("--release", metavar="X.Y", help="also freeze it as this release's")
    version = parser.parse_args().release
    if version is not None and not re.fullmatch(r"\d+(\.\d+)+", version):
        parser.error(f"--release takes a version such as 0.2, not {version!r}")
    if version in listing.releases():
        parser.error(f"{version} is released, and its list never changes")

    stubs = listing.list_python()
    facts = gather([*listing.list_interfaces().items(), *listing.list_files().items()])
    if found := [*listing.broken_python(stubs), *listing.broken_facts(facts)]:
        fix = f"Undo these, or name them in CHANGELOG.md and copy the lines to {listing.MEANT}:"
        sys.exit("\n  ".join([f"Nothing was written. {fix}", *found]))
    files = {CURRENT: write(facts)}
    if version:
        files[RELEASED / version / "surface.txt"] = write(facts)
    for folder in filter(None, ("current", version)):
        files |= {listing.STUBS / folder / f"{name}.pyi": text for name, text in stubs.items()}
    for file, text in files.items():
        file.parent.mkdir(exist_ok=True)
        file.write_text(text, "utf-8")
        print(f"Wrote {file}")


if __name__ == "__main__":
    main()
