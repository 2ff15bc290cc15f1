"""What this machine has, and whether a run fits it. All is worked out before any weights load."""

import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._dynamo  # torch 2.6 fails if it first imports this under torch.device("meta")
from torch import nn
from transformers import AutoModelForCausalLM, Conv1D

from msarl_kit.settings import Settings

GIB = 2**30
_USABLE = 0.9  # of the memory: the rest is for the allocator's gaps and what our sums leave out
_DISK_MARGIN = 1.05  # for logs and trajectories


def pick_device(name: str) -> torch.device:
    usable = ["cpu"]
    if torch.cuda.is_available():
        usable += ["cuda", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    if name == "auto":
        name = "cuda" if "cuda" in usable else "cpu"
    if name not in usable:
        raise ValueError(f"--device {name} is not available: choose from {', '.join(usable)}")
    return torch.device(name)


def check_gpu_is_usable() -> None:
    """Whoever has a GPU, and names neither a preset nor a device, wants no toy on the CPU."""
    driver_lists_a_gpu = subprocess.getoutput("nvidia-smi -L 2>/dev/null").startswith("GPU")
    if torch.cuda.is_available():
        with suppress(RuntimeError):
            torch.ones(1, device="cuda").add(1).item()  # a wheel may have no kernel for this card
            return
    elif os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not driver_lists_a_gpu:
        return
    raise ValueError(
        f"there is a GPU, but torch {torch.__version__} cannot use it: "
        "`FRESH_TORCH=1 bash run.sh` installs one that suits the card, or add --device cpu"
    )


def has_bf16(device: torch.device) -> bool:
    """Elsewhere torch emulates it, many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    info = Path("/proc/cpuinfo")
    return info.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(info.read_text().split())


def memory_of(device: torch.device) -> int:
    """A GPU's memory less what other programs hold, or all of the CPU's."""
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        return torch.cuda.mem_get_info(index)[0] + torch.cuda.memory_reserved(index)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def free_disk(folder: Path) -> int:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return shutil.disk_usage(nearest).free


def layers_of(model: Any) -> Any:
    """The stack of layers, whatever the family calls it: the list that holds the most weights."""
    lists = [part for part in model.get_decoder().modules() if isinstance(part, nn.ModuleList)]
    return max(lists, key=lambda part: sum(weight.numel() for weight in part.parameters()))


def is_linear(module: nn.Module) -> bool:
    """Conv1D is GPT-2's linear layer. An expert router may subclass Linear, but acts otherwise."""
    return isinstance(module, nn.Linear | Conv1D) and "Router" not in type(module).__name__


class _Size(NamedTuple):
    """Counts of numbers in one agent."""

    weights: int
    trained: int
    cache: int  # a token
    activations: int  # a token and a layer, kept for the backward pass
    layers: int


def _size(config: Any, lora: int) -> _Size:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    layers, hidden = layers_of(model), config.get_text_config().hidden_size
    shapes = {name: part.weight.shape for name, part in layers.named_modules() if is_linear(part)}
    keys = sum(shape[0] for name, shape in shapes.items() if name.endswith(".k_proj"))
    return _Size(
        weights=model.num_parameters(),
        trained=lora * sum(map(sum, shapes.values())) or model.num_parameters(),
        cache=2 * (keys or len(layers) * hidden),  # at most that, if they go by another name
        activations=4 * max(map(max, shapes.values())) + 16 * hidden,
        layers=len(layers),
    )


def memory_needed(configs: list[Any], settings: Settings, bf16: bool) -> dict[str, int]:
    """Bytes at a run's peak. The agents take turns, and so do sampling and the update."""
    sizes = [_size(config, settings.lora) for config in configs]
    largest = max(sizes)
    width = 2 if bf16 else 4
    trained = sum(size.trained for size in sizes)
    bases = sizes[:1] if settings.helper in ("", settings.model) else sizes  # twins share one
    frozen = sum(size.weights for size in bases) if settings.lora else 0
    held = {"weights": width * frozen + 4 * trained, "Adam": 8 * trained}

    rows = max(settings.questions * settings.m * settings.n, settings.eval_size)
    cache_tokens = min(settings.cache_tokens, rows * settings.context)
    sampling = {
        "the sampler's copy": width * largest.weights,
        "cache": width * max(size.cache for size in sizes) * cache_tokens,
    }
    layers_kept = 2 if settings.recompute else largest.layers
    tokens = max(settings.pack_tokens, settings.context)  # a longer row goes through whole
    updating = {
        "gradients": 4 * largest.trained,
        "autocast's copy": 2 * largest.trained if bf16 else 0,
        "activations": width * largest.activations * layers_kept * tokens,
    }
    return held | max(sampling, updating, key=lambda parts: sum(parts.values()))


def _fits(configs: list[Any], settings: Settings, share: float = _USABLE) -> bool:
    device = pick_device(settings.device)
    needed = memory_needed(configs, settings, settings.bf16 and has_bf16(device))
    return sum(needed.values()) <= share * memory_of(device)


def recomputes(configs: list[Any], settings: Settings) -> bool:
    """Recomputing layers costs a second forward pass, so do it only where memory is short."""
    unlimited = replace(settings, recompute=False, cache_tokens=1)
    return not _fits(configs, unlimited, share=0.75)  # activations are only estimated


def check_memory(configs: list[Any], settings: Settings) -> None:
    if _fits(configs, settings):
        return
    device = pick_device(settings.device)
    needed = memory_needed(configs, settings, settings.bf16 and has_bf16(device))
    parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in needed.items())
    raise ValueError(
        f"this needs {sum(needed.values()) / GIB:.1f} GiB ({parts}) and a tenth to spare, "
        f"and {device} has {memory_of(device) / GIB:.1f}: {_advice(configs, settings)}"
    )


def _advice(configs: list[Any], settings: Settings) -> str:
    for lora in (settings.lora, settings.lora or 16):
        for halvings in range(7):
            cache_tokens = settings.cache_tokens >> halvings
            smaller = replace(settings, lora=lora, cache_tokens=cache_tokens, recompute=True)
            if _fits(configs, smaller):
                adapters = f" --lora {lora}" if lora != settings.lora else ""
                recompute = "" if settings.recompute else " --recompute"
                return f"try{adapters} --cache-tokens {cache_tokens}{recompute}"
    return "use a smaller --model"


def cache_for_evaluation(configs: list[Any], settings: Settings) -> int:
    """With no optimiser to hold, the cache may take half of what the weights leave."""
    device = pick_device(settings.device)
    width = 2 if settings.bf16 and has_bf16(device) else 4
    sizes = [_size(config, lora=0) for config in configs]
    weights = sum(size.weights for size in sizes) + max(sizes).weights  # and the sampler's copy
    spare = (memory_of(device) - width * weights) // 2
    tokens = spare // (width * max(size.cache for size in sizes))
    most = Settings.cache_tokens if device.type == "cuda" else 2**16  # more buys a CPU nothing
    return max(settings.context, min(tokens, most))


def disk_needed(configs: list[Any], settings: Settings) -> int:
    """Bytes in the run folder at its fullest, which is while a file stands beside its successor."""
    sizes = [_size(config, settings.lora) for config in configs]
    per_weight = 12 if settings.steps else 4  # fp32, and Adam's two moments once it has stepped
    checkpoint = per_weight * sum(size.trained for size in sizes)
    agents = [4 * size.weights for size in sizes]
    successor = max(checkpoint, *agents) if settings.steps else 0
    return int(_DISK_MARGIN * (checkpoint + sum(agents) + successor))


def check_disk(configs: list[Any], settings: Settings, folder: Path) -> None:
    ours = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    needed, have = disk_needed(configs, settings), free_disk(folder) + ours
    if needed > have:
        adapters = "" if settings.lora else ", add --lora 16"
        raise ValueError(
            f"this run needs {needed / GIB:.2f} GiB of disk, and {folder} has {have / GIB:.2f}: "
            f"free some{adapters} or choose another --out"
        )


class Choice(NamedTuple):
    preset: str
    changes: dict[str, Any]
    card: int  # GiB of GPU memory
    disk: int  # GiB, with the model's download


CHOICES = [
    Choice("paper", {}, card=76, disk=88),
    Choice("paper", {"lora": 16, "cache_tokens": 2**18}, card=21, disk=22),  # a "24 GB" card
    # It recomputes layers unless `recomputes` finds room.
    Choice("places", {"recompute": True, "cache_tokens": 2**15}, card=7, disk=8),
    Choice("tiny", {}, card=0, disk=0),
]


def choose(card: float, disk: float) -> tuple[Choice, str]:
    """The largest preset that so many GiB of GPU memory and of disk can hold, and why."""
    reason = f"the GPU has {card:.0f} GiB free" if card else "no GPU is in use"
    allowed = [choice for choice in CHOICES if choice.card <= card]
    chosen = next(choice for choice in allowed if choice.disk <= disk)
    if chosen != allowed[0]:
        reason += f", but the disk has {disk:.0f} GiB and a larger run needs {allowed[0].disk}"
    bf16 = has_bf16(pick_device("auto"))
    if "lora" in chosen.changes and not bf16:  # fp32 doubles the weights and the cache
        chosen = chosen._replace(changes={"lora": 16, "cache_tokens": 2**16})
    if chosen.preset != "paper" and card >= (9 if bf16 else 18):
        reason += (
            f". With {CHOICES[1].disk} GiB of disk, this GPU can also train the paper's models: "
            "`bash run.sh --preset paper --lora 16 --cache-tokens 65536`"
        )
    return chosen, reason
