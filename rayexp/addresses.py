"""Checks on the addresses of servers, whose messages never quote a password."""

import socket
from urllib.parse import urlsplit

from rayexp.errors import InputError

_PORTS = {"http": 80, "https": 443}


def check_reachable(name: str, address: str, fix: str) -> None:
    """Ray's and MLflow's clients retry for minutes where nothing listens."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port or _PORTS.get(parts.scheme)
    except ValueError:
        host = port = None
    if not (host and port):
        raise InputError(f"{name} must have a host and a port. {fix}")
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError as error:
        raise InputError(
            f"{name} names {host}:{port}, which {socket.gethostname()} can't reach "
            f"({error.strerror or error}). {fix}"
        ) from None


def check_no_password(name: str, address: str, fix: str) -> None:
    if "://" in address and {"@", "?"}.intersection(address.partition("://")[2]):
        raise InputError(f"{name} may hold a password, which Ray would write to its logs. {fix}")
