import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mage_jax.rollout.replies import read_tag, spell_as_listed

seeded = settings(derandomize=True, database=None, deadline=None)
prose = st.text(st.characters(exclude_characters="<"), max_size=12)
TAGS = ["<think>", "</think>", "<action>", "</action>", "<remark>", "</remark>", "<", ">", "</"]


def soup(tags):
    return st.lists(st.sampled_from(tags) | prose, max_size=10).map("".join)


@pytest.mark.parametrize(
    ("response", "action"),
    [
        ("<action>bet</action>", "bet"),
        ("<action>bet</action> No: <action>pass</action>.", "pass"),
        ("< ACTION >\nbet\n</ Action>", "bet"),
        ("<action>bet <action>pass</action>", "pass"),
        ("<action>bet</action><action>pa", "bet"),
        ("<action></action>", ""),
        ("bet", None),
        ("<action>bet", None),
        ("<remark>bet</remark>", None),
    ],
)
def test_the_last_whole_tag_is_read(response, action):
    assert read_tag(response, "action") == action


@pytest.mark.parametrize(
    ("response", "action"),
    [
        ("<think><action>BET</action></think><action> pass </action>", "pass"),
        ("<action>pass</action><think><action>bet</action></think>", "pass"),
        ("<think><action>bet</action></think>", None),
        ("<think>I could <action>bet</action>, or", None),
        ("<action>bet</action><think>or rather", None),
        ("I could <action>bet</action></think>", None),
        ("<action>b<think>?</think>et</action>", None),
    ],
)
def test_a_tag_inside_the_reasoning_is_never_read(response, action):
    assert read_tag(response, "action") == action


@seeded
@given(soup(TAGS), prose, prose)
def test_a_tag_after_the_reasoning_wins_whatever_came_before(before, action, after):
    response = f"<think>{before}</think><action>{action}</action>{after}"
    assert read_tag(response, "action") == action.strip()


@seeded
@given(soup(TAGS), soup(TAGS[2:6]))
def test_a_response_that_ends_inside_its_reasoning_has_no_action(before, reasoning):
    assert read_tag(f"{before}<think>{reasoning}", "action") is None


@seeded
@given(soup(TAGS[2:6]), soup(TAGS[2:6]))
def test_finished_reasoning_changes_nothing(answer, reasoning):
    thought = f"<think>{reasoning}</think>"
    assert read_tag(thought + answer, "action") == read_tag(answer, "action")
    assert read_tag(answer + thought, "action") == read_tag(answer, "action")


@seeded
@given(soup(TAGS))
def test_whatever_is_read_stands_in_the_response_and_holds_no_tag(response):
    action = read_tag(response, "action")
    assert action is None or (action in response and "action>" not in action)


@seeded
@given(st.sampled_from(["bet", "go to desk 1", "(2, 3)"]), st.randoms(use_true_random=False))
def test_case_and_spaces_do_not_matter(action, rng):
    letters = (rng.choice([letter, letter.upper()]) for letter in action if letter != " ")
    written = "".join(letter + rng.choice(["", " ", "\n"]) for letter in letters)
    assert spell_as_listed(written, ["pass", "bet", "go to desk 1", "(2, 3)"]) == action


def test_an_exact_spelling_wins_and_other_text_passes_through():
    assert spell_as_listed("Ab", ["ab", "Ab"]) == "Ab"
    assert spell_as_listed("search[Red Shoes]", ["back"]) == "search[Red Shoes]"
