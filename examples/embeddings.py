"""Finds the text that is closest to a question. Start the server first, with `make serve`."""

import os

from openai import OpenAI

client = OpenAI(
    base_url=os.getenv("ENDSTOP_URL", "http://127.0.0.1:8000/v1"), api_key=os.getenv("ENDSTOP_API_KEY", "none")
)
model = os.getenv("ENDSTOP_MODEL", "sentence-transformers/all-MiniLM-L6-v2")

texts = ["Bread rises because of yeast.", "The train leaves at noon.", "Owls hunt at night."]
question, *vectors = (
    each.embedding for each in client.embeddings.create(model=model, input=["When do we depart?", *texts]).data
)
scores = [sum(a * b for a, b in zip(question, vector, strict=True)) for vector in vectors]
print(texts[scores.index(max(scores))])
