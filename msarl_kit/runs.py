"""A run in progress: its settings, its log, and a checkpoint from which it continues bit for bit.

The checkpoint is the one source of truth. It is replaced atomically, and the log and the saved
agents follow it. No random state is stored: each step seeds itself from the seed and its number.
"""

import copy
import fcntl
import json
import pickle
import platform
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch.optim import Optimizer
from tqdm import tqdm

from msarl_kit import fingerprint, folders, format_1, machine, models, problems
from msarl_kit.display import notice, progress
from msarl_kit.settings import Settings, check, flag
from rollout import Agent, Task, Team
from sandbox import Sandbox


def refuse_changed_settings(folder: Path, stored: dict[str, Any], settings: Settings) -> None:
    then = Settings(**stored["settings"])
    paths = folders.paths_in(settings)
    changed = []
    for setting in fields(settings):
        name = setting.name
        old, new = getattr(then, name), getattr(settings, name)
        old_path = stored["paths"].get(name) or folders.paths_in(then).get(name)
        is_same_path = name in paths and paths[name] == old_path
        if old != new and not is_same_path and not setting.metadata["free"]:
            changed.append(f"{flag(name)} {old!r} (now {new!r})")
    if changed:
        raise _changed(folder, ", ".join(changed))


def task_differs(stored: dict[str, Any], task: Task) -> bool:
    then, now = dict(stored["task"]), fingerprint.of_task(task)
    if not (then["own"] and now["own"]):
        return then["own"] != now["own"]
    if not _can_compare_code(stored):
        then["fingerprint"] = now["fingerprint"]
    return then != now


def _can_compare_code(stored: dict[str, Any]) -> bool:
    """Fingerprints are of bytecode, which each minor version of Python spells differently."""
    return stored.get("bytecode") == _bytecode()


def _bytecode() -> str:
    return ".".join(platform.python_version_tuple()[:2])


def _changed(folder: Path, what: str) -> ValueError:
    return ValueError(f"{folder} was run with {what}: change that back, or use another --out")


def _trained(agent: Agent) -> dict[str, torch.Tensor]:
    named = agent.model.named_parameters()
    return {name: weight.detach() for name, weight in named if weight.requires_grad}


class Run:
    def __init__(
        self,
        folder: str | Path,
        settings: Settings,
        task: Task,
        reward: Callable[..., float] | None,
        listener: Callable[[dict[str, Any]], object] | None,
    ) -> None:
        check(settings)
        self.folder = Path(folder)
        self.settings = settings
        self.step = 0
        self.log: list[dict[str, Any]] = []
        self.fewest_calls: dict[str, int] = {}  # OTC's memory
        self.bar: tqdm | None = None
        self._task = task
        self._listeners = [listener] if listener else []
        self._checkpoint = self.folder / "checkpoint.pt"
        self._stored: dict[str, Any] = {}  # run.json, if there is a run to continue
        self._state: dict[str, Any] = {}  # and its checkpoint
        self._closing = ExitStack()
        versions = {package: version(package) for package in ("torch", "transformers")}
        self._record: dict[str, Any] = {
            "format": folders.FORMAT,
            "began_in_format": folders.FORMAT,
            "task": fingerprint.of_task(task),
            "reward": getattr(reward, "__name__", "custom") if reward else None,
            "reward_fingerprint": fingerprint.of_function(reward),
            "bytecode": _bytecode(),
            "versions": {"python": platform.python_version()} | versions,
        }

    def __enter__(self) -> "Run":
        with ExitStack() as closing:
            closing.enter_context(self._locked())
            if self._checkpoint.exists():
                self._open_stored_run()
            elif (self.folder / "reasoner").exists():
                raise ValueError(
                    f"{self.folder} holds trained agents but no checkpoint.pt: choose another --out"
                )
            self._closing = closing.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.close()

    def _locked(self) -> Any:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            present = {path.name for path in self.folder.iterdir()} - {".lock", "run.json.partial"}
            if present and "run.json" not in present:
                raise ValueError(
                    f"{self.folder} holds other files and is not a run: choose another --out"
                )
            lock = (self.folder / ".lock").open("w")
        except OSError as error:
            raise ValueError(f"cannot write to --out {self.folder}: {error.strerror}") from error
        if present:
            folders.describe(self.folder)  # another program's run.json is not ours to replace
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # let go by the kernel, however we end
        except BlockingIOError as error:
            lock.close()
            raise ValueError(f"another process is training in {self.folder}") from error
        except OSError as error:
            lock.close()
            raise ValueError(
                f"the disk of {self.folder} cannot lock files ({error.strerror}): "
                "choose an --out on another"
            ) from error
        return lock

    def _open_stored_run(self) -> None:
        stored = self._stored = folders.describe(self.folder)
        if stored["began_in_format"] == 1:
            then = Settings(**stored["settings"])
            self.settings = format_1.with_its_own_defaults(then, self.settings)
        refuse_changed_settings(self.folder, stored, self.settings)
        if task_differs(stored, self._task):
            raise _changed(self.folder, "another task (see --task, and run.json for its prompts)")
        self._refuse_changed_reward(stored)
        for key in ("versions", "began_in_format"):
            self._record[key] = stored[key]

        try:
            state = torch.load(self._checkpoint, map_location="cpu", weights_only=True, mmap=True)
        except (RuntimeError, OSError, pickle.UnpicklingError) as error:
            raise ValueError(
                f"{self._checkpoint} is damaged, or holds more than tensors and plain data"
            ) from error
        if state["step"] > self.settings.steps:
            raise ValueError(
                f"{self.folder} is already at step {state['step']}, "
                f"past --steps {self.settings.steps}"
            )
        self._state = state
        self.step, self.log, self.fewest_calls = state["step"], state["log"], state["fewest_calls"]

    def _refuse_changed_reward(self, stored: dict[str, Any]) -> None:
        then, now = stored["reward"], self._record["reward"]
        if then != now:
            raise _changed(self.folder, f"the reward function {then} (now {now})")
        is_same_code = stored.get("reward_fingerprint") == self._record["reward_fingerprint"]
        if _can_compare_code(stored) and not is_same_code:
            raise _changed(self.folder, f"other code in the reward function {then}")

    # ---- Starting ----

    def load(self, sandbox: Sandbox) -> tuple[Team, problems.Problems]:
        """The agents and their problems. Whatever can fail does so before any weights load."""
        settings = self.settings
        if settings.tensorboard:
            _summary_writer()
        sets = self._load_problems()
        configs = models.configs_in(settings)
        machine.check_memory(configs, settings)
        if not self._state or self.step < settings.steps:
            machine.check_disk(configs, settings, self.folder)

        team = models.load_team(settings, sandbox, self._task)
        sets = sets._replace(training=problems.trainable(team, sets.training))
        problems.warn_of_long(team, sets.held_out)
        self._problems = fingerprint.of_problems(sets.training + sets.held_out)
        self._bases = {name: fingerprint.of_base(agent) for name, agent in team.agents.items()}
        return team, sets

    def _load_problems(self) -> problems.Problems:
        settings = self.settings
        if not self._state:
            return problems.load_problems(settings, self._task)
        if self._stored["began_in_format"] == 1:
            held_out = problems.load(settings.eval_data, settings.eval_size)
            training = format_1.training_problems(settings, held_out)
            return problems.Problems(training, held_out, [], [])
        return problems.load_problems(replace(settings, warm_data=""), self._task)

    def restore(self, team: Team, optimisers: dict[str, Optimizer]) -> bool:
        """Load the checkpoint, if there is one. Nothing is written until all of it has passed."""
        continues = bool(self._state)
        if continues:
            self._refuse_changed_problems()
            self._load_weights(team, optimisers)
            self._state = {}  # or the old checkpoint's file would stay on the disk, unlinked
            notice(f"Continuing {self.folder} from step {self.step}.")

        settings = {"settings": asdict(self.settings), "paths": folders.paths_in(self.settings)}
        folders.write_text(self.folder / "run.json", json.dumps(self._record | settings, indent=2))
        # What was logged after the checkpoint is about to be done again.
        folders.write_rows(self.folder / "metrics.jsonl", self.log)
        for path in self.folder.glob("eval/step_*"):
            number = path.stem.removeprefix("step_")
            if number.isdigit() and int(number) > self.step:
                path.unlink()
        self._clear_half_written_files(team)
        if continues and self.step == self.settings.steps and not self._agents_are_saved(team):
            self._save_agents(team)  # the run died between its last checkpoint and this
        if self.settings.tensorboard:
            self._log_to_tensorboard()
        return continues

    def _refuse_changed_problems(self) -> None:
        if self._state["problems"] == self._problems:
            return
        then = Settings(**self._stored["settings"])
        is_format_1 = "bases" not in self._state
        if is_format_1 and format_1.files_are_untouched(then, self.settings, self._checkpoint):
            notice(
                "This release reads some of the run's problems differently, and goes on with that."
            )
            return
        raise ValueError(
            f"the problems differ from those that {self.folder} began with: use another --out"
        )

    def _load_weights(self, team: Team, optimisers: dict[str, Optimizer]) -> None:
        for (name, agent), model in zip(team.agents.items(), models.names_in(self.settings)):
            ours, stored = _trained(agent), self._state["weights"][name]
            shapes = [
                {key: weight.shape for key, weight in each.items()} for each in (ours, stored)
            ]
            base = self._state.get("bases", self._bases)[name]
            if shapes[0] != shapes[1] or base != self._bases[name]:
                raise ValueError(
                    f"{model} is no longer the base model that {self.folder} began with: "
                    "put that back, or use another --out"
                )
            for key, weight in ours.items():
                weight.copy_(stored[key])
            # A copy, because Adam would otherwise keep its state in the checkpoint's mapped file.
            optimisers[name].load_state_dict(copy.deepcopy(self._state["optimisers"][name]))
        if self.settings.lora and "bases" not in self._state:
            format_1.check_bases(team, self.folder)

    def _log_to_tensorboard(self) -> None:
        first_step = self.step + 1 if self.log else 0
        writer = _summary_writer()(self.folder / "tensorboard", purge_step=first_step)
        self._closing.callback(writer.close)

        def write(row: dict[str, Any]) -> None:
            for key, value in row.items():
                if key not in ("step", "split") and value is not None:
                    writer.add_scalar(f"{row['split']}/{key}", value, row["step"])

        self._listeners.append(write)

    # ---- Saving ----

    def save(self, team: Team, optimisers: dict[str, Optimizer]) -> None:
        state = {
            "step": self.step,
            "log": self.log,
            "fewest_calls": self.fewest_calls,
            "problems": self._problems,
            "bases": self._bases,
            "weights": {name: _trained(agent) for name, agent in team.agents.items()},
            "optimisers": {name: optimiser.state_dict() for name, optimiser in optimisers.items()},
        }
        folders.write_whole(self._checkpoint, lambda file: torch.save(state, file))
        self._save_agents(team)

    def _save_agents(self, team: Team) -> None:
        staging = self.folder / "agent.partial"
        for name, agent in team.agents.items():
            target = self.folder / name
            try:
                models.save_agent(agent, staging)
                target.mkdir(exist_ok=True)
                # The weights go last, so that whoever has them has the rest.
                for path in sorted(
                    staging.iterdir(), key=lambda path: path.suffix == ".safetensors"
                ):
                    path.replace(target / path.name)
            except (OSError, SafetensorError) as error:
                raise OSError(
                    f"cannot write {target} (is the disk full?); the checkpoint is whole"
                ) from error
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def _agents_are_saved(self, team: Team) -> bool:
        saved_at = self._checkpoint.stat().st_mtime_ns
        files = [self.folder / name / "model.safetensors" for name in team.agents]
        return all(path.exists() and path.stat().st_mtime_ns > saved_at for path in files)

    def _clear_half_written_files(self, team: Team) -> None:
        shutil.rmtree(self.folder / "agent.partial", ignore_errors=True)
        (self.folder / "checkpoint.pt.partial").unlink(missing_ok=True)
        for name in team.agents:
            for path in self.folder.glob(f"{name}/.tmp*"):  # safetensors' own name for one
                path.unlink()

    # ---- Stepping ----

    def steps(self) -> Iterator[int]:
        self.bar = progress(None, "RL", initial=self.step, total=self.settings.steps)
        self._closing.callback(self.bar.close)
        while self.step < self.settings.steps:
            self.step += 1
            yield self.step
            self.bar.update()
        self.bar.close()

    def due(self, every: int) -> bool:
        return self.step == self.settings.steps or (every > 0 and self.step % every == 0)

    def record(self, split: str, figures: dict[str, Any]) -> None:
        row = {"step": self.step, "split": split} | figures
        self.log.append(row)
        with (self.folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")
        for listener in self._listeners:
            listener(dict(row))  # a copy, since wandb adds to what it is given


def _summary_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ValueError("--tensorboard needs its package: pip install tensorboard") from error
    return SummaryWriter
