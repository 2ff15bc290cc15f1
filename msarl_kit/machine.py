"""What this machine has, and whether a run fits it. All is worked out before any weights load."""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._dynamo  # torch 2.6 fails if it first imports this under torch.device("meta")
from torch import nn
from transformers import AutoModelForCausalLM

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
    if torch.cuda.is_available():
        try:
            torch.ones(1, device="cuda").add(1).item()  # a wheel may have no kernel for this card
            return
        except RuntimeError:
            pass
    elif os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not _driver_lists_a_gpu():
        return
    raise ValueError(
        f"there is a GPU, but torch {torch.__version__} cannot use it: "
        "`FRESH_TORCH=1 bash run.sh` installs one that suits the card, or add --device cpu"
    )


def _driver_lists_a_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True)
    return listing.stdout.startswith("GPU")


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
    layers = model.model.layers
    linears = [module for module in layers.modules() if isinstance(module, nn.Linear)]
    adapters = lora * sum(linear.in_features + linear.out_features for linear in linears)
    return _Size(
        weights=model.num_parameters(),
        trained=adapters or model.num_parameters(),
        cache=2 * len(layers) * layers[0].self_attn.k_proj.out_features,
        activations=4 * config.intermediate_size + 16 * config.hidden_size,
        layers=len(layers),
    )


def memory_needed(configs: list[Any], settings: Settings, bf16: bool) -> dict[str, int]:
    """Bytes at a run's peak. The agents take turns, and so do sampling and the update."""
    sizes = [_size(config, settings.lora) for config in configs]
    largest = max(sizes)
    width = 2 if bf16 else 4
    trained = sum(size.trained for size in sizes)
    frozen = sum(size.weights for size in sizes) if settings.lora else 0
    if settings.lora and settings.helper in ("", settings.model):
        frozen = largest.weights  # the two share one base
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
    Choice("paper", {}, card=75, disk=88),
    Choice("paper", {"lora": 16, "cache_tokens": 2**18}, card=21, disk=22),  # a "24 GB" card
    Choice("smol", {"recompute": True}, card=7, disk=8),  # unless `recomputes` finds room
    Choice("tiny", {}, card=0, disk=0),
]


def choose(card: float, disk: float) -> tuple[Choice, str]:
    """The largest preset that so many GiB of GPU memory and of disk can hold, and why."""
    reason = f"the GPU has {card:.0f} GiB free" if card else "no GPU is in use"
    allowed = [choice for choice in CHOICES if choice.card <= card]
    chosen = next(choice for choice in allowed if choice.disk <= disk)
    if chosen != allowed[0]:
        reason += f", but the disk has {disk:.0f} GiB and a larger run needs {allowed[0].disk}"
    return chosen, reason
