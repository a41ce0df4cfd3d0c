"""Check a folder of chat templates: `python -m tools.templates FOLDER`.

For each that takes tools, prompts are compared with transformers', and replies that transformers
renders are read back, whole and cut at every position, and run through the grammar.
A template for which transformers renders no call has no reference. It is checked against the
engine's own writing of calls, and counted apart.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from tests.support.templates import TemplateCheck


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="It has .jinja files.")
    parser.add_argument("--only", default="*", help="A pattern for names, such as Qwen*.")
    parser.add_argument("--least", type=float, default=0.95, help="The share that must pass.")
    arguments = parser.parse_args()
    counts: Counter[str] = Counter()
    for path in sorted(arguments.folder.glob(f"{arguments.only}.jinja")):
        check = TemplateCheck(path.read_text("utf-8"))
        if not check.takes_tools:
            counts["without tools"] += 1
            continue
        faults = {
            "rendering": check.rendering_faults(),
            "round trip": check.reading_faults(),
            "grammar": check.grammar_faults(),
        }
        passes = not any(faults.values())
        counts["with tools"] += 1
        if passes and check.notes:
            counts["no reference"] += 1
        else:
            counts.update(["pass"] * passes + [name for name, own in faults.items() if not own])
        verdicts = ", ".join(f"{name} {'FAILS' if own else 'ok'}" for name, own in faults.items())
        print(f"{path.stem} ({check.format.calls.name}): {verdicts}", flush=True)
        for note in check.notes:
            print(f"    note: {note}")
            counts[f"note: {note}"] += 1
        for name, own in faults.items():
            print("".join(f"    {name}: {fault}\n" for fault in own[:2]), end="")
    print("", *(f"{count:4} {name}" for name, count in counts.items()), sep="\n")
    judged = counts["with tools"] - counts["no reference"]
    return not counts["pass"] or counts["pass"] < arguments.least * judged


if __name__ == "__main__":
    sys.exit(main())
