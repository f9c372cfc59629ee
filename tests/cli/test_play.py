import io
import re

import pytest

from mage_jax.games.kuhn import Kuhn
from mage_jax.sampling.scheduler import Scheduler
from mage_jax.tokens.codec import Codec
from mage_jax.tokens.requests import given_response
from mage_jax.workdir.layout import Workdir
from tests.commands import call, train
from tests.rollout import toys

REFLECTION = "The agent's reflection"
ROOMY = tuple(
    f"--config.{flag}"
    for flag in ("rollout.prompt_tokens=999", "rollout.response_tokens=64", "learner.row_tokens=0")
)
LADDER = (f"--config.game.name={toys.__file__}:Ladder", "--config.population.opponents=")


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("play")
    train(workdir, "steps=1").succeeded()
    return workdir


@pytest.fixture
def play(workdir, monkeypatch):
    def play(*flags, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return call("play", f"--workdir={workdir}", "--seed=3", *flags)

    return play


@pytest.fixture
def dictate(workdir, monkeypatch):
    """Has the agent write these responses in turn, and returns the flags for free text."""
    codec = Codec(Workdir(workdir).read_spec().chat)

    def dictate(*texts):
        responses = (given_response((*codec.encode(text), *codec.stop_tokens)) for text in texts)
        monkeypatch.setattr(Scheduler, "complete", lambda *_: [next(responses)])
        return ("--config.rollout.constrained=false", *ROOMY)

    return dictate


def episodes(result):
    return re.split(r"Episode \d+ of \d+\n", result.succeeded().stdout)[1:]


def scores(result):
    return [float(score) for score in re.findall(r"The agent scores (\S+)\.", result.stdout)]


@pytest.mark.parametrize("seat", [0, 1])
def test_a_person_who_always_bets_fares_as_the_script_that_does(play, seat):
    flags = (f"--seat={seat}", "--episodes=6")
    person, script = play(*flags, typed="bet\n" * 6), play(*flags, "--opponent=always_bet")
    assert scores(person) == scores(script) and len(scores(person)) == 6
    assert f"In all: {sum(scores(person)):+g}." in person.stdout
    assert Kuhn.rules in person.stdout and "Your move" not in script.stdout
    for text, watched, score in zip(
        episodes(person), episodes(script), scores(person), strict=True
    ):
        own, agents = (re.findall(r"(?m)^You hold the (\w+)", each) for each in (text, watched))
        assert len(own) == 1 and own != agents
        assert f"You {'lose' if score > 0 else 'win'} {abs(score):g}." in text
        assert ("They" in text.partition("Your move")[0]) == (seat == 1)


def test_a_person_reads_the_agent_only_once_the_episode_is_over(play, dictate):
    move, note = "SECRET <action>bet</action>", "<remark>PLAN</remark>"
    first, second = episodes(play("--seat=1", *dictate(move, note, move), typed="pass\npass\n"))
    assert first.index("You lose 1.") < first.index("SECRET") and "PLAN" not in first
    assert second.index("You lose 1.") < second.index("PLAN") < second.index("SECRET")


def test_a_watcher_reads_the_reflection_first(play):
    first, second = episodes(play("--opponent=mirror"))
    assert REFLECTION not in first and second.startswith(REFLECTION)


def test_typos_cost_nothing(play):
    clean, clumsy = play(typed="bet\nbet\n"), play(typed="bte\n\n[/red]\n" * 3 + " BET \nBet\n")
    assert clumsy.stdout.count("is not among your actions") == 9 and "'[/red]'" in clumsy.stdout
    assert scores(clumsy) == scores(clean) and len(scores(clean)) == 2


@pytest.mark.parametrize("typed", ["bet\n", "bet\nQuit\nbet\n"])
def test_leaving_sums_up_what_was_played(play, typed):
    result = play(typed=typed).succeeded()
    assert len(scores(result)) == 1 and "In all" in result.stdout and result.stderr == ""


def test_control_c_ends_without_a_traceback(play, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("builtins.input", interrupt)
    result = play()
    assert (result.status, result.stderr) == (130, "") and "--seed=3" in result.stdout


def test_the_printed_seed_repeats_a_game(workdir):
    flags = ("play", f"--workdir={workdir}", "--opponent=random", "--episodes=8")
    first = call(*flags).succeeded().stdout
    seed = int(re.search(r"--seed=(\d+)", first)[1])
    assert call(*flags, f"--seed={seed}").stdout == first


def test_a_one_seat_game_is_watched_with_its_invalid_turns(play, dictate):
    flags = dictate("Hmm [bold]", *["<action>wait</action>"] * 3)
    (text,) = episodes(play(*LADDER, *flags, "--episodes=1"))
    assert text.index("You are at 0.") < text.index("with no legal action: Hmm [bold]")
    assert text.index("Move 3 was wait.") < text.index("The turns ran out.")


def test_a_model_cannot_send_escape_codes_to_the_terminal(play, monkeypatch):
    monkeypatch.setattr(Codec, "decode", lambda *_: "\x1b[2Jwiped")
    output = play("--opponent=random").succeeded().stdout
    assert "[2Jwiped" in output and "\x1b" not in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--opponent=agressive"], "aggressive"),
        (["--opponent=snapshots"], "snapshot:STEP"),
        (["--opponent=snapshot:9"], "is missing"),
        (["--episodes=0"], "from 1 to 100"),
        (["--seat=2"], "from 0 to 1"),
        ([*LADDER, *ROOMY, "--seat=1"], "has one seat"),
    ],
)
def test_a_mistake_is_refused(play, flags, message):
    assert message in play(*flags).refusal()
