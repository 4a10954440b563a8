"""Has the model call a function, and gives it the result. Start the server first, with `make serve`."""

import json
import os

from openai import OpenAI

client = OpenAI(
    base_url=os.getenv("ENDSTOP_URL", "http://127.0.0.1:8000/v1"), api_key=os.getenv("ENDSTOP_API_KEY", "none")
)
model = os.getenv("ENDSTOP_MODEL", "ibm-granite/granite-4.0-350m")

parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
weather = {"name": "get_weather", "description": "Today's weather in a city.", "parameters": parameters}
options = {"model": model, "tools": [{"type": "function", "function": weather}], "max_tokens": 48, "temperature": 0}
messages = [{"role": "user", "content": "What is the weather in Lisbon?"}]

message = client.chat.completions.create(**options, messages=messages, tool_choice="required").choices[0].message
messages.append(message)
for call in message.tool_calls:
    print(call.function.name, call.function.arguments)
    city = json.loads(call.function.arguments)["city"]
    messages.append({"role": "tool", "tool_call_id": call.id, "content": f"It is sunny in {city}."})
print(client.chat.completions.create(**options, messages=messages, tool_choice="none").choices[0].message.content)
