"""How the commands reach a running server."""

from endstop.api.access import keys_from_environment

DEFAULT_URL = "http://127.0.0.1:8000"


def root_url(url: str) -> str:
    """Returns a server's root URL, from one that may lack the scheme or, as an OpenAI base URL does, end in /v1."""
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


def key_headers() -> dict[str, str]:
    """Returns the Authorization header for the first API key in the environment, if there is one."""
    keys = keys_from_environment()
    return {"Authorization": f"Bearer {keys[0]}"} if keys else {}
