"""`engine backends`. It reads what plugins declare, and probes no hardware."""

import json
from typing import Any

from engine.cli.flags import JsonFlag
from engine.cli.terminal import columns, printable, stdout_to_stderr
from engine.discovery import Plugins


def backends(plugins: Plugins, as_json: JsonFlag = False) -> None:
    """List the attention backends, and the order in which each platform tries them.

    `engine doctor MODEL` says which one a model gets here, and why others refuse it.
    """
    with stdout_to_stderr():
        report = describe_backends(plugins)
    if as_json:
        print(json.dumps(report, indent=2))
        return
    sections = [
        "Attention backends\n" + columns(backend_rows(report)),
        "Priorities\n" + columns(priority_rows(report)),
        *(
            "{name} (from {distribution}) is left out. {fault}".format(**b)
            for b in report["broken"]
        ),
    ]
    print(printable("\n\n".join(sections)))


def describe_backends(plugins: Plugins) -> dict[str, Any]:
    """The backends and the priority lists, as JSON values."""
    priorities = {}
    broken = [(p.name, p.distribution, p.fault) for p in plugins.installed if p.fault]
    for plugin in plugins.installed:
        for platform in plugin.platforms:
            try:
                lists = platform.attention_priorities()
                priorities[platform.name] = {label: list(names) for label, names in lists.items()}
            except Exception as error:
                fault = f"Its attention_priorities raised {type(error).__name__}: {error}"
                broken.append((platform.name, plugin.distribution, fault))
    priorities = dict(sorted(priorities.items()))
    rows = [
        {
            "name": backend.name,
            "distribution": plugin.distribution,
            "features": sorted(backend.features),
            "dtypes": list(backend.dtypes),
            "head_sizes": None if backend.head_sizes is None else list(backend.head_sizes),
            "platforms": [
                platform
                for platform, lists in priorities.items()
                if any(backend.name in names for names in lists.values())
            ],
        }
        for plugin in plugins.installed
        for backend in plugin.attention_backends
    ]
    rows.sort(key=lambda row: str(row["name"]))
    faults = [dict(zip(("name", "distribution", "fault"), each, strict=True)) for each in broken]
    return {"version": 1, "backends": rows, "priorities": priorities, "broken": faults}


def backend_rows(report: dict[str, Any]) -> list[list[str]]:
    """The table of backends, heading first."""
    return [["Backend", "Features", "Dtypes", "Head sizes", "Platforms"]] + [
        [
            backend["name"],
            ", ".join(backend["features"]) or "-",
            ", ".join(backend["dtypes"]),
            _head_sizes(backend["head_sizes"]),
            ", ".join(backend["platforms"]) or "-",
        ]
        for backend in report["backends"]
    ]


def priority_rows(report: dict[str, Any]) -> list[list[str]]:
    """The table of priority lists, heading first."""
    installed = {backend["name"] for backend in report["backends"]}
    return [["Platform", "List", "Backends, best first"]] + [
        [platform, label, ", ".join(n if n in installed else f"{n} (not installed)" for n in names)]
        for platform, lists in report["priorities"].items()
        for label, names in lists.items()
    ]


def _head_sizes(sizes: list[int] | None) -> str:
    if sizes is None:
        return "any"
    if len(sizes) > 4 and sizes == list(range(sizes[0], sizes[-1] + 1, sizes[1] - sizes[0] or 1)):
        step = sizes[1] - sizes[0]
        return f"{sizes[0]} to {sizes[-1]}" + (f" in steps of {step}" if step > 1 else "")
    return ", ".join(map(str, sizes))
