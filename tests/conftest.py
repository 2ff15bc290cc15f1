import json
import os
import sys
from pathlib import Path

import pytest
import torch
import transformers

import msarl
from msarl_kit import cli

ROOT = Path(__file__).parents[1]
CLI = [sys.executable, str(ROOT / "msarl.py")]
DATA = Path(os.environ.get("MSARL_DATA") or ROOT.parent / "shared" / "data")
torch.set_num_threads(1)

# A run of a second or two. Its agents learn nothing useful, so `length_reward` gives them something to chase.
QUICK = dict(
    steps=2, questions=3, m=2, n=2, eval_size=4, warm_steps=3, helper_warm_steps=3, turn_tokens=20, helper_tokens=6,
    eval_every=0, save_every=1, device="cpu",
)  # fmt: skip


def quick(**changes):
    return msarl.preset("tiny", **QUICK | changes)


def flags(settings):
    return [part for key, value in settings.items() for part in ("--" + key.replace("_", "-"), str(value))]


def command(*arguments):
    cli.main(msarl.train, [str(argument) for argument in arguments])


def refusal(capsys, *arguments):
    """The one line with which a command stops."""
    with pytest.raises(SystemExit) as stop:
        command(*arguments)
    said = stop.value.code if isinstance(stop.value.code, str) else capsys.readouterr().err.strip()
    assert stop.value.code and "\n" not in said
    return said


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def save_problems(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def length_reward(leaf):
    return sum(len(text) for who, text in leaf.turns) % 3


def metrics(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if not key.startswith("seconds")} for row in rows]


def small_model(family="Llama", seed=0, **changes):
    torch.manual_seed(seed)
    shape = dict(
        vocab_size=40, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, max_position_embeddings=256, initializer_range=0.2, bos_token_id=1, eos_token_id=0,
    )  # fmt: skip
    if family == "Qwen3":
        shape["head_dim"] = 16  # not hidden / heads, as in the real one
    config = getattr(transformers, f"{family}Config")(**shape | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() == 1:  # biases and norms start at 0 and 1, where skipping them would not show
                weight += 0.2 * torch.randn_like(weight)
    return model


@pytest.fixture(scope="session")
def warm(tmp_path_factory):
    """Settings that start from toy agents who mostly know the format, so that their rollouts make real calls."""
    folder = tmp_path_factory.mktemp("warm")
    msarl.train(quick(steps=0, warm_steps=120, helper_warm_steps=60, warm_batch=4), folder)
    return dict(model=str(folder / "reasoner"), helper=str(folder / "helper"), warm_steps=0, helper_warm_steps=0)
