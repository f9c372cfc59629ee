"""The served tiny model, through OpenAI's own client and through plain HTTP."""

import json
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.chat.desk import SCHEMAS, Desk
from tests.commands import call, read_lines
from tests.rollout import test_endpoints
from tests.rollout.test_endpoints import KEY, completion
from tests.serving.clients import Server, said

upstream = test_endpoints.server
CHAT = "/v1/chat/completions"
HELLO = {"messages": said("I like red.")}


@pytest.fixture(scope="module")
def server(run, tmp_path_factory):
    with Server(run, tmp_path_factory.mktemp("store") / "users.sqlite") as server:
        yield server


def reply(client, text="I like red.", **options):
    return client.chat.completions.create(model="any", messages=said(text), **options)


def test_served_equals_trained_with_a_restart_between_episodes(run, tmp_path):
    call("eval", f"--workdir={run}", f"--transcripts={tmp_path}/games.jsonl").succeeded()
    lines, compared = read_lines(tmp_path / "games.jsonl"), 0
    for episode in (1, 2):
        with Server(run, tmp_path / "users.sqlite") as server:
            for user, line in enumerate(lines):
                client, row = server.client(str(user)), Desk.data[line["rows"][episode - 1] - 1]
                turns = [t for t in line["turns"] if (t["kind"], t["episode"]) == ("play", episode)]
                shown = server.send("GET", f"/users/{user}/memory")[1]["text"]
                assert shown == turns[0]["memory"]
                messages = said(row["text"])
                for turn, following in zip(turns, [*turns[1:], None], strict=True):
                    got = client.chat.completions.create(
                        model="any", messages=messages, tools=SCHEMAS
                    )
                    message = got.choices[0].message
                    assert as_written(message) == turn["response"]
                    assert got.usage.prompt_tokens == tokens_in(run, turn["prompt"])
                    messages.append(message.model_dump(exclude_none=True))
                    messages += following["messages"][len(messages) :] if following else ()
                    compared += 1
                if episode == 1:
                    memory = server.feedback(str(user), line["feedback"][0])
                    assert memory == [[[], line["notes"][0].strip()]]
    assert compared > 2 * len(lines) and any(line["notes"][0] for line in lines)


def as_written(message):
    functions = (each.function for each in message.tool_calls or ())
    calls = ({"name": each.name, "arguments": json.loads(each.arguments)} for each in functions)
    return (message.content or "") + "".join(
        f"<tool_call>{json.dumps(c)}</tool_call>" for c in calls
    )


def tokens_in(run, prompt):
    import tokenizers

    stored = json.loads((run / "model.json").read_text())["chat"]["tokenizer"]
    return len(tokenizers.Tokenizer.from_str(stored).encode(prompt))


@pytest.mark.parametrize(
    "tools", [{}, {"tools": SCHEMAS}, {"tools": SCHEMAS, "tool_choice": "required"}]
)
def test_a_stream_adds_up_to_the_whole_reply(server, tools):
    client, pieces = server.client(), 0
    for seed in range(6):
        options = {"temperature": 2, "seed": seed, "max_tokens": 40} | tools
        whole = reply(client, **options).choices[0]
        chunks = [each.choices[0] for each in reply(client, stream=True, **options)]
        assert "".join(each.delta.content or "" for each in chunks) == (whole.message.content or "")
        calls = [call.function.name for each in chunks for call in each.delta.tool_calls or ()]
        assert calls == [each.function.name for each in whole.message.tool_calls or ()]
        assert chunks[-1].finish_reason == whole.finish_reason
        assert calls or "tool_choice" not in tools
        pieces = max(pieces, sum(bool(each.delta.content) for each in chunks))
    assert pieces > 1 or tools


def test_each_request_has_its_own_sampling_however_many_are_batched(server):
    client = server.client()
    asked = [{"temperature": 2, "seed": seed} for seed in range(6)]
    asked += [{}, {"temperature": 2, "top_p": 0}, {"temperature": 2, "extra_body": {"top_k": 1}}]

    def text(options):
        return reply(client, max_tokens=8, **options).choices[0].message.content

    alone = list(map(text, asked))
    with ThreadPoolExecutor(len(asked)) as pool:
        assert list(pool.map(text, asked)) == alone
    assert len(set(alone[:6])) > 3 and len(set(alone[6:])) == 1


def test_a_stop_string_and_a_limit_end_the_reply_and_a_named_tool_is_the_one_called(server):
    client = server.client()
    drawn = (reply(client, temperature=2, seed=seed, max_tokens=30) for seed in range(20))
    seed, long = max(enumerate(drawn), key=lambda each: each[1].usage.completion_tokens)
    text = long.choices[0].message.content
    stop = text[len(text) // 4 :][:3]
    short = reply(client, temperature=2, seed=seed, max_tokens=30, stop=stop)
    assert (short.choices[0].message.content, short.choices[0].finish_reason) == (
        text.partition(stop)[0],
        "stop",
    )
    assert short.usage.completion_tokens < long.usage.completion_tokens
    assert (
        reply(client, temperature=2, seed=seed, max_tokens=1).choices[0].finish_reason == "length"
    )
    for name in ("red", "blue"):
        choice = {"type": "function", "function": {"name": name}}
        message = reply(client, tools=SCHEMAS, tool_choice=choice, max_tokens=64).choices[0].message
        assert message.tool_calls[0].function.name == name


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        (HELLO | {"n": 2}, 400, "n"),
        (HELLO | {"logprobs": True}, 400, "logprobs"),
        (HELLO | {"response_format": {"type": "json_object"}}, 400, "response_format"),
        (HELLO | {"temperature": "hot"}, 400, "temperature"),
        (HELLO | {"tool_choice": "required"}, 400, "tool_choice"),
        ({"messages": said([{"type": "image_url"}])}, 400, "messages"),
        ({"messages": said("~" * 300)}, 400, "messages"),
        ({"messages": said("~" * 10**6)}, 400, "messages"),
        (HELLO | {"max_tokens": 10**6, "choices": ["~" * 900, "b"]}, 400, None),
        ({}, 400, "messages"),
        (b"{", 400, None),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, None),
    ],
    ids=lambda each: str(each)[-20:],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, body, status, param):
    for stream in ({}, {"stream": True}):
        found, answer = server.send(
            "POST", CHAT, body if isinstance(body, bytes) else body | stream
        )
        assert (found, answer["error"]["param"]) == (status, param)


def test_a_web_page_a_long_body_and_an_unknown_path_are_turned_away(server):
    assert server.send("POST", CHAT, HELLO | {"n": 1, "user": "x", "stop": None})[0] == 200
    assert server.send("POST", CHAT, HELLO, Origin="http://page.test")[0] == 403
    assert server.send("GET", "/users/a/memory", Host=f"page.test:{server.port}")[0] == 403
    assert server.send("GET", "/users/a/memory", Sec_Fetch_Site="same-site")[0] == 403
    assert server.send("POST", CHAT, Content_Length=str(10**9))[0] == 413
    assert server.send("PUT", "/users/a/memory", {"memory": "x" * 2**20})[0] == 413
    assert server.send("GET", "/users/%FF/memory")[0] == 400
    assert "chat/completions" in server.send("POST", "/v1/responses", {})[1]["error"]["message"]


def test_a_memory_is_read_corrected_and_erased_and_reaches_only_its_own_users_prompts(server):
    def prompt_tokens(user):
        return reply(server.client(user)).usage.prompt_tokens

    plain = prompt_tokens(None)
    status, answer = server.send("PUT", "/users/Zo%C3%AB%20'%3B/memory", {"memory": "blue"})
    assert (status, answer) == (200, {"memory": [[[], "blue"]], "text": "Your note: blue"})
    assert prompt_tokens("Zoë ';") > plain == prompt_tokens("zoë ';") == prompt_tokens(None)
    for wrong in (7, [["a"]], {"a": 1}):
        assert server.send("PUT", "/users/Zo%C3%AB%20'%3B/memory", {"memory": wrong})[0] == 400
    assert server.memory("Zoë ';") == [[[], "blue"]]
    assert server.send("DELETE", "/users/Zo%C3%AB%20'%3B/memory")[1]["memory"] == []
    assert prompt_tokens("Zoë ';") == plain


def test_a_hosted_policy_gets_the_memory_behind_a_key_and_nothing_is_logged(
    run, tmp_path, upstream
):
    upstream.answer = lambda number, body: (200, completion("red"), {})
    file, flags = tmp_path / "users.sqlite", ("--policy=api:big", "--config.api.retries=0")
    with Server(run, file, *flags, env={"MAGE_JAX_API_KEY": KEY}) as server:
        own = {"Authorization": f"Bearer {KEY}"}
        assert server.send("GET", "/health")[0] == 200
        assert server.send("GET", "/users/ada/memory")[0] == 401
        assert server.send("GET", "/v1/models", Authorization="Bearer wrong")[0] == 401
        client = server.client("ada", KEY)
        assert reply(client, "A secret.", top_p=0.5, stop="x").usage.total_tokens == 11
        assert server.send("POST", "/users/ada/feedback", {"feedback": "Private."}, **own)[0] == 200
        reply(client, "Another secret.")
        first, note, second = (body for _, _, body in upstream.calls)
        assert (first["model"], first["top_p"], first["stop"]) == ("big", 0.5, ["x"])
        assert "User: A secret.\nYou: red\nFeedback: Private." in note["messages"][0]["content"]
        assert second["messages"][0]["content"].startswith("Your note: red\n")

        upstream.answer = lambda number, body: (400, {"error": "Bad get_temperature."}, {})
        assert server.send("POST", CHAT, HELLO, **own)[0] == 400
        assert (
            server.send("POST", CHAT, HELLO | {"choices": ["a"]}, **own)[1]["error"]["param"]
            == "choices"
        )
        upstream.answer = lambda number, body: (500, {"error": "down"}, {})
        assert server.send("POST", "/users/ada/feedback", {"feedback": "Lost?"}, **own)[0] == 502
        assert upstream.calls[-1][2]["temperature"] == 0
        assert b"Another secret" in b"".join(each.read_bytes() for each in tmp_path.iterdir())
        server.send("DELETE", "/users/ada/memory", **own)
        assert b"secret" not in b"".join(each.read_bytes() for each in tmp_path.iterdir())
        server.popen.send_signal(signal.SIGTERM)
        result = server.result().succeeded()
    assert not any(word in result.stderr + result.stdout for word in ("ada", "secret", KEY))
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def test_two_feedbacks_for_one_user_at_once_both_count(run, tmp_path):
    flags = ("--config.rollout.memory=history",)
    with Server(run, tmp_path / "users.sqlite", *flags) as server, ThreadPoolExecutor(8) as pool:
        reply(server.client("ada"))
        list(pool.map(lambda number: server.feedback("ada", f"No. {number}"), range(8)))
        events = [event for events, _ in server.memory("ada") for event in events]
    assert events[0] == "User: I like red." and events.count(events[0]) == 1
    assert sorted(e for e in events if "No." in e) == [f"Feedback: No. {n}" for n in range(8)]


def test_it_listens_beyond_loopback_only_with_a_key(run, monkeypatch):
    monkeypatch.delenv("MAGE_JAX_API_KEY", raising=False)
    assert "MAGE_JAX_API_KEY" in call("serve", f"--workdir={run}", "--host=0.0.0.0").refusal()
