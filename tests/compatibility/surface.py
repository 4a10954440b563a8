"""Lists the public names of a release. 5a4df33/surface.txt is what this gave there."""

import endstop
from endstop import metrics
from endstop.config.server import ServerConfig, parse_config
from endstop_cli.main import main

_MODEL_REPORT = {"role": "model", "replica": "a", "model": "b", "kv": {"free": 0, "cached": 0, "used": 0}}
_MODEL_REPORT |= dict.fromkeys(["uptime_s", "running", "waiting", "load", "preemptions"], 0)
_MODEL_REPORT |= dict.fromkeys(["prompt_tokens", "cached_tokens", "generated_tokens"], 0)
_MODEL_REPORT |= {"counts": {"grammar": {"builds": 0, "hits": 0, "disk_hits": 0}}}


def fields(schema, root, path, seen=()):
    """Yields the path of every property under a JSON Schema, and each value of an enum."""
    if not isinstance(schema, dict):
        return
    if (reference := schema.get("$ref")) and reference not in seen:
        target = root
        for step in reference.split("/")[1:]:
            target = target[step]
        yield from fields(target, root, path, (*seen, reference))
    for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"{path} = {value}"
    for name, child in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from fields(child, root, f"{path}.{name}", seen)
    for child in (*schema.get("anyOf", ()), schema.get("items")):
        yield from fields(child, root, path, seen)


def surface(app):
    for route in app.routes:
        yield from (f"route {method} {route.path}" for method in route.methods)
    document = app.openapi()
    for path, operations in document["paths"].items():
        for operation in operations.values():
            for side, body in (("request", operation.get("requestBody", {})), ("reply", operation["responses"]["200"])):
                yield from fields(
                    body.get("content", {}).get("application/json", {}).get("schema"), document, f"{side} {path} "
                )
    yield from fields(document["components"]["schemas"]["ErrorReply"], document, "error ")

    schema = ServerConfig.model_json_schema()
    yield from fields(schema, schema, "config ")
    for name, command in main.commands.items():
        yield from (f"flag {name} {flag}" for parameter in command.params for flag in parameter.opts)
    for line in metrics.exposition([(_MODEL_REPORT, metrics.collect())]).decode().splitlines():
        if line.startswith("# TYPE"):
            yield f"metric {line.removeprefix('# TYPE ')}"
    for metric in vars(metrics).values():
        yield from (f"label {metric._name} {label}" for label in getattr(metric, "_labelnames", ()))
    yield from (f"deployment {name}" for name in parse_config({"models": [{"id": "org/a model"}]}).deployment_names)
    yield from (f"python endstop.{name}" for name in endstop.__all__ if getattr(endstop, name))
