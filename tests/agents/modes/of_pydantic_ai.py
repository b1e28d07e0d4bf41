import pydantic_ai
from pydantic_ai import Agent, NativeOutput, ToolOutput
from warehouse import QUESTION, Total, count_stock, run

pydantic_ai.BANNER_ENABLED = False


def streamed(model):
    async def ignore(context, events):
        async for _ in events:
            pass

    return Agent(model, tools=[count_stock]).run_sync(QUESTION, event_stream_handler=ignore).output


def streaming():
    return streamed("openai:policy")


def streaming_chat_completions():
    return streamed("openai-chat:policy")


def streaming_anthropic():
    return streamed("anthropic:policy")


def json_output():
    return Agent("openai:policy", output_type=NativeOutput(Total)).run_sync("How many hinges?").output.total


def tool_output():
    agent = Agent("openai:policy", tools=[count_stock], output_type=ToolOutput(Total, name="Total"))
    return agent.run_sync("How many clamps?").output.total


run(globals())
