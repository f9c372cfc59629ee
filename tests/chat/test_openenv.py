"""`game.name=openenv`, against OpenEnv's own server on loopback."""

import contextlib
import os
import threading

import pytest

from mage_jax import RunError
from mage_jax.games.adapters.openenv import OpenEnvTask
from tests.chat.desk import calling, play, train
from tests.commands import read_lines
from tests.rollout.scripts import in_turn, recording, text_of

os.environ |= {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}
pytestmark = pytest.mark.slow  # OpenEnv takes long to import.


@contextlib.contextmanager
def serving(make, *kinds):
    import uvicorn
    from openenv.core.env_server import create_fastapi_app

    from mage_jax.web.app import listen

    app = create_fastapi_app(make, *kinds, max_concurrent_envs=3)
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
    with listen("127.0.0.1", 0) as socket:
        thread = threading.Thread(target=server.run, args=([socket],), daemon=True)
        thread.start()
        yield f"http://127.0.0.1:{socket.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def parity():
    """It shows a seed, and pays for its parity."""
    core = pytest.importorskip("openenv.core.env_server")

    class Guess(core.Action):
        odd: bool

    class Number(core.Observation):
        number: int = 0

    class Parity(core.Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = core.State()

        def reset(self, seed=None, **_):
            self.number = seed
            return Number(number=seed, metadata={"answer": "secret"})

        def step(self, action, **_):
            return Number(done=True, reward=float(action.odd == self.number % 2))

    with serving(Parity, Guess, Number) as url:
        yield url


@pytest.fixture(scope="module")
def echo():
    core, fastmcp = pytest.importorskip("openenv.core.env_server"), pytest.importorskip("fastmcp")

    class Echo(core.MCPEnvironment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = core.State()

        def __init__(self):
            tools = fastmcp.FastMCP("echo")

            @tools.tool
            def shout(word: str) -> str:
                """Shouts it."""
                return word.upper()

            super().__init__(tools)

        def reset(self, **_):
            return core.Observation()

        def _step_impl(self, action, **_):
            return core.Observation()

    with serving(Echo, core.CallToolAction, core.CallToolObservation) as url:
        yield url


def test_an_action_is_the_tool_step_and_the_servers_reward_is_the_score(parity):
    asked, replies = (
        [],
        in_turn(calling("step", odd=True), "Ok.", calling("step", odd=False), "Ok."),
    )
    meta = play(OpenEnvTask(parity, tasks=10), recording(replies, asked))
    number = meta.outcomes[0].row - 1
    assert [each.score for each in meta.outcomes] == [number % 2, 1 - number % 2]
    assert f'"number": {number}' in text_of(asked[0]) and "secret" not in text_of(asked[0])


def test_a_servers_tools_are_the_agents(echo):
    asked, replies = [], in_turn(calling("shout", word="tea"), "Ok.")
    play(OpenEnvTask(echo), recording(replies, asked), episodes=1)
    assert "Shouts it." in text_of(asked[0]) and "TEA" in text_of(asked[1])


def test_it_trains_with_more_episodes_than_the_server_has_sessions(parity, tmp_path):
    fields = ("game.name=openenv", f"game.options.url={parity}", "game.options.max_turns=1")
    sizes = ("rollout.prompt_tokens=0", "learner.row_tokens=0", "warm_start.steps=25", "steps=3")
    train(tmp_path, *fields, *sizes, "game.options.tasks=10").succeeded()
    rows = read_lines(tmp_path / "metrics.jsonl")
    assert len(rows) == 3 and any(row["total_score"] for row in rows)
    assert all(row["logprob_gap"] < 1e-3 and not row["unfinished_share"] for row in rows)


def test_a_server_that_is_not_there_stops_the_run():
    pytest.importorskip("websockets")
    with pytest.raises(RunError, match=r"OpenEnv server at .* failed"):
        play(OpenEnvTask("http://127.0.0.1:1"), in_turn())
