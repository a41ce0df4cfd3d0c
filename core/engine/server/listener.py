"""The listening socket. It is bound before the model loads, so that a taken port fails at once."""

import errno
import socket
from ipaddress import ip_address

from engine.plugin import EngineError
from engine.server.settings import ServerSettings


def listen(settings: ServerSettings) -> socket.socket:
    host, port = settings.host.strip("[]"), settings.port
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except (socket.gaierror, UnicodeError):
        raise EngineError(
            f"--host {host!r} is not an address or a known name. Try 127.0.0.1 or 0.0.0.0."
        ) from None
    except OSError as error:
        reasons = {
            errno.EADDRINUSE: f"Port {port} is in use on {host}. Stop the program that has it, "
            "or choose another with --port.",
            errno.EACCES: f"Port {port} needs privileges. Choose one above 1023 with --port.",
            errno.EADDRNOTAVAIL: f"--host {host} is not this machine's. Try 127.0.0.1 or 0.0.0.0.",
        }
        other = f"Cannot listen on {host}, port {port}: {error.strerror}."
        raise EngineError(reasons.get(error.errno or 0, other)) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Connections inherit it: the kernel drops a client that has stopped reading.
        milliseconds = int(settings.client_timeout * 1000)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    """Where a client on this machine finds the server."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
