"""Find the plugins, check the user's settings against them, and select a platform. No torch."""

from engine.discovery.config import (
    build_config,
    engine_settings,
    given_settings,
    platform_settings,
    resolve_options,
)
from engine.discovery.plugins import Plugin, Plugins, load_plugins
from engine.discovery.selection import Selection, Verdict, choose, select_platform, survey
from engine.discovery.settings import Setting, check_settings, options_of, settings_of

__all__ = [
    "Plugin",
    "Plugins",
    "Selection",
    "Setting",
    "Verdict",
    "build_config",
    "check_settings",
    "choose",
    "engine_settings",
    "given_settings",
    "load_plugins",
    "options_of",
    "platform_settings",
    "resolve_options",
    "select_platform",
    "settings_of",
    "survey",
]
