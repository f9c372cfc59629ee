"""Designs of memory, a writer for another player, and switches, with scripts in place of models."""

import itertools
import json
import re
from pathlib import Path

import pytest
from rich.console import Console

from mage_jax import Memory, UserError, View
from mage_jax.config.settings import PromptSettings
from mage_jax.config.validation import freeze
from mage_jax.credit import assign_credit, turn_returns
from mage_jax.games.cafe import Cafe
from mage_jax.games.episodes import at_once
from mage_jax.learning.learner import make_examples
from mage_jax.population.matchmaking import game_matchups
from mage_jax.population.pool import parse_pool
from mage_jax.rollout.contestants import AGENT, FROZEN, NOBODY, Script
from mage_jax.rollout.memory import Retrieval
from mage_jax.rollout.meta_episode import MetaEpisodeRunner
from mage_jax.rollout.prompts import Prompter, Question
from mage_jax.rollout.records import Stint
from mage_jax.scores.summary import score
from mage_jax.tracking import score_metrics
from tests.rollout.scripts import (
    CODEC,
    KING_JACK,
    KUHN,
    bettor,
    finish,
    in_turn,
    matchup,
    options_of,
    play,
    recording,
    say,
    text_of,
)

CAFE = Cafe()
TOPICS = {
    wish: topic
    for topic, wishes in {
        "drink": "tea coffee milk juice",
        "snack": "cake bread cheese nuts",
    }.items()
    for wish in wishes.split()
}
FOLDER = "table:" + "/".join("0" * 12)
LESSONS = f"{Path(__file__).parents[2]}/examples/memory.py:Lessons"


def wishes_in(text):
    """The latest wish on each topic."""
    return {TOPICS[word]: word for word in re.findall(r"\w+", text) if word in TOPICS}


def waiter(request, kept=2):
    """Serves the latest wish that it reads of, and notes the `kept` latest."""
    text = text_of(request).removeprefix(CAFE.rules)
    if not options_of(request):
        words = [word for word in re.findall(r"\w+", text) if word in TOPICS]
        return say(" ".join(wishes_in(" ".join(words[-1:] if kept == 1 else words)).values()))
    offered = [CODEC.decode(option) for option in options_of(request)]
    return say(wishes_in(text).get(TOPICS[offered[0]], offered[0]))


def visits(episodes=3, sampler=waiter, pairing=None, **rollout):
    pairing = matchup(NOBODY, range(episodes), **pairing or {})
    return play(pairing, sampler, CAFE, **{"memory": "notepad"} | rollout)


def evaluate(sampler=waiter, game=CAFE, pool=(), crossed=False, log=None, **sections):
    defaults = {"rollout": {"memory": "notepad"}, "eval": {"tasks": 400}}
    settings = freeze(defaults | sections)
    runner = MetaEpisodeRunner(game, settings, CODEC)

    def play_all(matchups):
        played = [finish(runner.play(each), sampler) for each in matchups]
        (log if log is not None else []).append(played)
        return played

    return score(play_all, settings, game, AGENT, parse_pool(pool), [], crossed=crossed)


def is_near(row, expected):
    return abs(row.score - expected) <= 4 * row.stderr


def test_the_cafes_yardsticks_are_those_of_enumeration():
    assert CAFE.yardsticks([], 3, True).best_possible == (1 / 4, 5 / 8, 13 / 16)
    for facts, episode in itertools.product((1, 3, 9), (1, 2, 4)):
        orders = list(itertools.product(range(facts), repeat=episode))
        best = sum(1 if each[-1] in each[:-1] else 1 / 4 for each in orders) / len(orders)
        found = Cafe(facts).yardsticks([], episode, True).best_possible[-1]
        assert found == pytest.approx(best)


def test_a_cafe_has_as_many_topics_as_facts_and_each_keeps_its_wish():
    guest, wishes = Cafe(15).with_task(1, False), {}
    for seed in range(300):
        visit = guest.start(seed, False)
        visit.play(visit.view(0).actions[0])
        order, wish = visit.view(0).events
        assert wishes.setdefault(order, wish) == wish
    assert len(wishes) == 15


@pytest.mark.parametrize(
    ("memory", "kept", "scores"),
    [
        ("notepad", 2, (1 / 4, 5 / 8, 13 / 16)),
        ("notepad", 1, (1 / 4, 5 / 8, 5 / 8)),
        ("retrieval", 2, (1 / 4, 5 / 8, 13 / 16)),
        (LESSONS, 1, (1 / 4, 5 / 8, 13 / 16)),
    ],
    ids=["notepad", "forgetful notepad", "retrieval", "own"],
)
def test_each_design_scores_what_it_keeps_and_nothing_with_an_unrelated_memory(
    memory, kept, scores
):
    rows = evaluate(lambda request: waiter(request, kept), rollout={"memory": memory}).rows
    assert all(map(is_near, rows, scores))
    assert all(abs(row.control - 1 / 4) < 4 * row.control_stderr for row in rows[1:])


def test_a_notepads_prompts_stop_growing_and_drop_nothing():
    meta = visits(300)
    lengths = [len(turn.prompt) for turn in meta.turns]
    assert max(lengths) == max(lengths[:40]) and not any(turn.dropped for turn in meta.turns)
    assert all(outcome.success for outcome in meta.outcomes[20:])


def test_a_rewrite_reads_the_old_note_and_its_own_episode_alone():
    meta = visits(4, in_turn("tea", "first", "tea", "second", "tea", "third", "tea"), pairing={})
    prompt = text_of(meta.turns[5])
    assert "Your note: second" in prompt and "first" not in prompt
    assert prompt.count("The guest wanted") == 1
    assert meta.notes == ["first", "second", "third"]


def test_a_rewrite_gets_the_credit_of_the_episodes_that_follow():
    meta = visits(4)
    credit = freeze({"credit": {"objective": "cumulative", "episode_discount": 0.5}}).credit
    rewards = [outcome.reward for outcome in meta.outcomes]
    expected = [sum(r * 0.5**k for k, r in enumerate(rewards[n:])) for n in (1, 2, 3)]
    assert turn_returns(meta, credit)[1::2] == expected and any(expected)


def test_a_note_in_free_text_is_cut_to_its_bound_and_a_reply_without_one_loses_nothing():
    act = "<action>tea</action>"
    replies = in_turn(act, "<remark>abcdefgh</remark>", act, "no tag", act)
    meta = visits(3, replies, constrained=False, note_tokens=5)
    assert [turn.memory for turn in meta.turns[::2]] == ["", *["Your note: abcde"] * 2]
    assert meta.turns[1].cut_off and meta.turns[3].invalid


def test_a_prompt_that_is_too_long_loses_events_and_never_the_notepad():
    prompter = Prompter(CAFE, freeze({"rollout": {"memory": "notepad", "prompt_tokens": 500}}))
    question = Question("reflect", View(tuple(f"Event {n}." for n in range(99)), "", (), ""))
    conversation, dropped = prompter.ask(question, prompter.new_memory("no nuts"), CODEC)
    assert dropped and all(x in conversation.messages[0].text for x in ("no nuts", "Event 98"))


def test_a_rewritten_note_is_charged_for_its_length_and_an_appended_one_is_not():
    def charges(memory):
        replies = in_turn("tea", "abc", "tea", "abcde", "tea")
        meta = visits(3, replies, memory=memory, note_tokens=8, length_penalty=2)
        return [turn.penalty for turn in meta.turns]

    assert charges("notepad") == [0, 0, 0, 1, 0] and not any(charges("reflection"))


def test_a_design_that_does_not_count_episodes_refuses_their_placeholder():
    with pytest.raises(UserError, match=r"prompts.heading holds \{episode\}"):
        visits(prompts=PromptSettings(heading="Day {episode}"))


def test_retrieval_shows_the_likest_episodes_in_order_and_prefers_the_latest():
    memory = Retrieval()
    for word in ("rare", "tea", "cake", "tea", "tea", "cake", "tea", "tea", "cake"):
        at_once(memory.update(View((f"It was {word}.",), "", (), ""), None))

    def shown(query):
        return [number for number, _ in memory.show(View((query,), "", (), ""))]

    assert shown("Tea?") == [4, 5, 7, 8]
    assert shown("Rare cake") == [1, 3, 6, 9]
    assert shown("") == [6, 7, 8, 9]


class Twice(Memory):
    def __init__(self):
        self.state = {"said": []}

    def show(self, view):
        return self.state["said"]

    async def update(self, view, ask):
        self.state["said"] += [await ask("One {brace}?"), await ask("Two?")]


class Unstorable(Twice):
    async def update(self, view, ask):
        self.state = {1, 2}


class Raising(Twice):
    def show(self, view):
        return self.state["unsaid"]


class Numbers(Twice):
    def show(self, view):
        return [1]


class Blocking(Twice):
    def update(self, view, ask):
        pass


def own(name):
    return f"{__file__}:{name}"


def test_a_users_design_may_ask_twice_and_both_turns_are_trained():
    asked, replies = [], in_turn("tea", "a", "b", "tea", "c", "d", "tea")
    meta = visits(3, recording(replies, asked), {"held_out": True}, memory=own("Twice"))
    assert meta.memories == {2: {"said": ["a", "b"]}, 3: {"said": ["a", "b", "c", "d"]}}
    assert "One {brace}?" in text_of(asked[1]) and "a\nb\nc\nd\n" in text_of(asked[-1])
    assert len({request.seed for request in asked}) == 7
    assert len(make_examples([meta], assign_credit([meta], freeze({}).credit), True, 0)) == 7


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (own("Unstorable"), "JSON cannot hold"),
        (own("Raising"), "failed.*KeyError"),
        (own("Numbers"), "must show texts"),
        (own("Blocking"), "async def update"),
        (own("waiter"), "no subclass of mage_jax.Memory"),
        ("notpad", "Did you mean 'notepad'"),
    ],
    ids=lambda each: each[-12:],
)
def test_a_faulty_design_is_named(name, message):
    with pytest.raises(UserError, match=message):
        visits(memory=name)


@pytest.mark.parametrize("memory", ["notepad", "retrieval", LESSONS], ids=lambda each: each[-7:])
def test_a_state_that_went_through_json_goes_on_as_it_would_have(memory):
    whole = visits(8, pairing={"held_out": True}, memory=memory)
    state = json.loads(json.dumps(whole.memories[7]))
    rest = play(
        matchup(NOBODY, (6, 7), memory=state, elapsed=6, held_out=True), waiter, CAFE, memory=memory
    )
    assert rest.turns == whole.turns[-len(rest.turns) :]


def test_another_player_acts_and_only_the_notes_are_learned():
    asked = []
    meta = visits(3, recording(waiter, asked), {"player": FROZEN})
    assert [request.policy for request in asked] == ["frozen", "agent"] * 2 + ["frozen"]
    examples = make_examples([meta], assign_credit([meta], freeze({}).credit), True, 0)
    notes = meta.turns[1::2]
    assert [
        each.context[: len(note.prompt)] for each, note in zip(examples, notes, strict=True)
    ] == [note.prompt for note in notes]


def test_crossing_tells_a_better_writer_from_a_better_reader():
    def sampler(request):
        return waiter(request, kept=2 if request.policy == "agent" else 1)

    evaluation = evaluate(sampler, crossed=True)
    last = {(each.writer, each.reader): each.scores[-1] for each in evaluation.crossed}
    assert last["trained", "trained"].score == evaluation.rows[2].score
    for (writer, _), row in last.items():
        assert is_near(row, 13 / 16 if writer == "trained" else 5 / 8)
    assert len(evaluation.to_json()["crossed"]) == 4 and "starting, trained" in shown(evaluation)


def shown(evaluation):
    console = Console(width=80, record=True, quiet=True)
    with console.capture() as capture:
        console.quiet = False
        console.print(evaluation)
    return capture.get()


def test_the_score_falls_to_chance_at_a_switch_and_recovers():
    evaluation = evaluate(population={"switch_every": 4}, eval={"tasks": 200, "episodes": 12})
    best = CAFE.yardsticks([], 4, True).best_possible
    assert len(evaluation.since_switch) == 4 and all(map(is_near, evaluation.since_switch, best))
    assert is_near(evaluation.rows[8], 1 / 4) and evaluation.yardsticks is None
    assert "Since the last switch" in shown(evaluation)


def test_a_switch_seats_another_opponent_unannounced_and_scores_go_to_whoever_played():
    switches = (Stint(2, (Script(FOLDER),), 0),)
    pairing = matchup(starts=(KING_JACK,) * 4, switches=switches)
    settings = freeze({"population": {"switch_every": 2}})
    meta = finish(MetaEpisodeRunner(KUHN, settings, CODEC).play(pairing), bettor)
    assert [outcome.score for outcome in meta.outcomes] == [2, 2, 1, 1]
    metrics = score_metrics([meta])
    assert (metrics["opponent/always_bet"], metrics[f"opponent/{FOLDER}"]) == (2, 1)
    assert "stays the same" not in text_of(meta.turns[0])


def test_the_members_of_a_group_meet_the_same_switches_and_a_fixed_start_changes_with_them():
    rollout = {"episodes": 5, "redeal": False, "groups": 40, "group_size": 2}
    settings = freeze({"population": {"switch_every": 2}, "rollout": rollout})
    matchups = game_matchups(settings, parse_pool(["always_bet", FOLDER]), 2, 1)
    for one, other in zip(matchups[::2], matchups[1::2], strict=True):
        a, b, c = dict.fromkeys(one.starts)
        assert one.switches == other.switches and one.starts == (a, a, b, b, c)
        assert [stint.first for stint in one.switches] == [2, 4]
    assert len({each.all_opponents for each in matchups}) == 8


def test_under_switches_an_opponents_own_rows_keep_that_opponent():
    log, pool = [], ("always_bet", FOLDER)
    sections = {"population": {"switch_every": 1}, "eval": {"tasks": 8}}
    evaluation = evaluate(bettor, KUHN, pool, log=log, rollout={"memory": "history"}, **sections)
    assert {row.score for row in evaluation.rows if row.opponent == FOLDER} == {1}
    assert any(len(set(meta.matchup.all_opponents)) == 2 for meta in log[0])
    assert all(row.gain == 0 for row in evaluation.rows if row.episode > 1)
