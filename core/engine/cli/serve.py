"""`engine serve`."""

import os
from dataclasses import replace

from engine.cli.signals import own_handlers
from engine.cli.terminal import log_to_stderr
from engine.discovery import Plugins
from engine.plugin import Config
from engine.server.settings import ServerSettings


def serve(config: Config, server: ServerSettings, plugins: Plugins) -> None:
    """Serve a model over the OpenAI API."""
    from engine.server.listener import listen

    if server.api_key is None:
        server = replace(server, api_key=os.environ.get("ENGINE_API_KEY", "").strip() or None)
    with listen(server) as listener:
        from engine.frontend import AsyncLLM
        from engine.server.run import run_server
        from engine.server.service import Service

        log_to_stderr()
        with AsyncLLM._from_config(config, plugins) as llm:
            service = Service(llm, config.model, server, server.max_queued_requests)
            with own_handlers():  # A server that is ready drains before it ends.
                run_server(service, server, listener)
