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


class BudgetError(RequestError):
    """The budget cannot hold a document."""

    def __init__(self, message: str, param: str, required_tokens: int) -> None:
        super().__init__(message, param, "budget_too_small")
        self.args = message, param, required_tokens
        self.required_tokens = required_tokens


class OverloadError(RequestError):
    """A queue is full, or a tenant has reached a limit."""

    def __init__(self, message: str, retry_after_s: int, code: str = "overloaded") -> None:
        super().__init__(message, code=code, status=429)
        self.args = message, retry_after_s, code
        self.headers = {"Retry-After": str(retry_after_s)}


class WrongTaskError(RequestError):
    """The model that a request names does another task. The API adds the routes that serve that one."""

    def __init__(self, message: str, task: str) -> None:
        super().__init__(message, "model", "wrong_task")
        self.args = message, task
        self.task = task


class ModelChangedError(RequestError):
    """A request was prepared under one config, and reached a stage that has another. Ingress prepares it again.

    The client sees this only if its reply had begun, and the replica that was writing it was then lost.
    """

    def __init__(self) -> None:
        super().__init__("The model was changed or removed while the request ran.", "model", "model_changed", 503)
        self.args = ()


def bad_constraint(message: str) -> RequestError:
    """Returns the error for a constraint that cannot be kept. Preprocess adds the name of the field that held it."""
    return RequestError(message, code="invalid_constraint")


def internal_error() -> RequestError:
    return RequestError("The server failed on this request. Its log has the cause.", status=500)


class ReplicaLostError(Exception):
    """The replica that held a request is gone. Another one can resume it."""


class ReplicaUnreadyError(ReplicaLostError):
    """The replica had failed before the request came, so the request is not to blame."""


def missed_deadline(cause: str) -> RequestError:
    message = f"deadline_ms cannot be met: {cause}. Nothing was generated. Allow more time, or ask for less."
    return RequestError(message, "deadline_ms", "deadline_too_short")
