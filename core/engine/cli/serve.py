"""`engine serve`."""

import os
import secrets
import sys
from dataclasses import replace

from engine.cli.signals import own_handlers
from engine.cli.terminal import log_to_stderr
from engine.discovery import Plugins
from engine.plugin import Config
from engine.server.settings import ServerSettings


def serve(config: Config, server: ServerSettings, plugins: Plugins) -> None:
    """Serve a model over the OpenAI API."""
    from engine.server.guards.hosts import listed_hosts
    from engine.server.guards.origins import listed_origins
    from engine.server.listener import listen

    listed_hosts(server.allowed_hosts)  # A mistake in these fails before the model loads.
    listed_origins(server.allowed_origins)
    if not server.api_key and (key := os.environ.get("ENGINE_API_KEY", "").strip()):
        server = replace(server, api_key=(key,))
    with listen(server) as listener:
        from engine.api import AsyncLLM
        from engine.server.run import run_server
        from engine.server.service import Service

        log_to_stderr()
        with AsyncLLM._from_config(config, plugins, serving=True) as llm:
            service = Service(llm, config.model, server, server.max_queued_requests)
            if server.generate_api_key and not server.api_key:
                server = replace(server, api_key=(_new_key(),))
            with own_handlers():  # A server that is ready drains before it ends.
                run_server(service, server, listener)


def _new_key() -> str:
    key = f"sk-{secrets.token_hex(24)}"
    print(
        f"API key: {key}\nIt lasts until the server stops. To choose your own, set ENGINE_API_KEY.",
        file=sys.stderr,
    )
    return key
