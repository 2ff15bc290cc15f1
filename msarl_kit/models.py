"""Getting models in and out of memory: loading, LoRA adapters and saving."""

import copy
import math
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Conv1D

from msarl_kit import gate, machine, toy
from msarl_kit.settings import Settings, task_for
from rollout import MATHS, Agent, Task, Team
from sandbox import Sandbox


class LoRA(nn.Module):
    """y = W x + B A x, with W frozen. B starts at zero, so training starts from the base model."""

    def __init__(self, base: Any, rank: int) -> None:
        super().__init__()
        self.base, self.flipped = base, isinstance(base, Conv1D)  # GPT-2's layer stores W^T
        outputs, inputs = (base.weight.T if self.flipped else base.weight).shape
        like: dict[str, Any] = dict(device=base.weight.device, dtype=torch.float32)
        bound = 1 / math.sqrt(inputs)
        self.a = nn.Parameter(torch.empty(rank, inputs, **like).uniform_(-bound, bound))
        self.b = nn.Parameter(torch.zeros(outputs, rank, **like))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + x @ self.a.T @ self.b.T

    def merged(self) -> Tensor:
        """W + B A. In fp32, because bf16 rounds a small update away."""
        with torch.autocast(self.a.device.type, enabled=False):
            change = self.b @ self.a
        return self.base.weight.float() + (change.T if self.flipped else change)

    # Some models, such as Mamba, read a layer's weight instead of calling it.
    weight = property(merged)
    bias = property(lambda self: self.base.bias)


def _with_adapters(base: Any, rank: int) -> Any:
    """A model with adapters of its own, whose frozen weights are the very tensors of `base`."""
    shared = {id(weight): weight for weight in base.parameters()}
    model = copy.deepcopy(base.requires_grad_(False), memo=shared)
    for parent in list(machine.layers_of(model).modules()):
        for name, child in list(parent.named_children()):
            if machine.is_linear(child):
                setattr(parent, name, LoRA(child, rank))
    return model


def names_in(settings: Settings) -> list[str]:
    """The Reasoner's model, and the Helper's if there is one."""
    if settings.mode == "msarl" and not settings.shared:
        return [settings.model, settings.helper or settings.model]
    return [settings.model]


def describe(name: str) -> tuple[Any, Any]:
    """A model's config and tokenizer: all that can be checked before its weights are fetched."""
    if name == "toy":
        return toy.config(), toy.tokenizer()
    path = Path(name)
    is_path = name.startswith((".", "/")) or len(path.parts) > 2
    if not path.exists() and (is_path or (path.parent.name and path.parent.is_dir())):
        raise ValueError(f"there is no run or model at {name}")
    if (path / "adapter_config.json").exists() and not any(path.glob("model*.safetensors")):
        raise ValueError(
            f"{name} is a PEFT adapter, not a whole model: merge it with peft's "
            f"AutoPeftModelForCausalLM.from_pretrained({name!r}).merge_and_unload(), "
            "then save that model and its tokenizer to one folder"
        )
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise _cannot_load(name, error) from error
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise _cannot_load(name, f"{config.model_type} is not a causal language model")
    if not tokenizer.chat_template or tokenizer.eos_token_id is None:
        raise ValueError(
            f"the model {name} has no chat template or no end token: use its instruct version"
        )
    return config, tokenizer


def configs_in(settings: Settings) -> list[Any]:
    return [describe(name)[0] for name in names_in(settings)]


def _cannot_load(name: str, cause: object) -> ValueError:
    first_line = str(cause).strip().partition("\n")[0]
    return ValueError(f"cannot load the model {name}: {first_line}")


def _load_weights(name: str, config: Any, dtype: torch.dtype) -> Any:
    if name == "toy":
        return AutoModelForCausalLM.from_config(config, dtype=dtype)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its table of odd tensors becomes our one line
    try:
        model, found = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=dtype,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except SafetensorError as error:
        raise _cannot_load(name, f"its safetensors file is cut or damaged ({error})") from error
    except OSError as error:
        raise _cannot_load(name, error) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    # transformers would fill the gaps with random weights, and carry on.
    misfits = {
        "missing": found["missing_keys"],
        "of the wrong shape": [key for key, *_ in found["mismatched_keys"]],
        "left over": [key for key in found["unexpected_keys"] if key.startswith("model.layers.")],
        "NaN or infinite": [key for key, x in model.named_parameters() if not x.sum().isfinite()],
    }
    for fault, keys in misfits.items():
        if keys:
            raise _cannot_load(name, f"{len(keys)} of its tensors are {fault}, such as {min(keys)}")
    return model


def load_team(
    settings: Settings, sandbox: Sandbox | None = None, task: Task = MATHS, *, training: bool = True
) -> Team:
    """The agents and limits that `settings` name. `sandbox` is the tool of a task that has none."""
    if isinstance(sandbox, Task):
        raise TypeError("load_team's second argument is a Sandbox: write task=...")
    transformers.logging.disable_progress_bar()
    device = machine.pick_device(settings.device)
    bf16 = settings.bf16 and machine.has_bf16(device)
    trains_every_weight = training and not settings.lora
    dtype = torch.bfloat16 if bf16 and not trains_every_weight else torch.float32

    torch.manual_seed(settings.seed)
    agents: list[Agent] = []
    bases: dict[str, Any] = {}
    for name in names_in(settings):
        config, tokenizer = describe(name)
        if name not in bases or trains_every_weight:
            bases[name] = _load_weights(name, config, dtype).to(device).eval()
        model = bases[name]
        if training and settings.lora:
            model = _with_adapters(model, settings.lora)
        agent = Agent(model, tokenizer, bf16=bf16, thinking=settings.thinking)
        was_checked = agents and name == settings.model  # the Helper starts as the Reasoner's twin
        agent.fast = agents[0].fast if was_checked else gate.passes(agent, name, settings, training)
        agents.append(agent)

    # A Team's limits, such as `context`, are the settings of the same names.
    names = {field.name for field in fields(Team)}
    limits: Any = {name: value for name, value in vars(settings).items() if name in names}
    limits["helper"] = agents[-1] if settings.mode == "msarl" else None  # not its name
    team = Team(reasoner=agents[0], sandbox=sandbox, task=task_for(settings, task), **limits)
    return team.without_tool() if settings.mode == "cot" else team


@torch.no_grad()
def plain_weights(agent: Agent) -> dict[str, Tensor]:
    """In fp32 on the CPU, under transformers' names, with any adapters merged."""
    model, weights = agent.model, {}
    saved = model.state_dict()  # it names the buffers that belong in a checkpoint
    for name, weight in [*model.named_parameters(), *model.named_buffers()]:
        dtype = torch.float32 if weight.is_floating_point() else weight.dtype
        if name in saved:
            weights[name.replace(".base.", ".")] = weight.to("cpu", dtype)
    for name, module in model.named_modules():
        if isinstance(module, LoRA):
            del weights[f"{name}.a"], weights[f"{name}.b"]
            weights[f"{name}.weight"] = module.merged().cpu()
    return weights


def save_agent(agent: Agent, folder: Path) -> None:
    """A plain transformers model, for `from_pretrained`."""
    config = copy.deepcopy(agent.model.config)
    with torch.device("meta"):
        plain = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    plain.generation_config = agent.model.generation_config
    plain.save_pretrained(folder, state_dict=plain_weights(agent))
    agent.tokenizer.save_pretrained(folder)
