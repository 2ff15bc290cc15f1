"""A run in progress: its settings, its log, and a checkpoint from which it continues bit for bit.

The checkpoint is the one source of truth. It is replaced atomically, and the log and the saved
agents follow it. No random state is stored: each step seeds itself from the seed and its number.
"""

import copy
import fcntl
import json
import platform
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch.optim import Optimizer
from tqdm import tqdm

from msarl_kit import fingerprint, folders, format_1, machine, models, problems
from msarl_kit.display import notice, progress
from msarl_kit.settings import Settings, check, flag, task_for
from msarl_kit.signals import Signals
from msarl_kit.task import Reward
from rollout import Agent, Leaf, Task, Team
from sandbox import Sandbox


def refuse_changed_settings(folder: Path, stored: dict[str, Any], settings: Settings) -> None:
    then = Settings(**stored["settings"])
    paths, now = folders.paths_in(settings), folders.recorded(settings)
    changed = []
    for setting in fields(settings):
        name = setting.name
        old_path = stored["paths"].get(name) or folders.paths_in(then).get(name)
        is_same_path = name in paths and paths[name] == old_path
        if getattr(then, name) != now[name] and not is_same_path and not setting.metadata["free"]:
            changed.append(f"{flag(name)} {getattr(then, name)!r} (now {now[name]!r})")
    if changed:
        raise _changed(folder, ", ".join(changed))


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
        reward: Reward | None,
        listener: Callable[[dict[str, Any]], object] | None,
    ) -> None:
        check(settings)
        self.folder = Path(folder)
        self.settings = settings
        self.step = 0
        self.log: list[dict[str, Any]] = []
        self.fewest_calls: dict[str, int] = {}  # OTC's memory
        self.bar: tqdm | None = None
        self.reward = reward
        self._task = task_for(settings, task)
        self._signals = Signals()
        self.uninterrupted = self._signals.held
        self._answers: list[dict[str, Any]] = []  # a few from the last evaluation
        self.is_saved = True
        self._listeners = [listener] if listener else []
        self._checkpoint = self.folder / "checkpoint.pt"
        self._stored: dict[str, Any] = {}  # run.json, if there is a run to continue
        self._state: dict[str, Any] = {}  # and its checkpoint
        self._closing = ExitStack()
        versions = {package: version(package) for package in ("torch", "transformers")}
        self._record: dict[str, Any] = {
            "format": folders.FORMAT,
            "began_in_format": folders.FORMAT,
            "task": fingerprint.of_task(self._task),
            "reward": getattr(reward, "__name__", "custom") if reward else None,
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
            closing.enter_context(self._signals.caught())
            self._closing = closing.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        """However the run ends, its finished steps are kept, unless an update is half done."""
        with self._closing:
            is_whole = not self._signals.is_held and len(self._signals.received) < 2
            has_begun = self.log or self._signals.received  # a failed start claims no folder
            if is_whole and has_begun and not self.is_saved:
                notice(f"\nSaving step {self.step}. Press Ctrl-C again to stop without saving.")
                self.save()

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
            began_with = Settings(**stored["settings"])
            self.settings = format_1.with_its_own_defaults(began_with, self.settings)
        refuse_changed_settings(self.folder, stored, self.settings)
        if fingerprint.task_differs(stored["task"], self._task):
            raise _changed(self.folder, "another task (see --task, and run.json for its prompts)")
        then, now = stored["reward"], self._record["reward"]
        if then != now:
            raise _changed(self.folder, f"the reward function {then} (now {now})")
        for key in ("versions", "began_in_format"):
            self._record[key] = stored[key]

        state = folders.read_checkpoint(self.folder)
        if state["step"] > self.settings.steps:
            raise ValueError(
                f"{self.folder} is already at step {state['step']}, "
                f"past --steps {self.settings.steps}"
            )
        self._state = state
        self.step, self.log, self.fewest_calls = state["step"], state["log"], state["fewest_calls"]
        self._answers = state.get("answers", [])

    # ---- Starting ----

    def load(self, sandbox: Sandbox) -> tuple[Team, problems.Problems]:
        """The agents and their problems. Whatever can fail does so before any weights load."""
        settings = self.settings
        if settings.tensorboard:
            _summary_writer()
        if settings.lora and 0 < settings.lr <= Settings.lr:
            notice(f"--lr {settings.lr} is low for LoRA, which needs about 20 times as much.")
        sets = self._load_problems()
        configs = models.configs_in(settings)
        machine.check_memory(configs, settings)
        if not self._state or self.step < settings.steps:
            machine.check_disk(configs, settings, self.folder)

        team = models.load_team(settings, sandbox, self._task)
        sets = sets._replace(training=problems.trainable(team, sets.training))
        problems.warn_of_long(team, sets.held_out)
        self._sets = sets
        self._problems = fingerprint.of_problems(sets.training + sets.held_out, self._task)
        self._bases = {name: fingerprint.of_base(agent) for name, agent in team.learners.items()}
        self._starts = {name: fingerprint.of_start(agent) for name, agent in team.learners.items()}
        return team, sets

    def _load_problems(self) -> problems.Problems:
        settings = self.settings
        if not self._state:
            return problems.load_problems(settings, self._task)
        if self._stored["began_in_format"] == 1:
            held_out = problems.sample(problems.load(settings.eval_data), settings.eval_size)
            training = format_1.training_problems(settings, held_out)
            return problems.Problems(training, held_out, [], [])
        task = folders.task_for_reading(self._stored, self._task)
        return problems.load_problems(replace(settings, warm_data=""), task)

    def restore(self, team: Team, optimisers: dict[str, Optimizer]) -> bool:
        """Load the checkpoint, if there is one. Nothing is written until all of it has passed."""
        self._team, self._optimisers = team, optimisers
        continues = bool(self._state)
        if continues:
            self._refuse_changed_problems()
            self._load_weights()
            self._state = {}  # or the old checkpoint's file would stay on the disk, unlinked
            notice(f"Continuing {self.folder} from step {self.step}.")
            self._warn_of_changed_code()

        self._record["settings"] = folders.recorded(self.settings)
        self._record["paths"] = folders.paths_in(self.settings)
        folders.write_text(self.folder / "run.json", json.dumps(self._record, indent=2))
        # What was logged after the checkpoint is about to be done again.
        folders.write_rows(self.folder / "metrics.jsonl", self.log)
        for path in [*self.folder.glob("eval/step_*"), *self.folder.glob("trees/step_*")]:
            number = path.stem.removeprefix("step_")
            if number.isdigit() and int(number) > self.step:
                path.unlink()
        self._clear_half_written_files()
        saved_at = {folders.step_of(self.folder / name) for name in team.learners}
        if continues and saved_at != {self.step}:
            self._save_agents()  # the run died between its last checkpoint and this
        if self.settings.tensorboard:
            self._log_to_tensorboard()
        return continues

    def _refuse_changed_problems(self) -> None:
        if self._state["problems"] == self._problems:
            return
        then = Settings(**self._stored["settings"])
        found = self._sets.training + self._sets.held_out
        is_reread = "answers" not in self._state and format_1.were_read_in_part(found)
        if "bases" not in self._state:  # format 1
            is_reread |= format_1.files_are_untouched(then, self.settings, self._checkpoint)
        if is_reread:
            notice(
                "This release reads some of the run's problems differently, and goes on with that."
            )
            return
        raise ValueError(
            f"the problems differ from those that {self.folder} began with: use another --out"
        )

    def _warn_of_changed_code(self) -> None:
        # Only a notice, since a judge may be a model, or a reward may follow a schedule.
        held_out = self._sets.held_out
        count = fingerprint.count_rescored(self._answers, held_out, self._task, self.reward)
        if count:
            notice(
                f"Your task or reward now scores {count} of this run's {len(self._answers)} saved "
                "answers differently. If you did not mean to change it, stop the run now."
            )

    def _load_weights(self) -> None:
        old_names = models.names_in(folders.stored_settings(self._stored))
        names = zip(models.names_in(self.settings), old_names)
        for (name, agent), (model, old_model) in zip(self._team.learners.items(), names):
            ours, stored = _trained(agent), self._state["weights"][name]
            shapes = [
                {key: weight.shape for key, weight in each.items()} for each in (ours, stored)
            ]
            base = self._state.get("bases", self._bases)[name]
            start = self._state.get("starts", self._starts)[name]
            has_moved = model != old_model and not self.settings.lora  # LoRA's base is all frozen
            is_another = has_moved and start != self._starts[name]
            if shapes[0] != shapes[1] or base != self._bases[name] or is_another:
                raise ValueError(
                    f"{model} is not the base model that {self.folder} began with: "
                    "put that back, or use another --out"
                )
            for key, weight in ours.items():
                weight.copy_(stored[key])
            # A copy, because Adam would otherwise keep its state in the checkpoint's mapped file.
            moments = copy.deepcopy(self._state["optimisers"][name]["state"])
            optimiser = self._optimisers[name]
            optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
        if self.settings.lora and "bases" not in self._state:
            format_1.check_bases(self._team, self.folder)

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

    def save(self) -> None:
        if self.is_saved:
            return
        state = {
            "step": self.step,
            "log": self.log,
            "fewest_calls": self.fewest_calls,
            "answers": self._answers,
            "problems": self._problems,
            "bases": self._bases,
            "starts": self._starts,
            "weights": {name: _trained(agent) for name, agent in self._team.learners.items()},
            "optimisers": {name: each.state_dict() for name, each in self._optimisers.items()},
        }
        with self.uninterrupted():
            folders.write_whole(self._checkpoint, lambda file: torch.save(state, file))
            self.is_saved = True
            self._save_agents()

    def _save_agents(self) -> None:
        staging = self.folder / "agent.partial"
        for name, agent in self._team.learners.items():
            target = self.folder / name
            try:
                models.save_agent(agent, staging)
                target.mkdir(exist_ok=True)
                # The weights go last, so that whoever has them has the rest.
                for path in sorted(
                    staging.iterdir(), key=lambda path: path.suffix == ".safetensors"
                ):
                    path.replace(target / path.name)
                folders.write_text(target / "step.txt", f"{self.step}\n")
            except (OSError, SafetensorError) as error:
                raise OSError(
                    f"cannot write {target} (is the disk full?); the checkpoint is whole"
                ) from error
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def _clear_half_written_files(self) -> None:
        shutil.rmtree(self.folder / "agent.partial", ignore_errors=True)
        (self.folder / "checkpoint.pt.partial").unlink(missing_ok=True)
        for name in self._team.learners:
            for path in self.folder.glob(f"{name}/.tmp*"):  # safetensors' own name for one
                path.unlink()

    # ---- Stepping ----

    def steps(self) -> Iterator[int]:
        self.bar = progress(None, "RL", initial=self.step, total=self.settings.steps)
        self._closing.callback(self.bar.close)
        while self.step < self.settings.steps:
            yield self.step + 1  # `record` counts a step, once it is finished
            self.bar.update()
        self.bar.close()

    def due(self, every: int) -> bool:
        return self.step in (0, self.settings.steps) or (every > 0 and self.step % every == 0)

    @property
    def needs_evaluation(self) -> bool:
        is_done = bool(self.log) and self.log[-1]["split"] == "eval"
        return self.due(self.settings.eval_every) and not is_done

    def keep_answers(self, answers: list[Leaf]) -> None:
        self._answers = [fingerprint.keep(leaf) for leaf in answers[:32]]

    def record(self, split: str, figures: dict[str, Any]) -> None:
        self.step += split == "train"
        row = {"step": self.step, "split": split} | figures
        self.log.append(row)
        self.is_saved = False
        self._signals.is_held = False  # the step is whole now, even if a listener raises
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
