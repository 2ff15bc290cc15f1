"""A run in progress: its log, its evaluations, and a checkpoint that continues it bit for bit.

The checkpoint is the one source of truth. It is replaced atomically, and the other files follow
it. No random state is stored: each step seeds itself from the seed and its number.
"""

import copy
import fcntl
import hashlib
import json
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from data import Problem
from msarl_kit import evaluation, folders, models, problems, report
from msarl_kit.folders import Record
from msarl_kit.problems import Problems
from msarl_kit.settings import PRESETS, Settings, check, flag, preset, seed_for
from rollout import Agent, Leaf, Team
from tool_task import Task, rewards_of


class Run:
    def __init__(
        self, out: str | Path, settings: Settings, task: Task | None, reward: Any, log: Any
    ) -> None:
        check(settings)
        self.folder, self.settings, self.step = Path(out), settings, 0
        self.fewest_calls: dict[str, int] = {}  # OTC's memory
        self._task, self._reward = problems.task_for(settings, task), reward
        self._listeners: list[Callable[[Record], object]] = [log] if log else []
        self._log: list[Record] = []
        self._closing = ExitStack()
        self._is_saved = self._is_whole = True  # the weights are not whole in mid-update
        self._signal = 0  # one that came meanwhile
        self._record: Record = {
            "began_in_format": folders.FORMAT,
            "task": folders.of_task(self._task, self._task != problems.task_for(settings, None)),
            "reward": getattr(reward, "__name__", "custom") if reward else None,
            "versions": {name: version(name) for name in ("torch", "transformers")},
            "code": [],
            "baseline": 0,  # the evaluation that counts as "before"
        }

    def __enter__(self) -> "Run":
        with ExitStack() as closing:
            self._claim_folder(closing)
            self.is_new = not (self.folder / "checkpoint.pt").exists()
            if not self.is_new:
                self._open_stored_run()
            elif (self.folder / "reasoner").exists():
                raise ValueError(f"{self.folder} has agents but no checkpoint: use another --out")
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) in (signal.default_int_handler, signal.SIG_DFL):
                    with suppress(ValueError):  # only the main thread has signals
                        closing.callback(signal.signal, number, signal.signal(number, self._stop))
            self._closing = closing.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        """However the run ends, its finished steps are kept. A failed start claims no folder."""
        with self._closing:
            if self._is_whole and not self._is_saved and (self._log or self._signal):
                print(f"\nSaving step {self.step}.", file=sys.stderr)
                self._signal = 0
                self._save()

    def _stop(self, number: int, frame: object = None) -> None:
        self._signal = number
        if self._is_whole:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        self._is_whole = False
        yield
        self._is_whole = True
        if self._signal:
            self._stop(self._signal)

    # ---- Starting ----

    def _claim_folder(self, closing: ExitStack) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        present = {path.name for path in self.folder.iterdir()} - {".lock", "run.json.partial"}
        if "run.json" in present:
            folders.describe(self.folder)  # another program's run.json is not ours to replace
        elif present:
            raise ValueError(f"{self.folder} holds other files and is no run: use another --out")
        lock = closing.enter_context((self.folder / ".lock").open("w"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            cause = "another process is training there, or its disk cannot lock files"
            raise ValueError(f"cannot lock {self.folder}: {cause}") from error

    def _open_stored_run(self) -> None:
        stored = folders.describe(self.folder)
        self._began_with = then = folders.stored_settings(stored)
        given = self.settings
        if stored["began_in_format"] < folders.FORMAT and given.preset:
            # Presets change between releases, so what is left to one keeps the run's own value.
            usual = vars(preset(given.preset, mode=given.mode, lora=given.lora))
            left = [key for key in PRESETS["smol"] if vars(given)[key] == usual[key]]
            given = replace(given, **{key: vars(then)[key] for key in left if key != "steps"})
        self.settings = given

        old = stored["settings"] | stored["task"] | {"reward": stored["reward"]}
        new = folders.of_settings(given) | self._record["task"] | {"reward": self._record["reward"]}
        free = [setting.name for setting in fields(given) if setting.metadata["free"]]
        for key, path in folders.paths_in(given).items():
            if path == stored["paths"].get(key):  # the same file, named from another folder
                free.append(key)
        for key in old:
            if old[key] != new.get(key, old[key]) and key not in free:
                what = flag(key) if key in vars(given) else f"another task (--task) whose {key} is"
                cause = f"{self.folder} was run with {what} {old[key]!r} (now {new[key]!r})"
                raise ValueError(f"{cause}: change that back, or use another --out")
        self._record = stored | {"task": self._record["task"]}

    def load_problems(self) -> Problems:
        warm_data = self.settings.warm_data if self.is_new else ""
        settings = replace(self.settings, warm_data=warm_data)
        return folders.problems_of(self._record, settings, self._task)

    def begin(self, team: Team, optimisers: Record, sets: Problems) -> Problems:
        """Load the checkpoint, if there is one. Nothing is written until all of it has passed."""
        self._team, self._optimisers = team, optimisers
        self._agents = {name: team.agents[name] for name in optimisers}
        training = problems.that_fit(team, sets.training, "training", may_skip=True)
        self._held_out = problems.that_fit(team, sets.held_out, "held-out", not self.is_new)
        self._fingerprints: Record = {
            "problems": problems.hash_of(training + sets.held_out, self._task),
            "bases": {name: _base_of(agent) for name, agent in self._agents.items()},
            "starts": {name: _start_of(agent) for name, agent in self._agents.items()},
        }
        if not self.is_new:
            self._restore(folders.read_checkpoint(self.folder))
        self._check_disk()
        if self.settings.tensorboard:
            self._log_to_tensorboard()

        self._write_start(training + sets.worked)
        return sets._replace(training=training)

    def _write_start(self, learnt: list[Problem]) -> None:
        """Bring the folder's other files into line with the checkpoint."""
        self._needs_baseline = self.is_new or not self._baseline_holds()
        if self._needs_baseline:
            self._record["baseline"] = self.step
        if (code := folders.code_in_use()) not in self._record["code"]:
            self._record["code"].append(code)
        self._record |= dict(format=folders.FORMAT, paths=folders.paths_in(self.settings))
        self._record["settings"] = folders.of_settings(self.settings)
        folders.write_text(self.folder / "run.json", json.dumps(self._record, indent=2))

        # What was logged after the checkpoint is about to be done again.
        folders.write_rows(self.folder / "metrics.jsonl", self._log)
        for path in self.folder.glob("*/step_*"):
            if path.stem[5:].isdigit() and int(path.stem[5:]) > self.step:
                path.unlink()
        if self.is_new:
            folders.write_rows(self.folder / "learnt.jsonl", list(map(folders.of_problem, learnt)))
        elif any(folders.step_of(self.folder / name) != self.step for name in self._agents):
            self._save_agents()  # the run died between its last checkpoint and these

    def _restore(self, state: Record) -> None:
        self.step, self._log, self.fewest_calls = state["step"], state["log"], state["fewest_calls"]
        if self.step > self.settings.steps:
            raise ValueError(f"{self.folder} is already at step {self.step}, which is past --steps")
        then, now = self._began_with, self.settings
        if state["problems"] != self._fingerprints["problems"]:
            # An earlier release may have read the same files in another way.
            names = [folders.of_settings(each) for each in (then, now)]
            is_renamed = any(names[0][key] != names[1][key] for key in ("train_data", "eval_data"))
            if "format" in state or is_renamed:
                raise ValueError(f"the problems differ from those that {self.folder} began with")
            print("Some of the run's problems now read differently.", file=sys.stderr)

        state = self._fingerprints | state  # format 1 has no bases or starts
        for name, agent in self._agents.items():
            has_moved = now.learners[name] != then.learners[name] and not now.lora
            keys = ["bases", "starts"] if has_moved else ["bases"]
            is_same = all(state[key][name] == self._fingerprints[key][name] for key in keys)
            if not is_same or _is_another_base(agent, self.folder / name):
                raise ValueError(f"{now.learners[name]} is not the base model of {self.folder}")
            for key, weight in _trained(agent).items():
                weight.copy_(state["weights"][name][key])
            # A copy, because Adam would otherwise keep its state in the checkpoint's mapped file.
            moments = copy.deepcopy(state["optimisers"][name]["state"])
            optimiser = self._optimisers[name]
            optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
        print(f"Continuing {self.folder} from step {self.step}.", file=sys.stderr)

    def _baseline_holds(self) -> bool:
        """A mended tool or grader must not pass for learning."""
        saved = folders.read_rows(self.folder / f"eval/step_{self._record['baseline']}.jsonl")
        holds = evaluation.replays(self._team, self._held_out, saved)
        if saved and not holds:
            print(f"The task has changed, so gains count from step {self.step}.", file=sys.stderr)
        return holds

    def _check_disk(self) -> None:
        """The folder is fullest while a checkpoint of 12 bytes a weight stands beside the next."""
        needed = 0
        for agent in self._agents.values():
            needed += 24 * sum(map(torch.numel, _trained(agent).values()))
            needed += 4 * agent.model.num_parameters()
        used = sum(path.stat().st_size for path in self.folder.rglob("*"))
        if self.step < self.settings.steps and needed > shutil.disk_usage(self.folder).free + used:
            cure = "free some, add --lora 16, or use another --out"
            raise ValueError(f"this run needs {needed / 2**30:.1f} GiB of disk: {cure}")

    def _log_to_tensorboard(self) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise ValueError("--tensorboard needs its package: pip install tensorboard") from error
        first_new_step = self.step + 1 if self._log else 0
        writer = SummaryWriter(self.folder / "tensorboard", purge_step=first_new_step)
        self._closing.callback(writer.close)

        def write(row: Record) -> None:
            for key, value in row.items():
                if key not in ("step", "split") and value is not None:
                    writer.add_scalar(f"{row['split']}/{key}", value, row["step"])

        self._listeners.append(write)

    # ---- Logging and saving ----

    def log_step(self, leaves: list[Leaf], health: dict[str, Record]) -> None:
        row = evaluation.figures(leaves) | evaluation.group_figures(leaves, self.settings)
        for name, values in health.items():
            row |= {f"{name}_{key}": value for key, value in values.items()}
        row |= {f"seconds_{phase}": seconds for phase, seconds in self._team.seconds.items()}
        trees = report.trees_to_keep(leaves, self.settings)
        folders.write_rows(self.folder / f"trees/step_{self.step}.jsonl", trees)
        self._append("train", row)

    def _append(self, split: str, figures: Record) -> None:
        row = {"step": self.step, "split": split} | figures
        self._log.append(row)
        self._is_saved, self._is_whole = False, True  # even if a listener raises
        self._team.seconds.clear()
        with (self.folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")
        tqdm.write(report.line_for(row))
        for listener in self._listeners:
            listener(dict(row))  # a copy, since wandb adds to what it is given

    def evaluate_and_save(self) -> None:
        """Each only if it is due."""

        def is_due(every: int) -> bool:
            is_first_or_last = self.step in (0, self.settings.steps)
            return is_first_or_last or (every > 0 and self.step % every == 0)

        if not self._log:  # the warm start is worth keeping
            self._is_saved = False
        is_done = self._log and self._log[-1]["split"] == "eval"
        if self._needs_baseline or (is_due(self.settings.eval_every) and not is_done):
            answers = evaluation.answer_greedily(self._team, self._held_out)
            for leaf, earned in zip(answers, rewards_of(answers, self._reward)):
                leaf.reward = earned
            saved = list(map(folders.of_leaf, answers))
            folders.write_rows(self.folder / f"eval/step_{self.step}.jsonl", saved)
            self._append("eval", evaluation.figures(answers) | report.by_level(saved))
            report.write_page(self.folder)
            report.draw([self.folder], self.folder / "curves.png")
            self._needs_baseline = False
        if is_due(self.settings.save_every) and not self._is_saved:
            self._save()

    def _save(self) -> None:
        state = {"format": folders.FORMAT, "step": self.step, "log": self._log}
        state |= self._fingerprints | {"fewest_calls": self.fewest_calls}
        state["weights"] = {name: _trained(agent) for name, agent in self._agents.items()}
        state["optimisers"] = {name: each.state_dict() for name, each in self._optimisers.items()}
        with self.uninterrupted():
            folders.write_whole(self.folder / "checkpoint.pt", lambda file: torch.save(state, file))
            self._is_saved = True
            self._save_agents()

    def _save_agents(self) -> None:
        staging = self.folder / "agent.partial"
        for name, agent in self._agents.items():
            shutil.rmtree(staging, ignore_errors=True)
            try:
                models.save_agent(agent, staging)
            except SafetensorError as error:
                raise OSError(f"cannot write {staging} (is the disk full?)") from error
            for path in filter(Path.is_file, list(staging.rglob("*"))):
                os.renames(path, self.folder / name / path.relative_to(staging))
            folders.write_text(self.folder / name / "step.txt", f"{self.step}\n")

    def finish(self) -> None:
        print(report.summary(self.folder))


def _trained(agent: Agent) -> dict[str, torch.Tensor]:
    named = agent.model.named_parameters()
    return {name: weight.detach() for name, weight in named if weight.requires_grad}


def _base_of(agent: Agent) -> str:
    """All that a checkpoint takes on trust: the vocabulary, and any frozen weights."""
    digest = hashlib.sha256(repr(sorted(agent.tokenizer.get_vocab().items())).encode())
    for weight in agent.model.parameters():
        if not weight.requires_grad:
            rounded = weight.to("cpu", torch.bfloat16)  # as another device may have loaded it
            digest.update(rounded.contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _start_of(agent: Agent) -> int:
    """A few of every tensor's numbers: enough to know a model again under another name."""
    return seed_for([weight.flatten()[:16].tolist() for weight in agent.model.parameters()])


def _is_another_base(agent: Agent, saved: Path) -> bool:
    """Format 1 has no fingerprint of the base. But adapters leave its embeddings as they were."""
    name, weight = next(agent.model.named_parameters())
    if weight.requires_grad or not (saved / "model.safetensors").exists():
        return False
    stored = safe_open(saved / "model.safetensors", "pt").get_tensor(name)
    return not torch.equal(stored.bfloat16(), weight.cpu().bfloat16())
