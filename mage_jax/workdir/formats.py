"""Brings `config.json` and `model.json` of any earlier format up to today's, a format at a time.

A file of today's format names every field. So whoever adds a field, or changes what one means, adds
a format and its migration here. Nothing here may read today's defaults, or an old run would change
with them.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

FORMAT = 2
Stored = dict[str, Any]
Migration = Callable[[Stored], Stored]

# What format 1 meant by the fields that its earliest files lack.
_IMPLIED_IN_FORMAT_1: Stored = {
    "api": {
        "concurrency": 16,
        "timeout": 120.0,
        "retries": 6,
        "temperature": 0.0,
        "max_tokens": 1024,
        "token_budget": 0,
    },
    "credit": {"function": "", "redraws": 0},
    "game": {"weight": 1.0, "reward_scale": 1.0, "mixture": {}},
    "loss": {
        "name": "ppo",
        "average": "auto",
        "clip_high": 0.0,
        "on_reflections": True,
        "sampler_weight_cap": 0.0,
        "text_entropy_share": 1.0,
    },
    "model": {"revision": ""},
    "optimizer": {"name": "adamw", "schedule": "linear", "warmup_steps": 0},
    "population": {"switch_every": 0},
    "prompts": {
        **dict.fromkeys(("system", "rules", "heading", "memory"), "{default}"),
        **dict.fromkeys(("action", "reflection", "retry"), "{default}"),
        **dict.fromkeys(("file", "builder"), ""),
    },
    "rollout": {
        "blocks_after": 10,
        "guided": False,
        "lookahead": 0,
        "note_penalty": 0.0,
        "player": "",
        "stratified": False,
    },
    "sampler": {"replicas": 0},
    "warm_start": {
        "steps": 0,
        "source": "scripted",
        "notes": [],
        "batch": 64,
        "learning_rate": 1e-5,
    },
}

# Format 1 stored no template, but the texts that it put round messages. This writes the same.
_FROM_TEXTS = """\
{%- for message in messages %}
  {%- set text = message.content.lstrip() if message.role in trimmed_starts else message.content %}
  {%- set text = text.rstrip() if message.role in trimmed_ends else text %}
  {%- if message.role == 'system' and loop.first and around_system %}
    {{- around_system[0] + text + around_system[1] }}
  {%- elif message.role == 'user' %}
    {{- (opening if loop.first else '') + text }}
  {%- elif message.role == 'assistant' and loop.last %}
    {%- set space = ' ' if around_reply[:1] == [closing + ' '] else '' %}
    {{- closing + space + text + (around_reply[1] if around_reply else '') }}
  {%- elif message.role == 'assistant' and around_reply %}
    {{- around_reply[0] + text.split('</think>')[-1].lstrip('\\n') + around_reply[1] }}
  {%- else %}
    {{- raise_exception('It takes no ' + message.role + ' message.') }}
  {%- endif %}
{%- endfor %}
{{- closing if add_generation_prompt }}"""


def _config_2(stored: Stored) -> Stored:
    config = dict(stored["config"])
    for section, implied in _IMPLIED_IN_FORMAT_1.items():
        config[section] = implied | config.get(section, {})
    # Its retry gave no reason.
    retry = "Your last reply held no legal action, and used up a turn."
    config["prompts"]["retry"] = re.sub(r"(?<!\{)\{default\}", retry, config["prompts"]["retry"])
    return stored | {"config": config}


def _model_2(stored: Stored) -> Stored:
    chat = stored["chat"]
    texts = {name: chat[name] for name in ("opening", "closing")}
    for name in ("around_system", "around_reply", "trimmed_starts", "trimmed_ends"):
        texts[name] = chat.get(name, [])
    if (chat["opening"], chat["closing"]) == ("", "<|reply|>"):  # The tiny model.
        texts |= {"around_system": ["", "<|end|>"], "around_reply": ["<|reply|>", "<|end|>"]}
    header = "".join(
        f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} %}}\n"
        for name, value in texts.items()
    )
    migrated = {
        "tokenizer": chat["tokenizer"],
        "templates": {"default": header + _FROM_TEXTS},
        "stop_tokens": chat["stop_tokens"],
        "variables": {},
        "by_part": not chat.get("whole_text", False),
    }
    return {"base_revision": None, "fingerprints": {}} | stored | {"chat": migrated}


# Entry n takes a file from format n + 1 to the next.
CONFIG_MIGRATIONS: Sequence[Migration] = (_config_2,)
MODEL_MIGRATIONS: Sequence[Migration] = (_model_2,)


def migrated(stored: Stored, migrations: Sequence[Migration]) -> Stored:
    """`stored` in today's format. A `model.json` of format 1 does not name its format."""
    for migrate in migrations[stored.get("format", 1) - 1 :]:
        stored = migrate(stored)
    return stored | {"format": FORMAT}
