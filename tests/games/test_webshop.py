import dataclasses
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mage_jax.errors import UserError
from mage_jax.games.checks import check_game
from mage_jax.games.protocol import IllegalAction, Outcome
from mage_jax.games.webshop import catalogue, pages
from mage_jax.games.webshop.catalogue import read_catalogue
from mage_jax.games.webshop.game import Goal, WebShop, goals_of, score_purchase
from tests.games.real_data import needs_extra, real_data

pytestmark = needs_extra("webshop", "rapidfuzz", "Stemmer")

SAMPLE = Path(__file__).parent / "fixtures" / "webshop"
PRODUCTS, NOTES = "items_shuffle_5.json", "items_ins_v2_5.json"
MUG, TRAVEL_MUG, LAMP, SOFA, SOAP = read_catalogue(str(SAMPLE))
BLUE_MUG = Goal(MUG, (("color", "light blue"), ("size", "8 oz")), price_cap=40)
WIN = Outcome(reward=10, score=1, success=True)


@pytest.fixture(scope="module")
def shop():
    return WebShop(str(SAMPLE))


@pytest.fixture(scope="module")
def real_shop():
    return WebShop(str(real_data("webshop")))


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "shop")


def every_goal(game):
    return [
        (seed, side, goal) for side in (False, True) for seed, goal in enumerate(game.goals(side))
    ]


def start_mug(game):
    return next(
        game.start(seed, side)
        for seed, side, goal in every_goal(game)
        if goal.options == BLUE_MUG.options
    )


def buy(episode, goal):
    """Finds the goal's own product by its title, and buys it with the goal's options."""
    labels = pages.option_labels(goal.product)
    episode.play(f"search[{goal.product.title}]")
    for label in goal.product.asin, *map(labels.get, goal.options), "Buy Now":
        episode.play(f"click[{label}]")
    return episode.outcome(0)


def edit(file, change):
    content = json.loads(file.read_bytes())
    change(content)
    file.write_text(json.dumps(content))


def test_the_catalogue_is_read_as_the_original_reads_it():
    assert MUG.options == (("color", ("light blue", "red | white")), ("size", ("8 oz", "12 oz")))
    assert (MUG.query, MUG.categories) == ("coffee mugs", {"Home", "Kitchen", "Mugs"})
    assert (MUG.price, LAMP.price, SOFA.price) == (12.5, 100, 1299)
    assert 61 < TRAVEL_MUG.price < 75 and TRAVEL_MUG.price_tag == "$61.00 to $75.00"
    assert TRAVEL_MUG.bullets == ("Fits a cup holder",)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(copy, encoding):
    for file in copy.iterdir():
        file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert read_catalogue(str(copy / PRODUCTS)) == [MUG, TRAVEL_MUG, LAMP, SOFA, SOAP]


def test_repeated_and_lost_asins_are_skipped(copy):
    edit(copy / PRODUCTS, lambda items: items.extend([items[0] | {"name": "?"}, {"asin": "nan"}]))
    assert read_catalogue(str(copy)) == [MUG, TRAVEL_MUG, LAMP, SOFA, SOAP]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"asin": 7}, "'asin' must be text, not 7"),
        ({"name": None}, "'name' must be text"),
        ({"pricing": "12,50 €"}, "'pricing' must be like"),
        ({"pricing": "$12,50"}, "'pricing' must be like"),
        ({"pricing": "$1.299,50"}, "'pricing' must be like"),
        ({"pricing": "$5 - 9"}, "'pricing' must be like"),
        ({"small_description": [1]}, "'small_description' must be a list of texts"),
        ({"customization_options": ["red"]}, "'customization_options' must be an object"),
        ({"customization_options": {"Size": "L"}}, "'Size' must be null or a list"),
        ({"customization_options": {"Size": [{}]}}, "'value' must be text, but is missing"),
    ],
)
def test_a_malformed_product_is_named(copy, fields, message):
    edit(copy / PRODUCTS, lambda items: items[1].update(fields))
    with pytest.raises(UserError, match=f"{PRODUCTS}, entry 2.*{message}"):
        WebShop(str(copy))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (PRODUCTS, b'[\n{"asin": ', "line 2, column 10: not valid JSON"),
        (PRODUCTS, '[\n"café"]'.encode("latin-1"), "line 2: not Unicode text"),
        (PRODUCTS, b"{}", "must hold a list of products"),
        (NOTES, b"[]", "must hold an object"),
        (NOTES, b"{}", "has no instruction for any product"),
        (NOTES, b'{"B0MUG00001": {"instruction": "a"}}', "'B0MUG00001': 'instruction_attributes'"),
        ("items_shuffle.json", b"[]", "several catalogues"),
    ],
)
def test_a_malformed_file_is_named(copy, name, content, message):
    (copy / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as error:
        WebShop(str(copy))
    assert name in str(error.value)


def test_missing_data_says_where_to_point(copy):
    with pytest.raises(UserError, match=r"Point --config\.game\.options\.data at the folder"):
        WebShop()
    (copy / NOTES).unlink()
    with pytest.raises(UserError, match=f"Cannot read .*{NOTES}"):
        WebShop(str(copy))


def test_goals_cross_the_options_and_cap_the_price():
    goals = goals_of(MUG)
    cap = goals[0].price_cap
    assert len(set(goals)) == 4 and cap in (30, 40, 50)
    assert goals[0].instruction == (
        "Find me dishwasher safe, hand glazed coffee mugs with color: light blue, "
        f"and size: 8 oz, and price lower than {cap}.00 dollars"
    )
    assert [goal.instruction for goal in goals_of(SOFA)] == ["Find me easy assemble sofas"]
    assert goals_of(TRAVEL_MUG) == []


@pytest.mark.parametrize(
    ("changes", "chosen", "expected"),
    [
        ({}, ["light blue", "8 oz"], 1),
        ({}, ["navy blue", "8 oz"], 1),  # Both are read as blue.
        ({}, ["red | white", "8 oz"], 4 / 5),
        ({}, [], 3 / 5),
        ({"price": 40.01}, [], 2 / 5),
        ({"attributes": ()}, [], 2 / 5),  # The description says "dishwasher safe".
        ({"attributes": ("glazed, by hand",), "description": ""}, [], 2 / 5),
        ({"title": "Mug", "query": "", "categories": frozenset()}, [], 3 / 5),  # 1 of 4 words.
        ({"title": "Teapot"}, [], 0),
    ],
)
def test_scores(changes, chosen, expected):
    bought = dataclasses.replace(MUG, **changes)
    assert score_purchase(BLUE_MUG, bought, chosen) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("title_words", "query", "categories", "factor"),
    [
        (11, MUG.query, MUG.categories, 0.1),
        (10, "other", {"Home"}, 0.5),
        (5, "other", {"Home"}, 0.5),
        (5, MUG.query, {"Home"}, 1),
        (5, "other", {"Home", "Mugs"}, 1),
    ],
)
def test_the_type_factor_when_one_word_is_shared(title_words, query, categories, factor):
    wanted = dataclasses.replace(MUG, title=" ".join(f"w{n}" for n in range(title_words)))
    bought = dataclasses.replace(MUG, title="the w0", query=query, categories=categories)
    assert score_purchase(Goal(wanted, (), 40), bought, []) == pytest.approx(factor)


def test_search_stems_and_reads_only_the_indexed_fields():
    index = catalogue.SearchIndex([MUG, TRAVEL_MUG, LAMP, SOFA, SOAP])
    assert index.search("The traveller's MUGS", 50) == (TRAVEL_MUG, MUG)
    assert index.search("oak", 50) == (LAMP,)
    assert index.search("glazed", 50) == index.search("the", 50) == ()  # In a second bullet.
    assert catalogue.words("Men's 1,299.50 x-large, U.S.A.") == [
        "men",
        "1,299.50",
        "x",
        "large",
        "u.s.a",
    ]


def test_results_come_ten_to_a_page():
    page = pages.Results(tuple(dataclasses.replace(MUG, asin=f"A{n}") for n in range(20)))
    assert list(page.links())[9:] == ["a9", "next page", "back to search"]
    second = page.links()["next page"].page
    assert list(second.links())[9:] == ["a19", "previous page", "back to search"]
    assert second.links()["a10"].page.links()["back to results"].page == second


def test_a_visit_from_search_to_receipt(shop):
    episode = start_mug(shop)
    for action in "search[stoneware]", "click[B0MUG00001]", "click[12 oz]", "click[description]":
        episode.play(action)
    assert "A heavy mug for the café" in episode.view(0).situation
    episode.play("Click [ back to item ]")
    episode.play("click[8 oz]")
    assert episode.view(0).situation == (
        "Harbour Stoneware Coffee Mug, $12.50\n"
        "color: [light blue] [red | white]\n"
        "size: [8 oz] [12 oz]\n"
        "Chosen: size: 8 oz\n"
        "[description] [features] [buy now] [back to results] [back to search]"
    )
    episode.play("click[buy now]")
    assert episode.to_move() is None and episode.outcome(0) == Outcome(0, 0.8, False)
    assert episode.view(0).events[1:] == (
        'You search for "stoneware". Results: 1.',
        "You open b0mug00001: Harbour Stoneware Coffee Mug, $12.50.",
        "You choose size: 12 oz.",
        "You read its description.",
        "You go back to the item.",
        "You choose size: 8 oz.",
        "You buy it. It scores 0.80. You lose.",
    )


@pytest.mark.parametrize("action", ["click[buy now]", "click[b0mug00001]", "search[ ]", "mugs"])
def test_what_the_page_does_not_offer_is_illegal(shop, action):
    with pytest.raises(IllegalAction):
        start_mug(shop).play(action)


def test_every_goal_can_be_won_or_is_counted_and_a_restart_keeps_it(shop):
    assert (len(every_goal(shop)), shop.left_out) == (9, 1)  # The soap is not fragrance free.
    for seed, side, goal in every_goal(shop):  # The lamp has two options called white.
        episode = shop.start(seed, side)
        first_view = episode.view(0)
        assert goal.instruction in first_view.events[0]
        assert buy(episode, goal) == WIN
        assert shop.start(seed, side).view(0) == first_view


def test_conformance(shop):
    check_game(shop)


def test_the_shop_imports_no_jax():
    script = (
        "import sys; from mage_jax.games.webshop.game import WebShop\n"
        "WebShop(sys.argv[1]).start(0, False).play('search[mug]'); print('jax' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, SAMPLE], text=True) == "False\n"


def test_real_goals_are_complete_and_split_by_product(real_shop):
    assert (len(every_goal(real_shop)), real_shop.left_out) == (6910, 0)
    training, held_out = ({g.product.asin for g in real_shop.goals(side)} for side in (False, True))
    assert len(training) + len(held_out) == len(training | held_out) == 415
    assert real_shop.held_out_tasks == len(real_shop.goals(held_out=True))
    for *_, goal in every_goal(real_shop):
        assert goal.product.price < goal.price_cap
        assert math.isinf(goal.price_cap) or goal.price_cap <= goal.product.price + 40


def test_real_searches_agree_with_lucene():
    index = catalogue.SearchIndex(read_catalogue(str(real_data("webshop"))))
    cases = [json.loads(line) for line in real_data("webshop/lucene_top10.jsonl").open()]
    shared = sum(
        hit.asin in case["asins"] for case in cases for hit in index.search(case["query"], 10)
    )
    assert len(cases) == 415 and shared / (10 * len(cases)) >= 0.95


@pytest.mark.slow
def test_every_real_goal_is_won_by_clicking_and_a_restart_keeps_it(real_shop):
    for seed, side, goal in every_goal(real_shop):
        episode = real_shop.start(seed, side)
        first_view = episode.view(0)
        assert buy(episode, goal) == WIN, goal.instruction
        assert real_shop.start(seed, side).view(0) == first_view


@pytest.mark.slow
def test_conformance_on_the_real_catalogue(real_shop):
    check_game(real_shop)
