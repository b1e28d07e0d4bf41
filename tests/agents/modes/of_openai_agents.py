import asyncio

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI
from warehouse import QUESTION, Total, count_stock, run

set_tracing_disabled(True)


def clerk(model="policy", **options):
    return Agent(name="Clerk", model=model, tools=[function_tool(count_stock)], **options)


def streamed(agent):
    async def stream():
        result = Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return loop.run_until_complete(stream())


def output(agent, question, **options):
    return loop.run_until_complete(Runner.run(agent, question, **options)).final_output


def streaming():
    return streamed(clerk())


def streaming_chat_completions():
    return streamed(clerk(OpenAIChatCompletionsModel("policy", AsyncOpenAI())))


def previous_response_id():
    return output(clerk(), QUESTION, auto_previous_response_id=True)


def json_output():
    return output(clerk(output_type=Total), "How many hinges?").total


def handoff():
    manager = Agent(name="Manager", model="policy", instructions="You sign every invoice.")
    return output(clerk(handoffs=[manager]), "I want a refund.")


loop = asyncio.new_event_loop()
run(globals())
