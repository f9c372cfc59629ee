"""TRL's side of workload F: one step of its `GRPOTrainer`, with the example's tools and reward."""

import tempfile
import time
from typing import Any

import datasets
import peft
import transformers
import trl
from trl.chat_template_utils import qwen3_template

from benchmarks.support_task import Shop
from benchmarks.work import Job, Result, ToolStep, serve
from examples.support import SYSTEM

_RESULT_TOKENS = 20  # TRL's limit also covers a tool's result, and the template round it.


def step(job: Job) -> Result:
    work = job.work
    assert isinstance(work, ToolStep)
    rollout, model = work.settings["rollout"], work.settings["model"]
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(job.folder)
    tokenizer.response_template = _granites_replies(tokenizer.eos_token)
    shop, clock = Shop(), _Clock()
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.GRPOConfig(
            output_dir=folder,
            max_steps=1,
            num_generations=rollout["group_size"],
            per_device_train_batch_size=4,
            gradient_accumulation_steps=len(work.tickets) * rollout["group_size"] // 4,
            max_completion_length=2 * rollout["response_tokens"] + _RESULT_TOKENS,
            generation_kwargs={"max_new_tokens": rollout["response_tokens"]},
            max_tool_calling_iterations=1,
            model_init_kwargs={"dtype": job.dtype},
            bf16=job.dtype == "bfloat16",
            gradient_checkpointing=False,  # Its default recomputes, which is slower.
            save_strategy="no",
            report_to="none",
            logging_steps=1,
            disable_tqdm=True,
        )
        trainer = trl.GRPOTrainer(
            model=str(job.folder),
            reward_funcs=_reward,
            args=arguments,
            train_dataset=datasets.Dataset.from_list(
                [each | _prompt(each) for each in work.tickets]
            ),
            processing_class=tokenizer,
            callbacks=[clock],
            peft_config=peft.LoraConfig(
                r=model["lora_rank"], lora_alpha=model["lora_alpha"], target_modules="all-linear"
            ),
            tools=[shop.refund, shop.replacement, shop.voucher],
        )
        trainer.train()
    replies = len(work.tickets) * rollout["group_size"]
    tokens = trainer.state.log_history[0]["completions/mean_length"] * replies
    return Result(clock.seconds, figures={"reply_tokens": tokens, "calls": len(shop.remedies)})


class _Clock(transformers.TrainerCallback):
    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter() - self._started


def _granites_replies(stop: str) -> dict[str, Any]:
    """TRL knows no parser for Granite, whose calls are Qwen3's between other marks."""
    fields: Any = qwen3_template["fields"]
    content = fields["content"] | {"close_pattern": stop.replace("|", r"\|") + r"\s*"}
    anchor = "<|start_of_role|>assistant<|end_of_role|>"
    return qwen3_template | {"start_anchor": anchor, "fields": fields | {"content": content}}


def _prompt(ticket: dict[str, Any]) -> dict[str, Any]:
    user = {"role": "user", "content": ticket["text"]}
    return {"prompt": [{"role": "system", "content": SYSTEM}, user]}


def _reward(completions: list, prefers: list[str], order: list[int], **_: Any) -> list:
    calls = ([c["function"] for m in each for c in m.get("tool_calls", ())] for each in completions)
    wanted = ([{"name": n, "arguments": {"order": o}}] for n, o in zip(prefers, order, strict=True))
    return [float(made == right) for made, right in zip(calls, wanted, strict=True)]


if __name__ == "__main__":
    serve(step=step)
