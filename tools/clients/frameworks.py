"""One client calls a tool and uses its result, given only a URL, a key and a model's name. `check.py` runs this.

Each function imports its own client, since some take seconds to load.
"""

import asyncio
import json
import os
import sys

CLIENT, URL, MODEL = sys.argv[1:]
KEY = os.environ["FOREDRAFT_API_KEY"]
QUESTION = "How warm is it in Oslo? Use the weather tool, then answer in one short sentence."
ASKED = {"role": "user", "content": QUESTION}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Gets a city's temperature.", "parameters": CITY}

cities: list[str] = []


def weather(city: str) -> str:
    """Gets a city's temperature."""
    cities.append(city)
    return "17 degrees"


def chat_loop(complete) -> str:
    options = {"tools": [{"type": "function", "function": FUNCTION}]}
    message = complete(messages=[ASKED], **options).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": weather(**json.loads(call.function.arguments))}
        for call in message.tool_calls or ()
    ]
    return complete(messages=[ASKED, message, *results], **options).choices[0].message.content


def openai_chat() -> str:
    from openai import OpenAI

    client = OpenAI(base_url=f"{URL}/v1", api_key=KEY)
    return chat_loop(lambda **options: client.chat.completions.create(model=MODEL, **options))


def openai_responses() -> str:
    from openai import OpenAI

    client = OpenAI(base_url=f"{URL}/v1", api_key=KEY)
    options = {"model": MODEL, "tools": [{"type": "function", **FUNCTION}]}
    with client.responses.stream(input=QUESTION, **options) as stream:
        first = stream.get_final_response()
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": weather(**json.loads(item.arguments))}
        for item in first.output
        if item.type == "function_call"
    ]
    return client.responses.create(previous_response_id=first.id, input=results, **options).output_text


def anthropic() -> str:
    from anthropic import Anthropic, beta_tool

    client = Anthropic(base_url=URL, api_key=KEY)
    runner = client.beta.messages.tool_runner(
        model=MODEL, max_tokens=1024, messages=[ASKED], tools=[beta_tool(weather)], stream=True, max_iterations=4
    )
    return "".join(block.text for block in runner.until_done().content if block.type == "text")


def ollama() -> str:
    from ollama import Client

    client = Client(URL, headers={"Authorization": f"Bearer {KEY}"})
    message = client.chat(MODEL, [ASKED], tools=[weather]).message
    results = [
        {"role": "tool", "tool_name": "weather", "content": weather(**call.function.arguments)}
        for call in message.tool_calls or ()
    ]
    lines = client.chat(MODEL, [ASKED, message, *results], tools=[weather], stream=True)
    return "".join(line.message.content for line in lines)


def openai_agents() -> str:
    from agents import Agent, OpenAIResponsesModel, Runner, function_tool
    from openai import AsyncOpenAI

    async def streamed() -> str:
        model = OpenAIResponsesModel(MODEL, AsyncOpenAI(base_url=f"{URL}/v1", api_key=KEY))
        result = Runner.run_streamed(Agent(name="Helper", model=model, tools=[function_tool(weather)]), QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return asyncio.run(streamed())


def pydantic_ai() -> str:
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIResponsesModel(MODEL, provider=OpenAIProvider(base_url=f"{URL}/v1", api_key=KEY))
    return Agent(model, tools=[weather]).run_sync(QUESTION).output


def langchain_loop(model) -> str:
    from langchain.agents import create_agent

    *_, (_, state) = create_agent(model, [weather]).stream({"messages": [ASKED]}, stream_mode=["messages", "values"])
    return state["messages"][-1].text


def langchain_openai() -> str:
    from langchain_openai import ChatOpenAI

    return langchain_loop(ChatOpenAI(model=MODEL, base_url=f"{URL}/v1", api_key=KEY))


def langchain_anthropic() -> str:
    from langchain_anthropic import ChatAnthropic

    return langchain_loop(ChatAnthropic(model=MODEL, base_url=URL, api_key=KEY))


def langchain_ollama() -> str:
    from langchain_ollama import ChatOllama

    headers = {"Authorization": f"Bearer {KEY}"}
    return langchain_loop(ChatOllama(model=MODEL, base_url=URL, client_kwargs={"headers": headers}))


def litellm() -> str:
    import litellm

    litellm.telemetry = False
    address = {"model": f"openai/{MODEL}", "api_base": f"{URL}/v1", "api_key": KEY}
    return chat_loop(lambda **options: litellm.completion(**address, **options))


if __name__ == "__main__":
    reply = globals()[CLIENT.replace("-", "_")]()
    print(reply)
    if not any("Oslo" in city for city in cities):
        sys.exit(f"the tool was not called for Oslo, but for {cities}")
    if "17" not in reply:
        sys.exit("the reply does not use the tool's result")
