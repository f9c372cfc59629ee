"""Chat tasks for the tests, and a small run on them. This file is also that run's config file."""

import asyncio
import json
import os
import time

import mage_jax
from mage_jax import ChatTask, Outcome
from mage_jax.config.validation import freeze
from mage_jax.games.chat.task_set import TaskSet
from mage_jax.rollout.chat_episodes import ChatRunner
from mage_jax.rollout.contestants import NOBODY
from mage_jax.rollout.models import drive
from mage_jax.tools import read_tools
from tests.commands import call
from tests.rollout.scripts import CODEC, matchup

DESK = f"--config={__file__}"
WISHES = ("red", "blue")


def get_config():
    config = mage_jax.default_config()
    config.steps = 2
    config.game.name = named("Desk")
    config.model.tiny.update(layers=1, width=32, heads=2)
    config.rollout.update(groups=4, group_size=4, episodes=2, memory="notepad", note_tokens=4)
    config.rollout.update(response_tokens=12, prompt_tokens=244)
    config.warm_start.update(steps=40, batch=8, learning_rate=1e-2)
    config.learner.update(minibatch_turns=0, row_tokens=256, rows_per_device=2)
    config.sampler.update(rows=32, prefill_tokens=128, round_tokens=4)
    config.eval.tasks = 8
    config.transcripts.every = 1
    return config


def named(task):
    return f"tests.chat.desk:{task}"


def train(workdir, *fields):
    return call("train", DESK, f"--workdir={workdir}", *(f"--config.{each}" for each in fields))


def play(task, sampler, episodes=2, held_out=False, group=0, codec=CODEC, **rollout):
    """One meta-episode of `task`, with a script in place of the model."""
    settings = freeze({"rollout": {"memory": "history"} | rollout})
    runner = ChatRunner(TaskSet(task), settings, codec)
    pairing = matchup(NOBODY, range(episodes), task=group, held_out=held_out)
    return drive(runner.play(pairing), sampler)


def calling(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def red():
    """Red."""
    return "red"


def blue():
    """Blue."""
    return "blue"


SCHEMAS = [json.loads(tool.schema) for tool in read_tools([red, blue])]


class Desk(ChatTask):
    """Each customer asks twice for the tool that they like."""

    data = tuple(
        {"customer": number, "text": f"I like {WISHES[number % 2]}.", "wish": WISHES[number % 2]}
        for number in range(40)
        for _ in range(2)
    )
    group_by = "customer"
    max_turns = 2

    async def run(self, chat, row):
        messages = [{"role": "user", "content": row["text"]}]
        await self.converse(chat, messages)
        used = [message["content"] for message in messages if message["role"] == "tool"]
        right = used[:1] == [row["wish"]]
        return Outcome(right, right, right, f"It was {row['wish']}.", {"calls": len(used)})

    async def converse(self, chat, messages):
        await chat.run(messages, [red, blue])


class ThroughClient(Desk):
    """The same, as an agent would be written that knows only OpenAI's client."""

    async def converse(self, chat, messages):
        client = _client().with_options(base_url=chat.base_url, api_key=chat.api_key)
        for _ in range(self.max_turns):
            asked = client.chat.completions.create(model="any", messages=messages, tools=SCHEMAS)
            messages.append((await asked).choices[0].message.model_dump(exclude_none=True))
            for each in messages[-1].get("tool_calls", ()):
                result = each["function"]["name"]
                messages.append({"role": "tool", "tool_call_id": each["id"], "content": result})
            if messages[-1]["role"] != "tool":
                break


def _client(made=[]):  # noqa: B006
    import openai

    if not made:
        made.append(openai.AsyncOpenAI(base_url="http://127.0.0.1:1", api_key="none"))
    return made[0]


class AgentsSdk(Desk):
    """Only one of the tools pays."""

    data = tuple({"customer": number, "text": "Help.", "wish": "blue"} for number in range(9))

    async def converse(self, chat, messages):
        import agents

        agents.set_tracing_disabled(True)
        client = _client().with_options(base_url=chat.base_url, api_key=chat.api_key)
        agent = agents.Agent(
            name="desk",
            model=agents.OpenAIChatCompletionsModel("any", client),
            model_settings=agents.ModelSettings(tool_choice="required"),
            tools=[agents.function_tool(red), agents.function_tool(blue)],
            tool_use_behavior="stop_on_first_tool",
        )
        result = await agents.Runner.run(agent, messages[0]["content"])
        messages.append({"role": "tool", "content": result.final_output})


class Smolagents(Desk):
    async def converse(self, chat, messages):
        import smolagents

        model = smolagents.OpenAIModel("any", api_base=chat.base_url, api_key=chat.api_key)
        agent = smolagents.ToolCallingAgent([], model, max_steps=1, verbosity_level=-1)
        answer = await asyncio.to_thread(agent.run, messages[0]["content"])
        messages.append({"role": "tool", "content": str(answer)})


class Sleepy(Desk):
    """Its tools take a second each: one blocks, and one waits."""

    async def converse(self, chat, messages):
        await chat.reply(messages, choices=WISHES)
        if "GAME_MAY_SLEEP" in os.environ:
            await asyncio.to_thread(time.sleep, 1)
            await asyncio.sleep(1)
