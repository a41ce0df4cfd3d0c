"""Which platform runs, and why."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from engine.discovery.plugins import OWN_DISTRIBUTION, Plugin, Plugins
from engine.discovery.probe import probe
from engine.discovery.settings import suggestion
from engine.plugin import Detection, EngineError, Platform

PLATFORM_VARIABLE = "ENGINE_PLATFORM"


@dataclass(frozen=True)
class Verdict:
    """A platform's detection. A plugin that did not load has one too, under its own name."""

    name: str
    plugin: Plugin
    platform: Platform | None
    detection: Detection

    def explain(self) -> str:
        found = self.detection
        text = f"{self.name} (from {self.plugin.origin}) is {found.status}"
        return f"{text}: {_sentence(found.reason)} {_sentence(found.remedy)}".rstrip(": ")


@dataclass(frozen=True)
class Selection:
    platform: Platform
    detection: Detection
    reason: str
    """Why this one, as a phrase that can follow its name."""


def select_platform(plugins: Plugins, requested: str | None) -> Selection:
    """Probe and choose. If a platform is asked for, no other is probed."""
    name, _ = _request(requested)
    known = name in plugins.platforms
    return choose(survey(plugins, only=name if known else None), requested)


def survey(plugins: Plugins, only: str | None = None) -> list[Verdict]:
    """Every platform's verdict, best first, then those of the plugins that did not load."""
    candidates = [
        (plugin, platform)
        for plugin in plugins.installed
        for platform in plugin.platforms
        if only in (None, platform.name)
    ]
    candidates.sort(key=lambda pair: (-pair[1].priority, pair[1].name))
    detections = probe([(plugin.target, platform.name) for plugin, platform in candidates])
    verdicts = [
        Verdict(platform.name, plugin, platform, detection)
        for (plugin, platform), detection in zip(candidates, detections, strict=True)
    ]
    for plugin in plugins.installed:
        if plugin.fault:
            remedy = f"Update it, or remove it with `pip uninstall {plugin.distribution}`."
            if plugin.distribution == OWN_DISTRIBUTION:
                remedy = "Reinstall the engine."
            broken = Detection("broken", plugin.fault, remedy)
            verdicts.append(Verdict(plugin.name, plugin, None, broken))
    return verdicts


def choose(verdicts: Sequence[Verdict], requested: str | None) -> Selection:
    """Apply the rules of selection to `survey`'s verdicts. Raises `EngineError` to stop."""
    name, source = _request(requested)
    return _by_name(verdicts, name, source) if name else _by_priority(verdicts)


def _request(requested: str | None) -> tuple[str, str]:
    """The name asked for, or "" for automatic selection, and who asked."""
    source = "--platform" if requested else PLATFORM_VARIABLE
    name = (requested or os.environ.get(PLATFORM_VARIABLE, "")).strip().lower().replace("-", "_")
    return ("" if name == "auto" else name), source


def _by_name(verdicts: Sequence[Verdict], name: str, source: str) -> Selection:
    verdict = next((v for v in verdicts if v.name.lower().replace("-", "_") == name), None)
    if verdict is None:
        names = [v.name for v in verdicts if v.platform]
        advice = suggestion(name, names) or "Install its plugin, as engine's README shows."
        if name == "gpu":  # The nearest name may be the CPU's, which is not what was meant.
            advice = "Each make of GPU has a platform of its own."
        lines = [
            f"{source} asks for {name!r}, but no installed plugin has that platform. {advice}"
            + f" Installed: {', '.join(names) or 'none'}."
        ]
        raise EngineError("\n".join(lines + [v.explain() for v in verdicts if not v.platform]))
    found = verdict.detection
    runs = found.status == "usable" or (found.status == "absent" and found.on_request)
    if verdict.platform is None or not runs:
        raise EngineError(f"{source} asks for {name}, but {verdict.explain()}")
    return Selection(verdict.platform, found, f"asked for by {source}")


def _by_priority(verdicts: Sequence[Verdict]) -> Selection:
    broken = [v for v in verdicts if v.detection.status == "broken"]
    usable = [(v.platform, v) for v in verdicts if v.platform and v.detection.status == "usable"]
    for platform, verdict in usable:
        if platform.priority <= 0 and broken:
            break  # It is a fallback, as are those after it.
        others = [other.name for _, other in usable if other is not verdict]
        reason = f"ranked above {', '.join(others)}" if others else "the only usable platform"
        for other in verdicts:
            if other.detection.status in ("broken", "hidden"):
                reason += f"; {other.name} (from {other.plugin.origin}) is {other.detection.status}"
        return Selection(platform, verdict.detection, reason)
    if usable:
        fallback = usable[0][0].name
        opening = f"Not falling back to {fallback} while a plugin is broken."
        closing = f"Mend that, or pass --platform {fallback} to run without it."
        lines = [opening, *(f"  {v.explain()}" for v in broken), closing]
    elif verdicts:
        lines = ["No platform is usable.", *(f"  {v.explain()}" for v in verdicts)]
    else:
        lines = ["No platform is installed. Reinstall the engine, or install a hardware plugin."]
    raise EngineError("\n".join(lines))


def _sentence(text: str) -> str:
    text = text.strip()
    return text if not text or text[-1] in ".!?" else text + "."
