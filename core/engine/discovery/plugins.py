"""Load the installed plugins. One that fails is recorded, and harms no other."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from engine.discovery.declarations import check_backend, check_family, check_platform
from engine.discovery.probe import fatal_imports
from engine.discovery.settings import options_of
from engine.discovery.supervisor import new_manager
from engine.plugin import AttentionBackend, Config, EngineError, ModelFamily, Platform
from engine.plugin.hookspecs import ENTRY_POINT_GROUP

OWN_DISTRIBUTION = "engine"

_ANY_VERSION = re.compile(r"engine\.plugins(\.v[\d.]+)?")


@dataclass(frozen=True)
class Plugin:
    """One entry point, and what came of loading it. A broken one has a `fault` and nothing else."""

    name: str
    distribution: str
    version: str
    target: str
    """The entry point's value: a module, or `module:object`."""
    platforms: tuple[Platform, ...] = ()
    attention_backends: tuple[AttentionBackend, ...] = ()
    models: tuple[ModelFamily, ...] = ()
    fault: str = ""

    @property
    def origin(self) -> str:
        return f"{self.distribution} {self.version}"


class Plugins:
    """Everything that is installed, in a fixed order."""

    def __init__(self, found: Iterable[EntryPoint]) -> None:
        self._manager = new_manager()
        self.installed: list[Plugin] = []
        entries = list(found)
        # A stranger's native library may crash on import, so it is first tried in a child.
        fatal = fatal_imports([_target(entry) for entry in entries if _is_untried(entry)])
        for entry in entries:
            self.installed.append(self._load(entry, fatal.get(_target(entry))))

    @property
    def hook(self) -> pluggy.HookRelay:
        return self._manager.hook

    def register(self, implementation: object) -> None:
        """Add core's own hook implementations."""
        self._manager.register(implementation)

    @property
    def platforms(self) -> Mapping[str, Platform]:
        return {p.name: p for plugin in self.installed for p in plugin.platforms}

    @property
    def attention_backends(self) -> Mapping[str, AttentionBackend]:
        return {b.name: b for plugin in self.installed for b in plugin.attention_backends}

    def _load(self, entry: EntryPoint, crash: str | None) -> Plugin:
        assert entry.dist is not None
        metadata = entry.dist.metadata
        identity = (entry.name, metadata["Name"], metadata["Version"], _target(entry))
        try:
            if crash:
                raise EngineError(crash)
            if entry.group != ENTRY_POINT_GROUP:
                raise EngineError(
                    f"It targets the plugin API {entry.group}, "
                    f"but this engine has {ENTRY_POINT_GROUP}."
                )
            working = [plugin for plugin in self.installed if not plugin.fault]
            _claim("plugin name", [entry.name], {p.name: p.origin for p in working})
            implementation = entry.load()
            plugin = Plugin(*identity, *_contributions(implementation))
            _check_names(plugin, working)
            self._manager.register(implementation, entry.name)
        except EngineError as error:
            return Plugin(*identity, fault=str(error))
        except (Exception, SystemExit) as error:
            return Plugin(*identity, fault=f"It failed to load: {type(error).__name__}: {error}")
        return plugin


def load_plugins() -> Plugins:
    """Load every entry point: the engine's own first, so that they keep their names, then by name.

    A distribution may serve several versions of the API. Only one that lacks ours is at fault.
    """
    installed = entry_points()
    found = [
        (entry.dist.name, entry)
        for group in sorted(filter(_ANY_VERSION.fullmatch, installed.groups))
        for entry in installed.select(group=group)
        if entry.dist is not None
    ]
    current = {name for name, entry in found if entry.group == ENTRY_POINT_GROUP}
    found.sort(key=lambda pair: (pair[0] != OWN_DISTRIBUTION, pair[1].name, pair[0]))
    return Plugins(e for name, e in found if e.group == ENTRY_POINT_GROUP or name not in current)


def _contributions(
    implementation: object,
) -> tuple[tuple[Platform, ...], tuple[AttentionBackend, ...], tuple[ModelFamily, ...]]:
    """Call one plugin's hooks, apart from all others."""
    manager = new_manager()
    manager.register(implementation)
    manager.check_pending()
    if not manager.get_hookcallers(implementation):
        raise EngineError("It implements no hook. Mark its functions with @hookimpl.")
    return (
        _collect(manager.hook.engine_platforms, Platform, check_platform),
        _collect(manager.hook.engine_attention_backends, AttentionBackend, check_backend),
        _collect(manager.hook.engine_models, ModelFamily, check_family),
    )


def _target(entry: EntryPoint) -> str:
    return "".join(entry.value.partition("[")[0].split())  # Without extras or spaces.


def _is_untried(entry: EntryPoint) -> bool:
    ours = entry.dist is not None and entry.dist.name == OWN_DISTRIBUTION
    imported = _target(entry).partition(":")[0] in sys.modules
    return entry.group == ENTRY_POINT_GROUP and not ours and not imported


def _collect(hook: pluggy.HookCaller, kind: type, check: Callable[[Any], None]) -> tuple[Any, ...]:
    items: list[Any] = []
    for result in hook():
        if not isinstance(result, list | tuple) or not all(isinstance(i, kind) for i in result):
            raise EngineError(f"{hook.name} must return a list of {kind.__name__} instances.")
        items += result
    for item in items:
        check(item)
    return tuple(items)


def _check_names(plugin: Plugin, others: list[Plugin]) -> None:
    def names(of: Plugin) -> dict[str, list[str]]:
        return {
            "platform name": [platform.name for platform in of.platforms],
            "attention backend name": [backend.name for backend in of.attention_backends],
            "architecture": [family.architecture for family in of.models],
            "setting": [option.name for p in of.platforms for option in options_of(p)],
        }

    for noun, wanted in names(plugin).items():
        owners = {name: other.origin for other in others for name in names(other)[noun]}
        if noun == "setting":
            owners |= {field.name: "the engine" for field in fields(Config)}
        _claim(noun, wanted, owners)


def _claim(noun: str, wanted: list[str], owners: dict[str, str]) -> None:
    for name in wanted:
        if name in owners:
            raise EngineError(f"It repeats the {noun} {name!r}, which {owners[name]} has.")
        owners[name] = "the same plugin"
