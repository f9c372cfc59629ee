"""Times `mage-jax serve` against its own sampler, and against `transformers serve`.

python -m benchmarks.serving --pytorch="$(command -v python)"
"""

import argparse
import asyncio
import contextlib
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence

import openai

import mage_jax
from benchmarks.compare import MODEL
from mage_jax.devices.machine import keep_freed_memory
from mage_jax.messages import Conversation
from mage_jax.session.run import open_run
from mage_jax.session.session import open_session
from mage_jax.tokens.requests import Free, Request

CLIENTS, NEW_TOKENS = 32, 48
_WORDS = "lamp river baker storm violin market garden sailor winter castle rabbit letter".split()  # noqa: SIM905
_STARTING_SECONDS = 600


def prompts(seed: int) -> list[str]:
    """They share only the template's own opening, and none is answered within the limit."""
    rng = random.Random(seed)
    openings = (", ".join(rng.sample(_WORDS, 6)) for _ in range(CLIENTS))
    return [f"{each}. Write a long story that uses all of these words." for each in openings]


def make_run(folder: str) -> None:
    """An untrained run, with the sampler's rows for so many clients."""
    config = mage_jax.default_config()
    config.update(steps=0)
    config.model.update(source=MODEL, lora_rank=8)
    config.rollout.update(memory="notepad", constrained=False)
    config.rollout.update(prompt_tokens=208, response_tokens=NEW_TOKENS)
    config.sampler.rows = CLIENTS
    with open_run(open_session(config, folder, "train")):
        pass


def time_batch(folder: str, rounds: int) -> dict[str, float]:
    session = open_session(None, folder, "serve")
    policies = {"agent": session.weights.policy(session.read_trained()[0])}
    scheduler, rates = session.make_sampler().serving(policies, session.eval_options), []
    for seed in range(rounds):
        encoded = (session.codec.encode_prompt(Conversation.asking(p)) for p in prompts(seed))
        requests = [Request(each.tokens, "agent", 0, (Free(NEW_TOKENS),)) for each in encoded]
        started = time.perf_counter()
        tokens = sum(len(each.tokens) for each in scheduler.complete(requests))
        rates.append(tokens / (time.perf_counter() - started))
    return {"tokens_per_second": rates[-1]}


async def time_clients(url: str, texts: Sequence[str]) -> dict[str, float]:
    async def ask(text: str) -> tuple[float, int]:
        stream = await client.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": text}],
            max_tokens=NEW_TOKENS,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        )
        first, tokens = 0.0, 0
        async for chunk in stream:
            if not first and chunk.choices and chunk.choices[0].delta.content:
                first = time.perf_counter() - started
            tokens = chunk.usage.completion_tokens if chunk.usage else tokens
        return first, tokens

    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        started = time.perf_counter()
        firsts, counts = zip(*await asyncio.gather(*map(ask, texts)), strict=True)
    return {
        "tokens_per_second": sum(counts) / (time.perf_counter() - started),
        "median_seconds_to_first_token": statistics.median(firsts),
    }


@contextlib.contextmanager
def running(*command: str) -> Iterator[int]:
    """Starts a server on a free port of loopback, and gives that port once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*command, "--host=127.0.0.1", f"--port={port}"], stdout=2) as process:
        try:
            deadline = time.monotonic() + _STARTING_SECONDS
            while not _listens(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{' '.join(command)} did not start.")
                time.sleep(0.5)
            yield port
        finally:
            process.kill()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pytorch", metavar="PYTHON", help="an interpreter with the peer")
    parser.add_argument("--rounds", type=int, default=3, help="the last is timed (3)")
    flags = parser.parse_args()
    keep_freed_memory()

    def report(side: str, figures: dict[str, float]) -> None:
        print(side, json.dumps(figures), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        make_run(folder)
        report("The sampler, as a batch:", time_batch(folder, flags.rounds))
        with running(sys.executable, "-m", "mage_jax", "serve", f"--workdir={folder}") as port:
            for seed in range(flags.rounds):
                url = f"http://127.0.0.1:{port}/users/{seed}/v1"
                figures = asyncio.run(time_clients(url, prompts(seed)))
            report("mage-jax serve:", figures)
    peer = (flags.pytorch, "-m", "transformers.cli.transformers", "serve", MODEL, "--dtype=float32")
    for batching in ([], ["--continuous-batching"]) if flags.pytorch else ():
        with running(*peer, *batching) as port:
            url = f"http://127.0.0.1:{port}/v1"
            asyncio.run(time_clients(url, prompts(0)[:1]))
            figures = asyncio.run(time_clients(url, prompts(flags.rounds - 1)))
            report(" ".join(["transformers serve", *batching]) + ":", figures)


if __name__ == "__main__":
    main()
