"""How the commands reach a running server."""

from endstop.api.access import keys_from_environment

DEFAULT_URL = "http://127.0.0.1:8000"


def root_url(url: str) -> str:
    """People give an OpenAI base URL as readily as the server's own."""
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


def key_headers() -> dict[str, str]:
    keys = keys_from_environment()
    return {"Authorization": f"Bearer {keys[0]}"} if keys else {}
