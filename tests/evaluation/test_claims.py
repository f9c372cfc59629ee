"""A printed score is what it claims to be, or says why it is not."""

import pytest
from rich.console import Console

from mage_jax.scores.results import Evaluation, ScoreRow
from tests.evaluation.test_scoring import adaptive, by_table, evaluate, printed, rows

NEVER_BETS = "table:0/0/0/0/0/0/0/0/0/0/0/0"


def test_a_sample_whose_scores_all_agree_is_not_called_exact():
    sampled, exact = (evaluate(NEVER_BETS, ["intermediate"], episodes=1, tasks=n) for n in (4, 6))
    assert not rows(sampled)[0].exact and "intermediate 0.000 ± 0.000" in printed(sampled)
    assert rows(exact)[0].exact and rows(exact)[0].score == pytest.approx(-1 / 3)
    assert "intermediate -0.333 ± is one standard error" in printed(exact)


def test_a_sampled_control_beside_an_exact_score_has_its_error():
    evaluation = evaluate(adaptive, tasks=36)
    row = rows(evaluation)[1]
    assert row.exact and not row.control_exact and row.control_stderr > 0
    assert f"memory – {row.control:.3f} ± {row.control_stderr:.3f}" in printed(evaluation)


def test_memory_that_did_not_fit_the_prompt_is_reported_beside_the_score():
    log = []
    roomy = evaluate(by_table, log=log, episodes=2, tasks=4, memory_control=False)
    longest = max(len(turn.prompt) for meta in log[0] for turn in meta.turns)
    tight = evaluate(
        by_table, rollout={"prompt_tokens": longest}, episodes=5, tasks=4, memory_control=False
    )
    shares = [row.memory_dropped_share for row in rows(tight)]
    assert shares[:2] == [0, 0] and shares[-1] == 1
    assert "memory dropped % 100.0 100.0" in printed(tight) and "dropped" not in printed(roomy)


@pytest.mark.parametrize("episodes", [1, 4, 10, 12])
@pytest.mark.parametrize("scale", [1, 1000])
def test_every_digit_is_printed_in_80_columns(episodes, scale):
    scores = [-scale * (0.111 + episode / 100) for episode in range(episodes)]
    made_up = tuple(
        ScoreRow(name, episode, None, 9, score, scale / 8, 0.5, 0.2, 0.3, 0.5, None, None, None)
        for name in ("all", "a/very/long/" * 8 + "path.py:Opponent")
        for episode, score in enumerate(scores, 1)
    )
    console = Console(width=80, color_system=None)
    with console.capture() as capture:
        console.print(Evaluation(made_up, (), None))
    assert "…" not in capture.get()
    assert all(capture.get().count(f"{score:.3f} ± {scale / 8:.3f}") == 2 for score in scores)
