"""Fills in a pydantic model within a tight budget. Start the server first, with `make serve`."""

import os

from openai import OpenAI
from pydantic import BaseModel

client = OpenAI(
    base_url=os.getenv("ENDSTOP_URL", "http://127.0.0.1:8000/v1"), api_key=os.getenv("ENDSTOP_API_KEY", "none")
)
model = os.getenv("ENDSTOP_MODEL", "ibm-granite/granite-4.0-350m")


class Review(BaseModel):
    summary: str
    is_positive: bool


messages = [{"role": "user", "content": "Summarise this review: Slow at first, but the last hour is wonderful."}]
choice = client.chat.completions.parse(model=model, messages=messages, response_format=Review, max_tokens=24).choices[0]
print(choice.message.parsed)
print("Cut short to fit:", choice.closed_at)
