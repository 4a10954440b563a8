"""The task through each Python library, as its own manual would have it. Each function returns the final answer."""

import json
import sys
from typing import Any

from benchmarks.agents import task

_MAX_TURNS = 5
_USER = {"role": "user", "content": task.QUESTION}


def openai_agents(url: str, api: Any = "responses") -> str:
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(AsyncOpenAI(base_url=f"{url}/v1", api_key="unused"), use_for_tracing=False)
    agents.set_default_openai_api(api)
    tools = [agents.function_tool(tool) for tool in task.TOOLS.values()]
    agent = agents.Agent(name="helper", model="model", tools=tools, model_settings=agents.ModelSettings(temperature=0))
    return str(agents.Runner.run_sync(agent, task.QUESTION, max_turns=_MAX_TURNS).final_output)


def openai_agents_chat(url: str) -> str:
    return openai_agents(url, "chat_completions")


def pydantic_ai(url: str) -> str:
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("model", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="unused"))
    agent = Agent(model, tools=list(task.TOOLS.values()), model_settings={"temperature": 0})
    return str(agent.run_sync(task.QUESTION).output)


def litellm(url: str) -> str:
    import litellm

    litellm.telemetry = False
    messages: list[Any] = [_USER]
    tools = [{"type": "function", "function": each} for each in task.FUNCTIONS]
    for _ in range(_MAX_TURNS):
        options = {"api_base": f"{url}/v1", "api_key": "unused", "tools": tools, "temperature": 0}
        messages.append(message := litellm.completion("openai/model", messages, **options).choices[0].message)
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            result = task.TOOLS[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return str(message.content)


def anthropic(url: str) -> str:
    from anthropic import Anthropic, beta_tool

    runner = Anthropic(base_url=url, api_key="unused").beta.messages.tool_runner(
        model="model",
        max_tokens=200,
        messages=[{"role": "user", "content": task.QUESTION}],
        tools=[beta_tool(tool) for tool in task.TOOLS.values()],
        max_iterations=_MAX_TURNS,
        extra_body={"temperature": 0},
    )
    return "".join(block.text for block in runner.until_done().content if block.type == "text")


if __name__ == "__main__":
    clients = {each.__name__: each for each in (openai_agents, openai_agents_chat, pydantic_ai, litellm, anthropic)}
    answer = clients[sys.argv[1]](sys.argv[2])
    print(json.dumps({"calls": task.calls, "answer": answer}))
