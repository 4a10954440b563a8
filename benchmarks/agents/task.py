"""A question that takes two calls, the second of which needs the first one's result."""

from typing import Any

MODEL = "ibm-granite/granite-4.0-350m"
QUESTION = "What is the temperature in the city where Ada lives?"
CITY, TEMPERATURE = "Oslo", "17"

calls: list[str] = []  # the argument of each, in order


def find_city(person: str) -> str:
    """Find the city where a person lives."""
    calls.append(person)
    return CITY


def get_temperature(city: str) -> str:
    """Get the temperature in a city."""
    calls.append(city)
    return f"{TEMPERATURE} degrees"


TOOLS = {tool.__name__: tool for tool in (find_city, get_temperature)}
FUNCTIONS: list[dict[str, Any]] = [
    {
        "name": name,
        "description": tool.__doc__,
        "parameters": {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]},
    }
    for (name, tool), key in zip(TOOLS.items(), ("person", "city"), strict=True)
]
AS_DATA = {"question": QUESTION, "functions": FUNCTIONS, "results": [CITY, f"{TEMPERATURE} degrees"]}


def is_right(calls: list[str], answer: str) -> bool:
    return calls == ["Ada", CITY] and TEMPERATURE in answer
