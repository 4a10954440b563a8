"""Extracts typed records in this process. It needs no server."""

import os

from pydantic import BaseModel

import endstop


class Person(BaseModel):
    name: str
    age: int


llm = endstop.LLM(os.getenv("ENDSTOP_MODEL", "ibm-granite/granite-4.0-350m"))
for result in llm.generate(["Ada is 36.", "Grace turned 85 today."], schema=Person, max_tokens=24, temperature=0):
    print(result.parsed)
