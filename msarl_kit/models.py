"""Getting models in and out of memory: the toy model, LoRA adapters, the memory check, loading and saving."""

from __future__ import annotations

import copy
import math
import os
import string
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers
import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from generate import check_supported
from msarl_kit.lessons import TOY_PHRASES
from rollout import Agent, Team
from sandbox import Sandbox

if TYPE_CHECKING:
    from msarl_kit.settings import Settings

GIB = 2**30


def _toy_tokenizer(more: Sequence[str] = ()) -> Any:
    symbols = ["<|end|>", "<|go|>", "<|unknown|>", *string.printable, *more]
    characters = tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, merges=[], unk_token="<|unknown|>")
    core = tokenizers.Tokenizer(characters)
    core.decoder = tokenizers.decoders.Fuse()
    core.add_tokens(TOY_PHRASES)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", bos_token="<|go|>", unk_token="<|unknown|>"
    )
    tokenizer.chat_template = "{{ messages[-1]['content'] }}<|go|>"  # a toy has no use for a system prompt
    return tokenizer


def _toy_config() -> Any:
    shape: dict[str, Any] = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, head_dim=16)
    shape |= dict(num_attention_heads=8, num_key_value_heads=8)
    rope = dict(rope_type="default", rope_theta=20.0)  # rows are short, so every frequency should be a fast one
    return transformers.Qwen3Config(
        **shape, vocab_size=len(_toy_tokenizer()), max_position_embeddings=256, rope_parameters=rope,
        bos_token_id=1, eos_token_id=0, tie_word_embeddings=True, initializer_range=0.06,
    )  # fmt: skip


class LoRA(nn.Module):
    """y = W x + B A x, with W frozen. B starts at zero, so training starts from the base model."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        bound, like = 1 / math.sqrt(base.in_features), dict(device=base.weight.device, dtype=torch.float32)
        self.base = base
        self.a = nn.Parameter(torch.empty(rank, base.in_features, **like).uniform_(-bound, bound))  # type: ignore
        self.b = nn.Parameter(torch.zeros(base.out_features, rank, **like))  # type: ignore

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + x @ self.a.T @ self.b.T


def _with_adapters(base: Any, rank: int) -> Any:
    """A model with adapters of its own, whose frozen weights are the very tensors of `base`."""
    model = copy.deepcopy(base.requires_grad_(False), memo={id(weight): weight for weight in base.parameters()})
    for parent in list(model.model.layers.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, LoRA(child, rank))
    return model


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    usable = ["cpu"] + ["cuda"] * torch.cuda.is_available() + [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    if name not in usable:
        raise ValueError(f"--device {name} is not available: choose from {', '.join(usable)}")
    return torch.device(name)


def has_bf16(device: torch.device) -> bool:
    """Elsewhere torch emulates it, many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    info = Path("/proc/cpuinfo")
    return info.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(info.read_text().split())


def memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def memory_needed(configs: list[Any], lora: int, cache_tokens: int, bf16: bool, shared: bool) -> dict[str, int]:
    """Bytes for the agents with these configs, before any activations."""
    weights, trained, cache = [], [], []
    for config in configs:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        linears = [layer for layer in model.model.layers.modules() if isinstance(layer, nn.Linear)]
        weights.append(model.num_parameters())
        trained.append(lora * sum(layer.in_features + layer.out_features for layer in linears) or weights[-1])
        cache.append(2 * config.num_hidden_layers * model.model.layers[0].self_attn.k_proj.out_features)
    width = 2 if bf16 else 4
    frozen = width * (weights[0] if shared else sum(weights)) if lora else 0
    return {
        "weights": frozen + 4 * sum(trained) + 2 * bf16 * max(trained),  # autocast keeps a bf16 copy while it runs
        "gradients": 4 * max(trained),  # the agents take turns
        "Adam": 8 * sum(trained),
        "cache": width * max(cache) * cache_tokens,
    }


def _check_memory(configs: list[Any], settings: Settings, device: torch.device, bf16: bool) -> None:
    def needed(lora: int, cache_tokens: int) -> dict[str, int]:
        most = max(settings.questions * settings.m * settings.n, settings.eval_size) * settings.context
        return memory_needed(configs, lora, min(cache_tokens, most), bf16, settings.helper in ("", settings.model))

    have, need = memory_of(device), needed(settings.lora, settings.cache_tokens)
    if sum(need.values()) <= have:
        return
    advice = "use a smaller --model"
    choices = [(lora, settings.cache_tokens >> k) for lora in (settings.lora, settings.lora or 16) for k in range(7)]
    for lora, cache_tokens in choices:
        if sum(needed(lora, cache_tokens).values()) < 0.8 * have:  # the rest is for activations
            advice = f"try{f' --lora {lora}' * (lora != settings.lora)} --cache-tokens {cache_tokens}"
            break
    parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in need.items())
    raise ValueError(
        f"this needs {sum(need.values()) / GIB:.1f} GiB ({parts}), {device} has {have / GIB:.1f}: {advice}"
    )


def describe(name: str) -> tuple[Any, Any]:
    """A model's config and tokenizer: all that can be checked before its weights are fetched."""
    if name == "toy":
        return _toy_config(), _toy_tokenizer()
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        check_supported(config)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the model {name}: {str(error).strip().splitlines()[0]}") from error
    if not tokenizer.chat_template or tokenizer.eos_token_id is None:
        raise ValueError(f"the model {name} has no chat template or no end token: use its instruct version")
    return config, tokenizer


def load_team(settings: Settings, sandbox: Sandbox | None, training: bool = True) -> Team:
    transformers.logging.disable_progress_bar()
    device = pick_device(settings.device)
    bf16 = settings.bf16 and has_bf16(device)
    names = [settings.model] + [settings.helper or settings.model] * (settings.mode == "msarl")
    configs, toks = zip(*map(describe, names))
    if training:
        _check_memory(list(configs), settings, device, bf16)

    torch.manual_seed(settings.seed)
    dtype = torch.bfloat16 if bf16 and settings.lora and training else torch.float32  # only frozen weights may be bf16
    agents, bases = [], {}  # type: (list[Agent], dict[str, Any])
    for name, config, tokenizer in zip(names, configs, toks):
        if name not in bases or (training and not settings.lora):
            if name == "toy":
                bases[name] = AutoModelForCausalLM.from_config(config, dtype=dtype)
            else:
                bases[name] = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_safetensors=True)
        model = bases[name].to(device).eval()
        model = _with_adapters(model, settings.lora) if training and settings.lora else model
        agents.append(Agent(model, tokenizer, bf16=bf16, thinking=settings.thinking))

    limits = "max_calls temperature top_p turn_tokens helper_tokens context cache_tokens pack_tokens".split()
    return Team(
        reasoner=agents[0],
        helper=agents[1] if settings.mode == "msarl" else None,
        sandbox=sandbox if settings.mode != "cot" else None,
        **{name: getattr(settings, name) for name in limits},
    )


@torch.no_grad()
def save_agent(agent: Agent, folder: Path) -> None:
    """A plain fp32 transformers model. Adapters are merged in fp32, because bf16 rounds a small update away."""
    weights = {name.replace(".base.", "."): w.to("cpu", torch.float32) for name, w in agent.model.named_parameters()}
    for name, module in agent.model.named_modules():
        if isinstance(module, LoRA):
            weights[f"{name}.weight"] = weights[f"{name}.weight"] + weights.pop(f"{name}.b") @ weights.pop(f"{name}.a")
    with torch.device("meta"):
        plain = AutoModelForCausalLM.from_config(copy.deepcopy(agent.model.config), dtype=torch.float32)
    plain.generation_config = agent.model.generation_config
    plain.save_pretrained(folder, state_dict=weights)
    agent.tokenizer.save_pretrained(folder)
