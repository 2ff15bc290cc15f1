"""Continuing a run of an earlier format, whose release recorded, read and held out less."""

import os
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from data import Problem
from msarl_kit import models, problems
from msarl_kit.settings import Settings
from rollout import Team

# (then, now) for each value that a preset has changed since.
_MOVED: dict[str, list[tuple[object, object]]] = {
    "turn_tokens": [(1024, 2048), (64, 256)],
    "helper_tokens": [(24, 32)],
    "context": [(512, 768)],
    "warm_data": [("gsm8k_train", "tora_gsm8k")],
    "timeout": [(2.0, 5.0)],
    "warm_steps": [(40, 50), (1000, 2000)],
}


def with_its_own_defaults(stored: Settings, given: Settings) -> Settings:
    """So that the `preset(...)` that began a run still continues it."""
    for name, moves in _MOVED.items():
        then, now = getattr(stored, name), getattr(given, name)
        if (then, now) in moves:
            given = replace(given, **{name: then})
    return given


def training_problems(settings: Settings, held_out: list[Problem]) -> list[Problem]:
    """Only the evaluation's sample was kept out of training, and only where the text was equal."""

    def key(problem: Problem) -> str:
        return "".join(problem.question.casefold().split())

    seen = set(map(key, held_out))
    return [problem for problem in problems.load(settings.train_data) if key(problem) not in seen]


def were_read_in_part(found: list[Problem]) -> bool:
    """Formats 1 and 2 left out earlier messages, Alpaca's input and answers joined by a mark."""
    for problem in found:
        columns = {str(name).lower() for name, cell in problem.row.items() if cell}
        is_joined = problem.alternatives and "<|" in str(problem.row)
        if problem.messages or is_joined or columns >= {"instruction", "input"}:
            return True
    return False


def files_are_untouched(stored: Settings, given: Settings, checkpoint: Path) -> bool:
    """If so, problems that differ do so because we have since corrected how a file is read."""
    names = (problems.name_of(given.train_data), problems.name_of(given.eval_data))
    if names != (stored.train_data, stored.eval_data):
        return False
    times = [os.path.getmtime(name) for name in names if os.path.exists(name)]
    return bool(times) and max(times) < checkpoint.stat().st_mtime


def check_bases(team: Team, folder: Path) -> None:
    """The adapters' base has no fingerprint. But merged, they must give the saved agents."""
    for name, agent in team.learners.items():
        try:
            saved = safe_open(folder / name / "model.safetensors", "pt")
        except (OSError, SafetensorError):
            continue  # there is nothing to overwrite
        for key, weight in models.plain_weights(agent).items():
            rounding = weight.abs().max().item() / 128  # another device may have loaded it in bf16
            if not torch.allclose(saved.get_tensor(key), weight, atol=rounding):
                raise ValueError(
                    f"{folder / name} was not made from this base model: put back the one that the "
                    f"run began with, or, if this is it, move {folder / name} away"
                )
