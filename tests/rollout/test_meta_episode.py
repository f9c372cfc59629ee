import asyncio
import itertools
import json

import pytest

from mage_jax import IllegalAction, Outcome
from mage_jax.learning.batches import make_example
from mage_jax.models.spec import tiny_chat
from mage_jax.rollout.contestants import NOBODY, CurrentPolicy
from mage_jax.rollout.records import Recollection
from mage_jax.tokens.codec import Codec
from mage_jax.tokens.requests import given_response
from mage_jax.tracking import play_metrics
from tests.rollout.scripts import (
    JACK_KING,
    KING_JACK,
    QUEEN_JACK,
    QUEEN_KING,
    THINKING,
    asks_for_note,
    bettor,
    dice,
    in_turn,
    matchup,
    options_of,
    play,
    recording,
    say,
    text_of,
)
from tests.rollout.toys import Ladder

RIVAL = CurrentPolicy("rival")
BET, PASS = "<action>bet</action>", "<action>pass</action>"
either_form = pytest.mark.parametrize("constrained", [True, False], ids=["constrained", "free"])


def shape(meta):
    return [(turn.kind, turn.episode) for turn in meta.turns]


def prompts(meta):
    return [text_of(turn) for turn in meta.turns]


def climb(*replies, starts=(0,), **rollout):
    return play(matchup(NOBODY, starts), in_turn(*replies), Ladder(), **rollout)


@either_form
@pytest.mark.parametrize(
    ("memory", "history", "notes"),
    [
        ("both", True, True),
        ("history", True, False),
        ("reflection", False, True),
        ("none", False, False),
    ],
)
def test_the_memory_mode_decides_what_a_later_episode_sees(constrained, memory, history, notes):
    starts = (KING_JACK, JACK_KING, QUEEN_JACK)
    meta = play(matchup(starts=starts), memory=memory, constrained=constrained)
    turns = [("play", 1), ("reflect", 2), ("play", 2), ("reflect", 3), ("play", 3)]
    assert shape(meta) == (turns if notes else turns[::2])
    assert [outcome.score for outcome in meta.outcomes] == [2, -2, 2]
    assert not any(turn.penalty for turn in meta.turns)
    last = prompts(meta)[-1]
    assert "You hold the Queen." in last
    assert [each in last for each in ("You win 2.", "You lose 2.")] == [history] * 2
    assert [each in last for each in ("Your note: n1", "Your note: n2")] == [notes] * 2


def test_without_memory_every_episode_has_the_same_prompt():
    first, *later = prompts(play(matchup(), memory="none"))
    assert later == [first] * 2


def test_a_reflection_sees_its_episode_and_earlier_notes_even_without_history():
    second = prompts(play(matchup(starts=(KING_JACK, JACK_KING, 0)), memory="reflection"))[3]
    assert "You lose 2." in second and "Your note: n1" in second
    assert "You win 2." not in second


def test_no_prompt_depends_on_a_card_that_was_never_shown():
    def folding(deal):
        return play(matchup(starts=(deal, deal)), in_turn("pass", "pass", "x", "pass", "pass"))

    assert ("reflect", 2) in shape(folding(QUEEN_JACK))
    assert folding(QUEEN_JACK).turns == folding(QUEEN_KING).turns


def test_no_prompt_depends_on_who_the_opponent_is():
    one, other = (play(matchup(name, (JACK_KING,) * 3)) for name in ("aggressive", "conservative"))
    assert prompts(one) == prompts(other)


def test_the_anchor_holds_no_memory_and_reflections_share_one():
    anchors = [turn.anchor for turn in play(matchup(starts=(KING_JACK, KING_JACK, 0))).turns]
    assert anchors[0] == anchors[2] != anchors[4]
    assert anchors[1] == anchors[3] not in anchors[::2]


@pytest.mark.parametrize(("stop_on_success", "scores"), [(False, [-2, 2, -2]), (True, [-2, 2])])
def test_stopping_on_success_leaves_no_reflection_behind(stop_on_success, scores):
    pairing = matchup(starts=(JACK_KING, KING_JACK, JACK_KING))
    meta = play(pairing, stop_on_success=stop_on_success)
    assert [outcome.score for outcome in meta.outcomes] == scores
    assert shape(meta)[-1] == ("play", len(scores))


@pytest.mark.parametrize("redeal", [True, False])
def test_the_agent_is_told_when_the_start_is_replayed(redeal):
    assert ("same start" in prompts(play(matchup(), redeal=redeal))[0]) != redeal


def test_a_turn_is_paid_the_change_in_reward():
    meta = climb("up", "wait", "up two", "x", "up two", starts=(1, 0))
    assert [turn.reward for turn in meta.turns] == [10, 0, 20, 0, 20]
    assert meta.outcomes == (Outcome(30, 3, True), Outcome(20, 2, True))


def test_a_reward_that_follows_the_opponents_move_goes_to_the_agents_last_turn():
    replies = in_turn("bet", "x", "pass", "bet")
    meta = play(matchup(starts=(KING_JACK, JACK_KING)), replies)
    assert [turn.reward for turn in meta.turns] == [10, 0, 0, -10]


def test_the_same_reward_twice_is_paid_twice():
    assert [turn.reward for turn in play(matchup(), memory="none").turns] == [10, 10, 10]


def test_the_second_seat_is_paid_its_own_reward():
    meta = play(matchup(starts=(KING_JACK,), seat=1))
    assert [turn.reward for turn in meta.turns] == [-10]
    assert "You hold the Jack.\nThey bet." in prompts(meta)[0]


def test_an_action_that_begins_another_is_told_apart():
    assert [climb(action, *["wait"] * 3).outcomes[0].score for action in ("up", "up two")] == [1, 2]


@pytest.mark.parametrize("reply", ["up", "<action>jump</action>", "<think><action>up</action>"])
def test_an_unusable_action_costs_a_turn_and_the_penalty_and_changes_nothing(reply):
    up = "<action> U P </action>"
    meta = climb(reply, up, up, constrained=False, invalid_penalty=0.7)
    assert [(turn.invalid, turn.penalty, turn.reward) for turn in meta.turns] == [
        (True, 0.7, 0),
        (False, 0, 10),
        (False, 0, 10),
    ]
    assert meta.turns[0].anchor == meta.turns[1].anchor
    assert ["no legal action" in prompt for prompt in prompts(meta)] == [False, True, False]


def test_a_task_that_runs_out_of_turns_keeps_what_it_earned():
    replies = [
        "<action>up</action>",
        "?",
        "?",
        "?",
        "<remark>x</remark>",
        "<action>up two</action>",
    ]
    meta = climb(*replies, starts=(0, 0), constrained=False)
    assert meta.outcomes == (Outcome(10, 1, False), Outcome(20, 2, True))
    assert "no legal action" not in prompts(meta)[-1]


@pytest.mark.parametrize("seat", [0, 1])
def test_stalling_forfeits_at_the_worst_payoff(seat):
    meta = play(matchup(starts=(KING_JACK,), seat=seat), lambda _: say("hm"), constrained=False)
    assert meta.outcomes == (Outcome(-10, -2, False),)
    assert [turn.reward for turn in meta.turns] == [0] * 5 + [-10]


@pytest.mark.parametrize(("staller", "who"), [("agent", "You"), (RIVAL.name, "They")])
def test_a_forfeit_is_remembered(staller, who):
    def sampler(request):
        return say("hm" if request.policy == staller else PASS)

    meta = play(matchup(RIVAL, (KING_JACK,) * 2), sampler, constrained=False, memory="history")
    assert f"{who} run out of turns and lose.\nEpisode 2:" in prompts(meta)[-1]


def test_a_legal_move_on_the_last_turn_is_no_forfeit():
    meta = play(matchup(starts=(KING_JACK,)), in_turn(*["hm"] * 5, BET), constrained=False)
    assert meta.outcomes == (Outcome(10, 2, True),)


def test_an_opponent_that_stalls_forfeits_to_the_agent():
    def sampler(request):
        return say(PASS if request.policy == "agent" else "hm")

    meta = play(matchup(RIVAL, (JACK_KING,)), sampler, constrained=False)
    assert meta.outcomes == (Outcome(10, 2, True),)
    assert [(turn.reward, turn.penalty) for turn in meta.turns] == [(10, 0)]


def test_a_forfeit_before_the_agent_has_moved_is_paid_to_no_earlier_turn():
    rival = in_turn(BET, *["hm"] * 6)

    def sampler(request):
        return (bettor if request.policy == "agent" else rival)(request)

    meta = play(matchup(RIVAL, (KING_JACK,) * 2, 1), sampler, constrained=False, memory="history")
    assert [outcome.score for outcome in meta.outcomes] == [-2, 2]
    assert [turn.reward for turn in meta.turns] == [-10]


def test_a_reflection_without_a_remark_stores_an_empty_note_and_is_penalised():
    meta = play(matchup(starts=(0, 0)), in_turn(BET, "They call.", BET), constrained=False)
    assert (meta.turns[1].invalid, meta.turns[1].penalty) == (True, 0.5)
    assert meta.notes[0] == ""
    assert "They call." not in prompts(meta)[2]


def test_a_note_is_cut_to_its_limit():
    replies = in_turn(BET, "<remark>abcdefgh</remark>", BET)
    meta = play(matchup(starts=(0, 0)), replies, constrained=False, note_characters=3)
    assert "Your note: abc\n" in prompts(meta)[2]


@pytest.mark.parametrize(("tokens", "penalty"), [(21, 0), (40, 0), (41, 0.05), (60, 1), (80, 2)])
def test_the_length_penalty_rises_from_half_of_the_limit(tokens, penalty):
    replies = in_turn(BET.rjust(tokens - 1))
    rollout = {"constrained": False, "response_tokens": 80, "length_penalty": 2.0}
    (turn,) = play(matchup(starts=(0,)), replies, **rollout).turns
    assert turn.penalty == pytest.approx(penalty) and not turn.cut_off


def test_a_response_cut_off_in_its_reasoning_carries_both_penalties():
    replies = in_turn(say(f"<think>{BET}".ljust(80), stop=False), BET)
    rollout = {"constrained": False, "response_tokens": 80, "length_penalty": 2.0}
    turn = play(matchup(starts=(0,)), replies, **rollout).turns[0]
    assert (turn.cut_off, turn.invalid, turn.penalty) == (True, True, 2.5)


def test_nothing_constrained_is_penalised():
    meta = play(matchup(), response_tokens=5, note_tokens=2, length_penalty=2.0)
    assert [(len(turn.response.tokens), turn.penalty) for turn in meta.turns[:2]] == [
        (4, 0),
        (2, 0),
    ]


@pytest.mark.parametrize(("note", "penalty"), [("a", 3), ("", 0)])
@pytest.mark.parametrize("constrained", [True, False])
def test_only_a_note_that_says_something_is_charged_for(note, penalty, constrained):
    replies = ("bet", note) if constrained else (BET, f"<remark>{note}</remark>")
    two = matchup(starts=(KING_JACK,) * 2)
    meta = play(two, in_turn(*replies, replies[0]), constrained=constrained, note_penalty=3.0)
    assert [turn.penalty for turn in meta.turns] == [0, penalty, 0]


def test_reasoning_that_the_template_opens_must_be_closed():
    replies = in_turn(f"Perhaps {PASS}", f"Perhaps {PASS}</think>{BET}")
    meta = play(matchup(starts=(KING_JACK,)), replies, codec=THINKING, constrained=False)
    assert [(turn.invalid, turn.reward) for turn in meta.turns] == [(True, 0), (False, 10)]


def test_each_turn_trains_on_the_ids_it_was_sampled_in_and_old_reasoning_is_gone():
    exchanges = []

    def thinker(request):
        answer = "<remark>x</remark>" if asks_for_note(request) else BET
        exchanges.append((request.prompt, say(f"<think>secret</think>{answer}")))
        return exchanges[-1][1]

    meta = play(matchup(), thinker, constrained=False)
    assert [(turn.prompt, turn.response) for turn in meta.turns] == exchanges
    for turn, (prompt, response) in zip(meta.turns, exchanges, strict=True):
        assert (
            make_example(turn.prompt, turn.response, 1.0).context == (prompt + response.tokens)[:-1]
        )
    assert not any("secret" in prompt for prompt in prompts(meta))


def test_a_word_that_was_sampled_in_pieces_is_trained_in_those_pieces():
    codec = Codec(tiny_chat([], ["hello"]))
    pieces = (*codec.encode("he"), *codec.encode("llo"), *codec.stop_tokens)
    assert len(codec.encode("hello")) == 1
    response = given_response(pieces)
    meta = play(matchup(), lambda request: response, codec=codec, constrained=False)
    assert {turn.response.tokens for turn in meta.turns} == {pieces}


@either_form
def test_prompts_extend_each_other(constrained):
    """All that a later prompt lacks of an earlier one is that one's closing instruction."""
    meta = play(matchup(starts=(0, 2, 4)), constrained=constrained)
    for earlier, later in itertools.pairwise(prompts(meta)):
        lines = earlier.splitlines(keepends=True)[:-1]
        kept = lines if lines[-1].startswith(("You ", "They ")) else lines[:-1]
        assert later.startswith("".join(kept))


def test_a_model_opponent_has_its_own_view_and_memory_and_none_of_its_turns_are_returned():
    asked = []

    def sampler(request):
        asked.append(request)
        if options_of(request):
            return say("bet" if request.policy == "agent" else "pass")
        return say("mine" if request.policy == "agent" else "theirs")

    meta = play(matchup(RIVAL, (KING_JACK,) * 2), sampler, note_tokens=8)
    ours, theirs = ([r for r in asked if r.policy == name] for name in ("agent", "rival"))
    assert [turn.prompt for turn in meta.turns] == [each.prompt for each in ours]
    assert len(ours) == len(theirs) == 3
    for request, seen, unseen in (
        (ours[-1], ("the King.", "mine", "You win 1."), ("the Jack.", "theirs")),
        (theirs[-1], ("the Jack.", "theirs", "You lose 1."), ("the King.", "mine")),
    ):
        assert all(each in text_of(request) for each in seen)
        assert not any(each in text_of(request) for each in unseen)
    assert len({request.seed for request in asked}) == len(asked)


def test_every_request_of_a_group_has_its_own_repeatable_seed():
    def seeds():
        asked = []
        for member in range(8):
            play(matchup(member_seed=member), recording(dice, asked))
        return [request.seed for request in asked]

    assert seeds() == seeds() and len(set(seeds())) == len(seeds())


def test_a_scripted_opponents_draws_are_shared_by_a_group_and_fresh_in_each_episode():
    def scores(**seeds):
        meta = play(matchup("random", (KING_JACK,) * 20, **seeds), memory="none")
        return [outcome.score for outcome in meta.outcomes]

    assert scores(member_seed=1) == scores(member_seed=2) != scores(group_seed=7)
    assert set(scores()) == {1, 2}


def test_a_given_memory_is_shown_and_the_count_of_episodes_goes_on_from_it():
    memory = (Recollection(("They sang.",), "hush"),)
    meta = play(matchup(starts=(KING_JACK,), memory=memory, elapsed=1))
    assert "Episode 1:\nThey sang.\nYour note: hush\nEpisode 2:\n" in prompts(meta)[0]
    assert [(turn.episode, turn.reward) for turn in meta.turns] == [(2, 10)]


@pytest.mark.parametrize("memory", ["history", "reflection", "both", "none"])
def test_a_memory_that_went_through_json_gives_the_same_prompts(memory):
    state = play(matchup(held_out=True), memory=memory).memories[3]
    stored = json.loads(json.dumps(state))
    one, other = (play(matchup(memory=each), memory=memory) for each in (state, stored))
    assert len(state) == 2 and one.turns == other.turns


def test_a_game_may_run_an_event_loop_of_its_own():
    class Asynchronous(Ladder):
        def before_move(self):
            asyncio.run(asyncio.sleep(0))

    assert play(matchup(NOBODY, (0,)), in_turn("up two"), Asynchronous()).outcomes[0].success


def test_the_invalid_turns_of_a_model_in_another_seat_are_counted():
    rival = in_turn("hm", "hm", PASS)

    def sampler(request):
        return (bettor if request.policy == "agent" else rival)(request)

    meta = play(matchup(RIVAL, (KING_JACK,)), sampler, constrained=False)
    metrics = play_metrics([meta], [])
    assert metrics["opponent_invalid_share/rival"] == 2 / 3 and metrics["invalid_share"] == 0


def test_every_episode_is_closed_once():
    game = Ladder()
    play(matchup(NOBODY, (0, 1, 2)), dice, game)
    assert game.closed == 3


@pytest.mark.parametrize(("room", "told"), [(0, True), (-1, False)])
def test_a_games_reason_for_a_refusal_is_told_where_it_fits_and_always_recorded(room, told):
    class Strict(Ladder):
        def before_move(self):
            raise IllegalAction("Bad JSON: {up")

    def turns(limit):
        pairing = matchup(NOBODY, (0,))
        how = {"constrained": False, "prompt_tokens": limit}
        return play(pairing, lambda _: say("<action>up</action>"), Strict(), **how).turns

    first, second, *_ = turns(len(turns(0)[1].prompt) + room)
    assert first.refusal == "Bad JSON: {up" and "Bad JSON" not in text_of(first)
    assert ("used up a turn. Bad JSON: {up\n" in text_of(second)) == told
