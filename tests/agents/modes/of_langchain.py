import langsmith
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from warehouse import QUESTION, Total, count_stock, run

langsmith.configure(enabled=False)


def streamed(model):
    agent = create_agent(model, [count_stock])
    *_, (_, state) = agent.stream({"messages": [QUESTION]}, stream_mode=["messages", "values"])
    return state["messages"][-1].text


def streaming():
    return streamed(ChatOpenAI(model="policy"))


def streaming_responses():
    return streamed(ChatOpenAI(model="policy", use_responses_api=True))


def streaming_anthropic():
    return streamed(ChatAnthropic(model="policy"))


def anthropic():
    agent = create_agent(ChatAnthropic(model="policy"), [count_stock])
    return agent.invoke({"messages": [QUESTION]})["messages"][-1].text


def json_output():
    return ChatOpenAI(model="policy").with_structured_output(Total).invoke("How many hinges?").total


def tool_output():
    agent = create_agent("openai:policy", [count_stock], response_format=Total)
    return agent.invoke({"messages": ["How many clamps?"]})["structured_response"].total


run(globals())
