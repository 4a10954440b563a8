"""120 short texts to extract from, each with a schema and the right values.

They are model-labelled: a model wrote the wordings and the lists below, and each text is put together from its labels.
"""

import datetime
import json
import random
from collections.abc import Callable
from typing import Any, NamedTuple

_TEXTS_PER_TASK = 20
_NAMES = ["José García", "Zoë Müller", "Łukasz Nowak", "Françoise Lefèvre", "Søren Ødegård", "Amara Okafor", "Chen Wei"]
_NAMES += ["Inês Conceição", "Björn Åkesson", "Hannah Smith", "Renée Dubois", "Tomáš Novák"]
_CITIES = ["São Paulo", "Zürich", "Kraków", "Málaga", "Reykjavík", "Montréal", "Göteborg", "Lagos", "Bogotá", "Oslo"]
_MERCHANTS = ["Shell", "Café Noir", "Tesco", "Northwind Books", "City Transit", "Blue Apron", "Ikea", "Lufthansa"]
_GOODS = ["lamp", "notebook", "kettle", "pillow", "stapler", "candle", "towel", "mug"]

STRING, INTEGER, NUMBER = ({"type": kind} for kind in ("string", "integer", "number"))
DATE = {"type": "string", "format": "date", "description": "YYYY-MM-DD"}


class Example(NamedTuple):
    prompt: str
    schema: dict[str, Any]
    labels: dict[str, Any]


def examples() -> list[Example]:
    rng = random.Random(0)
    tasks: list[Callable[[random.Random], Example]] = [_payment, _contact, _order, _weather, _record, _meeting]
    return [task(rng) for task in tasks for _ in range(_TEXTS_PER_TASK)]


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _or_null(kind: str) -> dict[str, Any]:
    return {"type": [kind, "null"], "description": "null if the text does not say"}


def _date(rng: random.Random) -> tuple[str, str]:
    """Returns a date as a text writes it, and in ISO form."""
    day = datetime.date(2023, 1, 1) + datetime.timedelta(rng.randrange(900))
    spellings = [day.isoformat(), f"{day.day} {day:%B %Y}", f"{day:%B} {day.day}, {day.year}"]
    return rng.choice(spellings), day.isoformat()


def _payment(rng: random.Random) -> Example:
    merchant, currency, (written, date) = rng.choice(_MERCHANTS), rng.choice(["USD", "EUR", "GBP"]), _date(rng)
    amount = rng.choice([-1, -1, 1]) * rng.randrange(100, 90_000) / 100
    wordings = [
        f"{written} | {merchant} | {amount:.2f} {currency}",
        f"On {written} the account showed {amount:.2f} {currency} from {merchant}.",
        f"Merchant: {merchant}. Posted {written}. Amount ({currency}): {amount:.2f}",
    ]
    signed = NUMBER | {"description": "with its sign"}
    return Example(
        f"Extract the transaction as JSON.\n{rng.choice(wordings)}",
        _object(merchant=STRING, amount=signed, currency={"enum": ["USD", "EUR", "GBP"]}, date=DATE),
        {"merchant": merchant, "amount": amount, "currency": currency, "date": date},
    )


def _contact(rng: random.Random) -> Example:
    name, city = rng.choice(_NAMES), rng.choice(_CITIES)
    email, age = rng.choice([None, f"user{rng.randrange(99)}@example.com"]), rng.choice([None, rng.randrange(19, 90)])
    sentences = [rng.choice([f"{name} called from {city}.", f"We heard from {name}, who lives in {city}."])]
    if age:
        sentences.append(f"The caller is {age} years old.")
    sentences.append(f"Replies should go to {email}." if email else "No contact details were left.")
    return Example(
        f"Extract the caller's details as JSON.\n{' '.join(sentences)}",
        _object(name=STRING, city=STRING, email=_or_null("string"), age=_or_null("integer")),
        {"name": name, "city": city, "email": email, "age": age},
    )


def _order(rng: random.Random) -> Example:
    name, status = rng.choice(_NAMES), rng.choice(["pending", "shipped", "cancelled"])
    items = [{"product": each, "quantity": rng.randrange(1, 13)} for each in rng.sample(_GOODS, rng.randrange(1, 4))]
    listed = ", ".join(f"{item['quantity']} x {item['product']}" for item in items)
    wordings = [f"{name} ordered {listed}. The order is {status}.", f"Order for {name} ({status}): {listed}."]
    lines = {"type": "array", "items": _object(product=STRING, quantity=INTEGER)}
    return Example(
        f"Extract the order as JSON.\n{rng.choice(wordings)}",
        _object(customer=STRING, items=lines, status={"enum": ["pending", "shipped", "cancelled"]}),
        {"customer": name, "items": items, "status": status},
    )


def _weather(rng: random.Random) -> Example:
    city, sky = rng.choice(_CITIES), rng.choice(["clear", "cloudy", "rain", "snow"])
    low, wind = rng.randrange(-250, 120) / 10, rng.choice([None, rng.randrange(5, 70)])
    wordings = [f"{city}: {sky}, low of {low} C.", f"The night in {city} fell to {low} C. Sky: {sky}."]
    text = rng.choice(wordings) + (f" Wind {wind} km/h." if wind else "")
    return Example(
        f"Extract the weather report as JSON.\n{text}",
        _object(
            city=STRING, low_c=NUMBER, sky={"enum": ["clear", "cloudy", "rain", "snow"]}, wind_kmh=_or_null("integer")
        ),
        {"city": city, "low_c": low, "sky": sky, "wind_kmh": wind},
    )


def _record(rng: random.Random) -> Example:
    labels = {"name": rng.choice(_NAMES), "city": rng.choice(_CITIES), "balance": rng.randrange(-50_000, 20_000) / 100}
    record = json.dumps({"id": rng.randrange(999), **labels, "active": True})  # with its accents escaped
    return Example(
        f"Give the name, city and balance of this record as JSON.\n{record}",
        _object(name=STRING, city=STRING, balance=NUMBER),
        labels,
    )


def _meeting(rng: random.Random) -> Example:
    (written, date), people = _date(rng), rng.sample(_NAMES, rng.randrange(2, 5))
    room = rng.choice([None, f"{rng.choice('ABC')}{rng.randrange(100, 400)}"])
    place = f"It is in room {room}." if room else "No room has been booked."
    text = f"{', '.join(people[:-1])} and {people[-1]} will meet on {written}. {place}"
    return Example(
        f"Extract the meeting as JSON.\n{text}",
        _object(date=DATE, attendees={"type": "array", "items": STRING}, room=_or_null("string")),
        {"date": date, "attendees": people, "room": room},
    )
