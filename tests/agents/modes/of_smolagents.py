from smolagents import CodeAgent, LogLevel, OpenAIModel, ToolCallingAgent, tool
from warehouse import count_stock, run


def output(kind, question, **options):
    agent = kind([tool(count_stock)], OpenAIModel("policy"), verbosity_level=LogLevel.OFF, **options)
    return agent.run(question, max_steps=4)


def streaming():
    return output(ToolCallingAgent, "How many screws and washers are in stock?", stream_outputs=True)


def code_agent():
    return output(CodeAgent, "How many rivets are in stock?")


run(globals())
