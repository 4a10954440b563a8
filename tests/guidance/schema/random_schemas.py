"""Makes schemas at random, from every kind of keyword."""

KEYS = ["a", "b", "name", "é", 'q"', "x-1"]
VALUES = [None, True, False, 0, 1, -7, 2.5, 100, "", "a", "ab1", "北京", [], [1], {}, {"a": 1}]
PATTERNS = ["^a", r"\d$", "^[a-c]{2,4}$", "b|1", r"^\w*$", "^x-"]


def random_schema(rng, depth):
    def sub():
        return random_schema(rng, depth - 1)

    def some(options, chance=0.35):
        return {name: make() for name, make in options.items() if rng.random() < chance}

    def count():
        return rng.randrange(4)

    def bound():
        return rng.choice([-10, -0.5, 0, 1, 2.25, 7, 1000])

    kinds = ["string", "integer", "number", "enum", "boolean", "null"]
    kind = rng.choice(kinds + ["array", "object", "object", "logic", "logic", "ref"] * 2 * (depth > 0))
    schema = {"type": kind}
    match kind:
        case "string":
            return schema | some(
                {"minLength": count, "maxLength": lambda: 2 + count(), "pattern": lambda: rng.choice(PATTERNS)}
            )
        case "integer" | "number":
            bounds = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], bound)
            return schema | some(bounds | {"multipleOf": lambda: rng.choice([2, 7, 0.5, 0.1])}, 0.25)
        case "enum":
            return {"enum": rng.sample(VALUES, 1 + count())}
        case "ref":
            return {"anyOf": [{"type": "array", "items": {"$ref": "#"}}, sub()]}
        case "array":
            options = {"minItems": count, "maxItems": lambda: 1 + count(), "uniqueItems": lambda: True}
            return (
                schema | {"items": sub()} | some(options) | some({"contains": sub, "prefixItems": lambda: [sub()]}, 0.2)
            )
        case "object":
            keys = rng.sample(KEYS, count())
            options = {
                "additionalProperties": lambda: rng.choice([False, sub()]),
                "patternProperties": lambda: {rng.choice(PATTERNS): sub()},
                "propertyNames": lambda: {"maxLength": 4},
                "minProperties": count,
                "maxProperties": lambda: 1 + count(),
                "dependentRequired": lambda: {rng.choice(KEYS): [rng.choice(KEYS)]},
            }
            required = [key for key in keys if rng.random() < 0.6]
            return schema | {"properties": {key: sub() for key in keys}, "required": required} | some(options, 0.2)
        case "logic":
            return rng.choice(
                [
                    lambda: {rng.choice(["anyOf", "oneOf", "allOf"]): [sub(), sub()]},
                    lambda: {"allOf": [sub()], "not": sub()},
                    lambda: {"if": sub(), "then": sub(), "else": sub()},
                ]
            )()
    return schema
