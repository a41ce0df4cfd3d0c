"""API keys: who may send requests, and whose cached prefixes a request may use."""

import hashlib
import hmac
from base64 import b64decode
from collections.abc import Iterable, Mapping, Sequence

from engine.server.errors import ApiError


class Keys:
    def __init__(self, keys: Iterable[str], headers: Sequence[str] = ()) -> None:
        """`headers` are those that may carry a key besides `Authorization`."""
        self._headers = headers
        self._tenants = [_tenant(key.encode(errors="surrogateescape")) for key in keys]

    def tenant_in(self, headers: Mapping[bytes, bytes]) -> str | None:
        """As `tenant_of`, for a request that has its key in any of the headers, or in several."""
        given = [headers[b"authorization"]] if headers.get(b"authorization") else []
        given += [b"Bearer " + key for name in self._headers if (key := headers.get(name.encode()))]
        tenants = sorted({tenant for each in given or [b""] if (tenant := self.tenant_of(each))})
        if len(tenants) > 1:  # Any may be the one that tells this client from the others.
            return _tenant("\n".join(tenants).encode())
        return tenants[0] if tenants else None

    def tenant_of(self, authorization: bytes) -> str | None:
        """A name for the key in this header, or None if the key is refused. A server that requires
        none still tells keys apart, since a proxy in front of it may have checked them."""
        scheme, _, key = authorization.strip().partition(b" ")
        if scheme.lower() == b"basic":  # A browser's: any user name, with the key as password.
            try:
                user, _, key = b64decode(key).partition(b":")
            except ValueError:
                user, key = key, b""
            if not self._tenants:  # A proxy's users may have the same password.
                key = b"%b:%b" % (user, key)
        elif scheme.lower() != b"bearer":
            return None if self._tenants else _tenant(authorization)
        tenant = _tenant(key.strip())
        matches = [hmac.compare_digest(tenant, known) for known in self._tenants]
        return tenant if any(matches) or not matches else None

    def refusal(self, *, in_browser: bool) -> ApiError:
        ways = ["`Authorization: Bearer KEY`", *(f"`{name}: KEY`" for name in self._headers)]
        message = f"The API key is missing or wrong. Send it as {' or '.join(ways)}."
        error = ApiError(message, code="invalid_api_key")
        if in_browser:
            error.headers["www-authenticate"] = 'Basic realm="The API key is the password"'
        return error


def _tenant(key: bytes) -> str:
    """All have one length, so no `cache_salt` that follows one can make it read as another."""
    return hashlib.sha256(key).hexdigest()
