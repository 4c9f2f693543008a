"""The server's socket. It is opened before the model loads, so that a port in use is found at once."""

import socket

from surestep.errors import SurestepError


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, TypeError) as error:  # The second is for a name that cannot be encoded.
        raise SurestepError(
            f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
