"""Streams a reply through the Responses API. Start the server first, with `make serve`."""

import os

from openai import OpenAI

client = OpenAI(
    base_url=os.getenv("ENDSTOP_URL", "http://127.0.0.1:8000/v1"), api_key=os.getenv("ENDSTOP_API_KEY", "none")
)
model = os.getenv("ENDSTOP_MODEL", "ibm-granite/granite-4.0-350m")

for event in client.responses.create(model=model, input="Name three rivers.", max_output_tokens=48, stream=True):
    if event.type == "response.output_text.delta":
        print(event.delta, end="", flush=True)
print()
