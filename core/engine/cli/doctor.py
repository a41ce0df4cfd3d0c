"""`engine doctor`: gather a report that is safe to paste in public."""

import json
import os
import platform as host_platform
import re
import resource
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import typer

from engine.cli.doctor_text import render
from engine.cli.flags import JsonFlag, OptionalModel
from engine.cli.terminal import printable, stdout_to_stderr
from engine.discovery import Plugins, Selection, Verdict, choose, resolve_options, survey
from engine.plugin import Config, EngineError

_LIBRARIES = ("engine", "torch", "numpy", "tokenizers", "safetensors", "huggingface_hub", "pluggy")
_RELEVANT = re.compile(
    r"ENGINE_(PLATFORM|PROBE_TIMEOUT|CACHE_DIR|API_KEY)|OMP_\w+|HF_HUB_OFFLINE"
    r"|\w+_(VISIBLE_DEVICES|AFFINITY_MASK|DEVICE_ORDER)"
)
_SECRET_NAME = re.compile(
    r"(KEY|TOKEN|SECRET|PASS(WORD|WD|PHRASE)?|_PWD|CREDENTIAL|AUTH)S?(_|$)", re.IGNORECASE
)
_IN_A_URL = (
    re.compile(r"(://)[^/\s]+(?=@)"),  # A password, which may itself hold an @.
    re.compile(r"(://[^\s?]+\?)[^\s'\")]+"),  # A query, which may be a signature.
)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_SHORTEST_SECRET = 6  # Hiding every "1" or "true" would hide the report.
_HIDDEN = "[hidden]"


def doctor(config: OptionalModel, plugins: Plugins, as_json: JsonFlag = False) -> None:
    """Explain what would run on this machine, and why.

    With MODEL it also opens the device and reports whose code would run, the dtype, attention
    backend, kernels, memory, likely speed and the format of replies, without loading weights. The
    exit status is 1 if the engine would not start. The report holds no secrets: paste it into a
    bug report.
    """
    with stdout_to_stderr():
        report = _without_secrets(_examine(config, plugins))
    print(json.dumps(report, indent=2) if as_json else printable(render(report)))
    if report["error"]:
        raise typer.Exit(1)


def _examine(config: Config, plugins: Plugins) -> dict[str, Any]:
    report: dict[str, Any] = {
        "version": 1,
        "selected": None,
        "reason": None,
        "error": None,
        "platforms": [],
        "plugins": [
            {
                "name": plugin.name,
                "distribution": plugin.distribution,
                "version": plugin.version,
                "platforms": [platform.name for platform in plugin.platforms],
                "attention_backends": [backend.name for backend in plugin.attention_backends],
                "models": [family.architecture for family in plugin.models],
                "fault": plugin.fault or None,
            }
            for plugin in plugins.installed
        ],
        "versions": _versions(),
        "host": _host(),
        "environment": {
            name: _HIDDEN if _SECRET_NAME.search(name) else value
            for name, value in sorted(os.environ.items())
            if _RELEVANT.fullmatch(name)
        },
        "workers": [],
        "model": None,
    }
    try:
        verdicts = survey(plugins)
        report["platforms"] = [_platform(verdict) for verdict in verdicts]
        selection = choose(verdicts, config.platform)
        report |= {"selected": selection.platform.name, "reason": selection.reason}
        report["workers"] = _workers(selection, config)
        if config.model:
            from engine.cli.doctor_format import reply_format
            from engine.cli.doctor_speed import expected_speed
            from engine.executor import describe_setup

            config = replace(config, platform=selection.platform.name)
            setup = describe_setup(config, plugins)
            report["model"] = {
                "name": config.model,
                **asdict(setup),
                "replies": None,
                "speed": None,
            }
            report["error"] = report["model"].pop("shortfall")
            report["model"]["replies"] = reply_format(config)
            report["model"]["speed"] = expected_speed(config, setup)
    except EngineError as error:
        report["error"] = str(error)
    except Exception as error:  # A device that fails to open is just what the report is for.
        report["error"] = f"{type(error).__name__}: {error}"
    return report


def _workers(selection: Selection, config: Config) -> list[dict[str, Any]]:
    """Where each would run, if all were on this host."""
    platform, detection = selection.platform, selection.detection
    config = resolve_options(platform, config)
    return [
        {"device": place.device.name, "cores": place.cores, "memory_nodes": place.memory_nodes}
        for place in platform.placement(detection, config, config.workers)
    ]


def _platform(verdict: Verdict) -> dict[str, Any]:
    return {
        "name": verdict.name,
        **asdict(verdict.detection),
        "distribution": verdict.plugin.distribution,
        "priority": verdict.platform.priority if verdict.platform else None,
    }


def _versions() -> dict[str, str]:
    versions = {"python": host_platform.python_version()}
    for library in _LIBRARIES:
        versions[library] = "not installed"
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions


def _host() -> dict[str, Any]:
    """What the system says. A platform's devices give the limits that it will really work to."""
    import psutil

    memory, cores = psutil.virtual_memory(), os.cpu_count()
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    return {
        "system": host_platform.platform(),
        "cores": cores,
        "allowed_cores": len(os.sched_getaffinity(0)) if psutil.LINUX else cores,
        "memory_bytes": memory.total,
        "available_bytes": memory.available,
        "address_space_bytes": None if address_space == resource.RLIM_INFINITY else address_space,
    }


def _without_secrets(report: dict[str, Any]) -> Any:
    """Hide secrets wherever they appear: a driver's or the hub's error may quote one."""
    secrets = {value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    longest_first = sorted((s for s in secrets if len(s) >= _SHORTEST_SECRET), key=len)[::-1]

    def hide(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [hide(item) for item in value]
        if isinstance(value, str):
            for secret in longest_first:
                value = value.replace(secret, _HIDDEN)
            for pattern in _IN_A_URL:
                value = pattern.sub(rf"\1{_HIDDEN}", value)
            return _HUB_TOKEN.sub(_HIDDEN, value)
        return value

    return hide(report)
