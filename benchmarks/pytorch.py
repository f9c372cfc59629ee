"""The `transformers` side of the benchmark. Each turn is a sequence of its own."""

import collections
import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import peft
import torch
import transformers

from benchmarks.work import Job, Replay, Result, Sample, Tokens, Turn, serve

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The fastest sizes that we found on a CPU; a GPU gets batches that fill it.
SAMPLE_ROWS = 32 if DEVICE == "cpu" else 512
UPDATE_TOKENS = 1200 if DEVICE == "cpu" else 16384


def sample(job: Job) -> Result:
    work, model = job.work, _load(job)
    assert isinstance(work, Sample)
    prompts = [prompt for prompt in work.prompts for _ in range(work.copies)]
    _generate(model, [prompts[0][:8]], 2)
    started = _now()
    batches = (prompts[at : at + SAMPLE_ROWS] for at in range(0, len(prompts), SAMPLE_ROWS))
    sampled = sum(_generate(model, batch, work.new_tokens) for batch in batches)
    return Result(_now() - started, figures={"sampled": sampled})


def sample_prefilled_once(job: Job) -> Result:
    work, model = job.work, _load(job)
    assert isinstance(work, Sample)
    _generate(model, [work.prompts[0][:8]], 2)
    started = _now()
    with torch.inference_mode():
        tokens = torch.tensor(work.prompts, device=DEVICE)
        once: Any = transformers.DynamicCache(config=model.config)
        model.model(tokens[:, :-1], cache=once)
        cache = transformers.StaticCache(model.config, tokens.shape[1] + work.new_tokens)
        for index, layer in enumerate(once.layers):
            keys, values = (x.repeat_interleave(work.copies, 0) for x in (layer.keys, layer.values))
            cache.update(keys, values, index)
    prompts = [prompt for prompt in work.prompts for _ in range(work.copies)]
    sampled = _generate(model, prompts, work.new_tokens, cache=cache)
    return Result(_now() - started, figures={"sampled": sampled})


def replay(job: Job) -> Result:
    work = job.work
    assert isinstance(work, Replay)
    # Like ours, the trained weights are float32 whatever the arithmetic.
    model = _load(job) if work.adapter else _load(job, "float32")
    if work.adapter:
        _add_adapter(model, work)
    _generate(model, [work.minibatches[0][0].prompt[:8]], 2)
    rollout_seconds = _roll_out(model, work)

    settings = work.settings["optimizer"]
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(
        trained, settings["learning_rate"], weight_decay=settings["weight_decay"], fused=True
    )
    # Allocates the moments, as any step but a run's first would find them.
    for weight in trained:
        zeros = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = zeros | {"step": torch.zeros((), device=DEVICE)}
    update_seconds, loss, norms = 0.0, 0.0, []
    for turns in work.minibatches:
        started = _now()
        sequences = _sequences(turns, work.extrapolate)
        count = sum(len(turn.sampled) for turn in turns)
        for batch in _microbatches(sequences):
            with _arithmetic(job):
                total = _loss(model, batch, work.settings)
            (total / count).backward()
            loss += total.item()
        update_seconds += (_now() - started) * _scale(sequences)
        started = _now()
        norms.append(torch.nn.utils.clip_grad_norm_(trained, settings["max_gradient_norm"]).item())
        optimizer.step()
        optimizer.zero_grad()
        update_seconds += _now() - started
    figures = {
        "loss": loss / sum(len(turn.sampled) for turns in work.minibatches for turn in turns),
        "grad_norm": sum(norms) / len(norms),
        "rollout_seconds": rollout_seconds,
        "update_seconds": update_seconds,
    }
    return Result(rollout_seconds + update_seconds, figures=figures)


def _roll_out(model: Any, work: Replay) -> float:
    """Samples as many tokens as each batch of the recorded turns needed. The games cost nothing."""
    started, computed = _now(), []
    for wave in work.waves:
        sequences = _sequences(wave, work.extrapolate)
        computed += sequences
        for at in range(0, len(sequences), SAMPLE_ROWS):
            turns = [each[0] for each in sequences[at : at + SAMPLE_ROWS]]
            longest = max(turn.sampled[-1] + 1 for turn in turns)
            _generate(model, [turn.prompt for turn in turns], longest)
    return (_now() - started) * _scale(computed) if computed else 0.0


def _sequences(turns: Sequence[Turn], merge: bool) -> list[list[Turn]]:
    """The turns that each sequence stands for, longest first."""
    merged = collections.defaultdict(list)
    for number, turn in enumerate(turns):
        merged[turn.context if merge else number].append(turn)
    return sorted(merged.values(), key=lambda each: -len(each[0].context))


def _scale(sequences: Sequence[list[Turn]]) -> float:
    """The tokens of all turns, over those that were computed."""
    tokens = sum(len(each) * len(each[0].context) for each in sequences)
    return tokens / sum(len(each[0].context) for each in sequences)


def _microbatches(sequences: list[list[Turn]]) -> Iterator[list[list[Turn]]]:
    while sequences:
        rows = max(1, UPDATE_TOKENS // len(sequences[0][0].context))
        yield sequences[:rows]
        sequences = sequences[rows:]


def _loss(model: Any, batch: list[list[Turn]], settings: dict[str, Any]) -> torch.Tensor:
    """Summed over sampled tokens. With padding on the right, the causal mask is enough."""
    contexts = [torch.tensor(each[0].context) for each in batch]
    tokens = torch.nn.utils.rnn.pad_sequence(contexts, batch_first=True).to(DEVICE)
    hidden = model.model(tokens, use_cache=False).last_hidden_state
    targets = [
        (row, len(turn.prompt) + at - 1, turn.response[at], turn.logprobs[at], turn.advantage)
        for row, turns in enumerate(batch)
        for turn in turns
        for at in turn.sampled
    ]
    row, place, token, old, advantage = (
        torch.tensor(column, device=DEVICE) for column in zip(*targets, strict=True)
    )
    if allowed := [each for turns in batch for turn in turns for each in turn.allowed]:
        ids = torch.tensor(allowed, device=DEVICE)
        logits = torch.einsum("nd,ncd->nc", hidden[row, place], model.lm_head.weight[ids])
        token = (ids == token[:, None]).int().argmax(dim=1)
    else:
        logits = model.lm_head(hidden[row, place])
    logprobs = torch.log_softmax(logits.float() / settings["rollout"]["temperature"], dim=-1)
    entropy = -(logprobs.exp() * logprobs).sum(dim=-1)
    ratio = (logprobs.gather(1, token[:, None])[:, 0] - old).exp()
    loss = settings["loss"]
    clipped = ratio.clamp(1 - loss["clip"], 1 + loss["clip"])
    surrogate = torch.maximum(-advantage * ratio, -advantage * clipped)
    capped = torch.minimum(surrogate, -advantage * loss["dual_clip"])
    return (torch.where(advantage < 0, capped, surrogate) - loss["entropy_weight"] * entropy).sum()


@torch.inference_mode()
def _generate(model: Any, prompts: Sequence[Tokens], new_tokens: int, **more: Any) -> int:
    """Returns how many tokens it sampled."""
    if new_tokens > 1 and not more:  # It saves copying the cache for every token.
        more = {"cache_implementation": "static"}
    width = max(map(len, prompts))
    tokens = [(0,) * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    output = model.generate(
        torch.tensor(tokens, device=DEVICE),
        attention_mask=torch.tensor(mask, device=DEVICE),
        do_sample=True,
        top_k=0,
        max_new_tokens=new_tokens,
        **more,
    )
    return output[:, width:].numel()


def _load(job: Job, dtype: str | None = None) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(job.folder, dtype=dtype or job.dtype)
    model.generation_config.eos_token_id = None
    return model.to(DEVICE)


def _add_adapter(model: Any, work: Replay) -> None:
    settings = work.settings["model"]
    config = peft.LoraConfig(
        r=settings["lora_rank"], lora_alpha=settings["lora_alpha"], target_modules=[*work.adapter]
    )
    peft.get_peft_model(model, config)  # Changes `model` in place.
    for name, weight in model.named_parameters():
        if ".lora_A." in name:
            _, _, layer, _, projection, *_ = name.split(".")
            weight.data.copy_(torch.tensor(work.adapter[projection][int(layer)]).T)


def _arithmetic(job: Job) -> contextlib.AbstractContextManager:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=job.dtype == "bfloat16")


def _now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    serve(sample=sample, sample_prefilled_once=sample_prefilled_once, replay=replay)
