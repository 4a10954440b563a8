"""How long the graph is away when HAProxy is killed, and how long a stream pauses when its replica is frozen.

python -m benchmarks.outages
"""

import argparse
import contextlib
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import httpx
import openai
import psutil

from benchmarks.server import SMALL_MODEL, Server, endstop_serve

_POLL_S = 0.05


def after_killing_haproxy(server: Server) -> float:
    """Returns the seconds until the server answers again."""
    for process in server.process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name() == "haproxy":
                process.kill()
    start = time.perf_counter()
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        while True:
            time.sleep(_POLL_S)
            with contextlib.suppress(httpx.TransportError):
                if client.get("/v1/models").status_code == 200:
                    return time.perf_counter() - start


def after_freezing_a_replica(server: Server) -> float:
    """Returns the longest gap in a stream whose replica gets SIGSTOP. The text must be that of an unbroken one."""
    server.await_replicas(SMALL_MODEL, 2)
    completions = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, timeout=180).completions
    prompt, extras = "Once upon a time", {"ignore_eos": True, "max_tokens": 400, "temperature": 0}
    expected = completions.create(model=SMALL_MODEL, prompt=prompt, extra_body=extras).choices[0].text
    stream = completions.create(model=SMALL_MODEL, prompt=prompt, stream=True, extra_body=extras)
    (replica,) = (psutil.Process(each["pid"]) for each in server.replicas(SMALL_MODEL) if each["running"])
    replica.suspend()
    try:
        arrivals = [(time.perf_counter(), ""), *((time.perf_counter(), chunk.choices[0].text) for chunk in stream)]
        time.sleep(5)
        print(f"The frozen process is {'still there' if replica.is_running() else 'gone'}.")
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            replica.kill()
    if "".join(text for _, text in arrivals) != expected:
        raise SystemExit("error: the text differs.")
    return max(later - earlier for (earlier, _), (later, _) in pairwise(arrivals))


def main(rounds: int) -> None:
    settings = ["--set=autoscaling.min_replicas=2", "--set=kv_cache_tokens=2048", "--set=threads=1"]
    with tempfile.TemporaryDirectory() as folder, endstop_serve(Path(folder), SMALL_MODEL, *settings) as server:
        for _ in range(rounds):
            time.sleep(5)
            print(f"HAProxy killed: the server answers after {after_killing_haproxy(server):.1f} s", flush=True)
        print(f"A replica frozen: its stream pauses for {after_freezing_a_replica(server):.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=3, help="of killing HAProxy")
    main(parser.parse_args().rounds)
