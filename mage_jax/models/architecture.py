"""The shape of a model, read from and written to Hugging Face's `config.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mage_jax.errors import UserError

_CLASS_NAMES = {
    "qwen3": "Qwen3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "llama": "LlamaForCausalLM",
}


@dataclasses.dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3's stretching of the slow rotary frequencies, under Hugging Face's names."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclasses.dataclass(frozen=True)
class Architecture:
    """`family` is a `model_type`: Qwen3 normalises q and k, and Qwen2 has q, k and v biases."""

    family: str
    vocabulary: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    tied_embeddings: bool = True
    norm_epsilon: float = 1e-6
    rope_theta: float = 1e6
    rope_scaling: Llama3Scaling | None = None

    @property
    def layer_parameters(self) -> int:
        """The weights in the matrices of all layers."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.layers * self.width * (attention + 3 * self.mlp_width)


def _qwen3(layers: int, width: int, mlp_width: int, heads: int) -> Architecture:
    return Architecture("qwen3", 151936, layers, width, mlp_width, heads, 8, 128, 40960)


# Lets `plan` and trials on random weights work without a network.
KNOWN = {
    "Qwen/Qwen3-0.6B": _qwen3(28, 1024, 3072, 16),
    "Qwen/Qwen3-1.7B": _qwen3(28, 2048, 6144, 16),
    "Qwen/Qwen3-4B": _qwen3(36, 2560, 9728, 32),
}


def from_config(config: Mapping[str, Any]) -> Architecture:
    """Reads a config in the spelling of transformers 4 or 5, and refuses what we cannot run."""
    family = config.get("model_type")
    if family not in _CLASS_NAMES:
        raise UserError(f"Models of type '{family}' are not supported; use Qwen3, Qwen2 or Llama.")
    for key in ("attention_bias", "mlp_bias", "use_sliding_window", "quantization_config"):
        if config.get(key):
            raise UserError(f"Models that set {key} are not supported.")
    if config.get("hidden_act", "silu") != "silu":
        raise UserError(f"The activation '{config['hidden_act']}' is not supported.")
    try:
        width, heads = config["hidden_size"], config["num_attention_heads"]
        theta, scaling = _read_rope(config)
        return Architecture(
            family=family,
            vocabulary=config["vocab_size"],
            layers=config["num_hidden_layers"],
            width=width,
            mlp_width=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=config.get("head_dim") or (128 if family == "qwen3" else width // heads),
            max_positions=config["max_position_embeddings"],
            tied_embeddings=config.get("tie_word_embeddings", False),
            norm_epsilon=config["rms_norm_eps"],
            rope_theta=theta,
            rope_scaling=scaling,
        )
    except KeyError as error:
        raise UserError(f"The model's config.json lacks {error}.") from error


def _read_rope(config: Mapping[str, Any]) -> tuple[float, Llama3Scaling | None]:
    old = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key)}
    rope = old | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ("default", "llama3"):
        raise UserError(f"RoPE scaling '{kind}' is not supported; only 'llama3' is.")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise UserError("Models that set partial_rotary_factor are not supported.")
    names = [field.name for field in dataclasses.fields(Llama3Scaling)]
    scaling = Llama3Scaling(*(rope[name] for name in names)) if kind == "llama3" else None
    return float(rope["rope_theta"]), scaling


def to_config(architecture: Architecture) -> dict[str, Any]:
    """A config that transformers 4 and 5 both read."""
    scaling = architecture.rope_scaling
    rope = {"rope_type": "llama3", **dataclasses.asdict(scaling)} if scaling else None
    theta = {"rope_theta": architecture.rope_theta}
    return {
        "architectures": [_CLASS_NAMES[architecture.family]],
        "model_type": architecture.family,
        "vocab_size": architecture.vocabulary,
        "num_hidden_layers": architecture.layers,
        "hidden_size": architecture.width,
        "intermediate_size": architecture.mlp_width,
        "num_attention_heads": architecture.heads,
        "num_key_value_heads": architecture.kv_heads,
        "head_dim": architecture.head_size,
        "hidden_act": "silu",
        "max_position_embeddings": architecture.max_positions,
        "tie_word_embeddings": architecture.tied_embeddings,
        "rms_norm_eps": architecture.norm_epsilon,
        **theta,
        "rope_scaling": rope,
        "rope_parameters": (rope or {"rope_type": "default"}) | theta,
    }
