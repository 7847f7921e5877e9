"""Who may reach the server: this machine's programs, or anyone with the API key."""

import ipaddress
import secrets
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from urllib.parse import urlsplit

from qnn_llama.errors import UsageError
from qnn_llama.server.errors import ApiError


def check_address(host: str, api_key: str | None) -> None:
    if not (api_key or _is_loopback(f"//[{host}]" if ":" in host else f"//{host}")):
        raise UsageError(
            f"Other machines could reach {host!r}. Set --api-key or QNN_LLAMA_API_KEY, or leave out --host."
        )


@contextmanager
def bind(host: str, port: int) -> Iterator[socket.socket]:
    """Bound at once, so that a taken port shows before the model loads. The caller starts listening."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((host, port))
        except OSError as error:
            raise UsageError(
                f"Can't listen on {host} port {port}: {error.strerror}. Choose another --port or --host."
            ) from None
        yield listener


def authorize(headers: Mapping[str, str], api_key: str | None) -> None:
    if api_key:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(token.encode(), api_key.encode()):
            raise ApiError(401, "Send the server's API key as a bearer token.", "invalid_api_key")
    # A web page can make its visitor's browser call loopback, but these two headers give it away.
    elif not all(map(_is_loopback, (f"//{headers.get('host')}", headers.get("origin", "//localhost")))):
        raise ApiError(403, "Without --api-key, this server answers only requests for localhost.")


def _is_loopback(url: str) -> bool:
    try:
        name = urlsplit(url).hostname
        return name == "localhost" or ipaddress.ip_address(name or "").is_loopback
    except ValueError:
        return False
