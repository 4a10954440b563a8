"""Streams a chat reply. Start the server first, with `make serve`."""

import os

from openai import OpenAI

client = OpenAI(
    base_url=os.getenv("ENDSTOP_URL", "http://127.0.0.1:8000/v1"), api_key=os.getenv("ENDSTOP_API_KEY", "none")
)
model = os.getenv("ENDSTOP_MODEL", "ibm-granite/granite-4.0-350m")

messages = [{"role": "user", "content": "Why is the sky blue?"}]
for chunk in client.chat.completions.create(model=model, messages=messages, max_tokens=48, stream=True):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
