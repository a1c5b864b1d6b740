"""The same agent in each framework, so that one test covers them all."""

import agents
import openai
import pydantic_ai

from perdure.openai_agents import DurableRunner, as_step, not_a_step
from perdure.pydantic_ai import Durability

MODEL = "gpt-4o"


class PydanticAI:
    Context = pydantic_ai.RunContext

    def __init__(self, *tools, name="agent", instructions=None, **options):
        self.agent = pydantic_ai.Agent(
            f"openai-chat:{MODEL}",
            name=name,
            instructions=instructions,
            tools=tools,
            capabilities=[Durability(**options)],
        )

    @staticmethod
    def tool(fn, approval=False, in_handler=False, **options):
        metadata = {"perdure": options} if options else None
        durable = {"durable": False} if in_handler else {}
        return pydantic_ai.Tool(fn, requires_approval=approval, metadata=metadata, **durable)

    @staticmethod
    def data(ctx):
        return ctx.deps

    async def run(self, prompt, data=None):
        return (await self.agent.run(prompt, deps=data)).output


class OpenAIAgents:
    """On the responses API, with the model given by name."""

    Context = agents.RunContextWrapper

    def __init__(self, *tools, name="agent", instructions=None, **options):
        self.runner = DurableRunner(**options)
        self.agent = agents.Agent(
            name=name,
            model=self.model(),
            instructions=instructions and (lambda ctx, agent: instructions()),
            tools=list(tools),
        )
        # The SDK's own provider would share one connection pool among the tests' event loops.
        self.config = agents.RunConfig(
            model_provider=agents.OpenAIProvider(openai_client=self.client()), tracing_disabled=True
        )

    def client(self):
        return openai.AsyncOpenAI(max_retries=0)

    def model(self):
        return MODEL

    @staticmethod
    def tool(fn, approval=False, in_handler=False, **options):
        tool = agents.function_tool(fn, needs_approval=approval)
        return not_a_step(tool) if in_handler else as_step(**options)(tool) if options else tool

    @staticmethod
    def data(ctx):
        return ctx.context

    async def run(self, prompt, data=None):
        result = await self.runner.run(self.agent, prompt, context=data, run_config=self.config)
        return result.final_output


class OpenAIAgentsChat(OpenAIAgents):
    """On the chat completions API, with the model given as an object."""

    def model(self):
        return agents.OpenAIChatCompletionsModel(MODEL, self.client())


KITS = [PydanticAI, OpenAIAgents, OpenAIAgentsChat]
