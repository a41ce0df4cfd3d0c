"""The chat page."""

import secrets
from importlib import resources

from starlette.responses import Response


async def chat_page(job: object, request: object) -> Response:
    """A page to chat on."""
    nonce = secrets.token_urlsafe()
    page = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    policy = (
        f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; "
        "connect-src 'self'; img-src data:; frame-ancestors 'none'"
    )
    headers = {"content-security-policy": policy}
    return Response(page.replace("NONCE", nonce), headers=headers, media_type="text/html")
