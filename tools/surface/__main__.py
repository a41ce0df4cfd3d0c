"""Rewrite the current list of what is public, and its summary in docs/compatibility.md."""

import argparse
import re
import sys

from tools.surface.facts import CURRENT, RELEASED, breaks, gather, releases, write
from tools.surface.page import PAGE, with_summary


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.surface", description=__doc__)
    parser.add_argument("--release", metavar="X.Y", help="also freeze the list as this release's")
    version, released = parser.parse_args().release, releases()
    if version is not None and not re.fullmatch(r"\d+(\.\d+)+", version):
        parser.error(f"--release takes a version such as 0.2, not {version!r}")
    if version in released:
        parser.error(f"{version} is released, and its list never changes")

    from tools.surface.listing import list_files, list_interfaces

    facts = gather([*list_interfaces().items(), *list_files().items()])
    if found := [f"{each} ({v})" for v, old in released.items() for each in breaks(old, facts)]:
        sys.exit("\n  ".join(["Nothing was written, as this breaks a release's promises:", *found]))
    for file in [CURRENT, *([RELEASED / version / "surface.txt"] if version else [])]:
        file.parent.mkdir(exist_ok=True)
        file.write_text(write(facts), "utf-8")
        print(f"Wrote {len(facts):,} facts to {file}")
    PAGE.write_text(with_summary(PAGE.read_text("utf-8"), facts), "utf-8")


if __name__ == "__main__":
    main()
