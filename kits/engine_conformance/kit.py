"""Running the checks in order."""

from collections.abc import Callable, Iterator
from importlib import import_module

from engine.discovery import (
    build_config,
    check_settings,
    load_plugins,
    resolve_options,
    select_platform,
    settings_of,
)
from engine.plugin import EngineError
from engine_conformance.case import Case, NotRun, known_case
from engine_conformance.report import Report, Result
from engine_conformance.settings import CHECKS, Check, CheckSettings


def check_platform(
    platform: str, *, on_result: Callable[[Result], None] | None = None, **settings: object
) -> Report:
    """Check an installed platform, as `engine plugin check` does.

    `settings` are the fields of `CheckSettings` and the platform's options, such as `cpu_isa`. A
    bad one or an unknown platform raises `EngineError`; whatever the plugin does is a result.
    """
    results = []
    platform = platform.strip().lower().replace("-", "_")
    for check, case in kit_cases(platform, settings):
        results.append(case.run(check))
        if on_result:
            on_result(results[-1])
    return Report(platform, tuple(results))


def kit_cases(platform: str, settings: dict[str, object]) -> Iterator[tuple[Check, Case]]:
    """Each case must be run, or passed over, before the next is taken."""
    from engine.executor.device_choice import choose_device
    from engine_conformance.checked_platform import CheckedPlatform

    own = settings_of(CheckSettings)
    given = {s.name: settings.pop(s.name) for s in own if s.name in settings}
    wanted = CheckSettings(**check_settings(own, given))
    plugins = load_plugins()
    forced = {"attention_backend": wanted.attention_backend}
    request = build_config(plugins, settings | forced | {"model": "-", "platform": platform})
    if platform in plugins.platforms:
        resolve_options(plugins.platforms[platform], request)
    elif platform in ("", "auto"):
        raise EngineError(f"Name the platform to check: {', '.join(plugins.platforms)}.")
    elif not any(plugin.fault and plugin.name == platform for plugin in plugins.installed):
        select_platform(plugins, platform)  # It raises, with the nearest name.

    try:
        choice = choose_device(plugins, request)
        choice.open().close()
    except Exception as error:
        yield "detection", known_case("open", "", error)
        for check in CHECKS[1:]:
            yield check, known_case("all", "", NotRun("the platform did not open"))
        return

    checked = CheckedPlatform(request, choice, plugins.attention_backends, wanted)
    for check in CHECKS:
        if wanted.only and check not in wanted.only:
            yield check, known_case("all", "", NotRun("left out by --only"))
            continue
        try:
            for case in import_module(f"engine_conformance.checks.{check}").cases(checked):
                yield check, case
        except Exception as error:
            yield check, known_case("set-up", "", error)
