"""The failures that Endstop explains to whoever caused them."""


class ConfigError(Exception):
    """The config, or a model that it names, cannot be served. The message is the whole story."""


class RequestError(Exception):
    """Ends one request, with everything that an OpenAI error body needs."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message, param, code, status)  # all of them, so that the error survives pickling
        self.message = message
        self.param = param
        self.code = code
        self.status = status

    def __str__(self) -> str:
        return self.message


class ReplicaLostError(Exception):
    """The replica that held a request is gone. Another one can resume it."""
