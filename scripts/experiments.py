"""The toy's tables in docs/results.md. Finished runs are kept, so stop it at will.

    python scripts/experiments.py [--seeds 3] [--jobs 2]

Each arm is `msarl train --preset tiny --seed S` with a few flags, on one thread. Arms that would
make the same warm start share one, which gives the same run as making it again.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from compare import cost

import msarl
from msarl_kit import pictures, problems
from msarl_kit.folders import read_rows, save_trajectories
from rollout import MATHS
from sandbox import Result, Sandbox

CHAINS = dict(train_data="toy2_train", warm_data="toy2_train", eval_data="toy2_test", max_calls=3)
WARM_STARTS: dict[str, dict[str, Any]] = {
    "msarl": {},
    "tool": dict(mode="tool"),
    "cot": dict(mode="cot"),
    "chains": dict(warm_steps=1600, **CHAINS),  # this Reasoner has more moves to learn
}
ARMS: dict[str, tuple[str, dict[str, Any]]] = {  # each one's warm start, and what it switches
    "cot": ("cot", {}),
    "tool": ("tool", {}),
    "msarl": ("msarl", {}),
    "frozen-helper": ("msarl", dict(freeze_helper=True)),
    "flat-advantage": ("msarl", dict(flat_advantage=True)),
    "tool-otc": ("tool", dict(otc="group")),
    "msarl-otc": ("msarl", dict(otc="group")),
    "msarl-lora": ("msarl", dict(lora=8, lr=2e-3, helper_lr=2e-3)),
    "chains": ("chains", {}),
    "chains-otc": ("chains", dict(otc="group")),
}
Rows = list[dict[str, Any]]


def run(folder: Path, settings: msarl.Settings) -> float:
    """Train and evaluate, unless that is done already. Returns the seconds that training took."""
    record = folder / "seconds.json"
    if not record.exists():
        start = time.perf_counter()
        # The loop would also evaluate before RL, which arms that share a warm start need not do.
        msarl.train(replace(settings, eval_size=1, eval_every=0), folder)
        seconds = time.perf_counter() - start
        evaluate(folder, settings, "held_out.jsonl")
        record.write_text(json.dumps(seconds))
    return json.loads(record.read_text())


def from_agents_of(folder: Path, settings: msarl.Settings) -> msarl.Settings:
    helper = str(folder / "helper") if settings.mode == "msarl" else ""
    reasoner = str(folder / "reasoner")
    return replace(settings, model=reasoner, helper=helper, warm_steps=0, helper_warm_steps=0)


def evaluate(folder: Path, settings: msarl.Settings, name: str, misdeliver: bool = False) -> None:
    def anothers_output(calls: list[str]) -> list[Result]:
        return sandbox.run_batch(calls[1:] + calls[:1])

    task = replace(MATHS, tool=anothers_output) if misdeliver else MATHS
    with Sandbox() as sandbox:
        team = msarl.load_team(from_agents_of(folder, settings), sandbox, task, training=False)
        leaves = msarl.answer_greedily(team, problems.load(settings.eval_data))
    save_trajectories(folder / name, leaves)


def arms_from(out: Path, start: str, seed: int) -> None:
    settings = msarl.preset("tiny", device="cpu", seed=seed, **WARM_STARTS[start])
    warm = out / f"warm-{start}-{seed}"
    warm_seconds = run(warm, replace(settings, steps=0))
    base = from_agents_of(warm, settings)
    for arm, (its_start, changes) in ARMS.items():
        if its_start == start:
            run(out / f"{arm}-{seed}", replace(base, **changes))
    if start == "msarl":
        trained = out / f"msarl-{seed}"
        if not (trained / "misdelivered.jsonl").exists():
            evaluate(trained, base, "misdelivered.jsonl", misdeliver=True)
        # Imitation goes on for as many seconds as RL took, on freshly drawn examples.
        _, rl_seconds = cost(trained)
        steps = round(settings.warm_steps * rl_seconds / warm_seconds)
        more = replace(base, steps=0, seed=seed + 1000, warm_steps=steps, helper_warm_steps=steps)
        run(out / f"more-imitation-{seed}", more)


# ---- The report ----


def training(folder: Path) -> Rows:
    return [row for row in read_rows(folder / "metrics.jsonl") if row["split"] == "train"]


def spread(values: list[float], digits: int) -> str:
    deviation = stdev(values) if len(values) > 1 else 0
    return f"{fmean(values):.{digits}f} ± {deviation:.{digits}f}"


def over_seeds(files: list[Path], key: str, level: str = "") -> str:
    """The mean of `correct`, in percent, or of `calls`."""
    means = []
    for file in files:
        values = [row[key] for row in read_rows(file) if level in ("", row["level"])]
        if not values:
            return "-"
        means.append(fmean(values))
    return spread([100 * mean for mean in means], 1) if key == "correct" else spread(means, 2)


def table(header: list[str], names: list[str], cells: Callable[[str], list[str]]) -> None:
    print()
    for row in [header, ["---"] * len(header), *([name, *cells(name)] for name in names)]:
        print(f"| {' | '.join(row)} |")


def report(out: Path, seeds: range) -> None:
    def files(name: str, file: str = "held_out.jsonl") -> list[Path]:
        return [out / f"{name}-{seed}" / file for seed in seeds]

    def main_cells(arm: str) -> list[str]:
        tokens = [cost(folder)[0] / 1000 for folder in files(arm, "")]
        return [
            over_seeds(files(f"warm-{ARMS[arm][0]}"), "correct"),
            over_seeds(files(arm), "correct"),
            over_seeds(files(arm), "calls"),
            spread(tokens, 0),
        ]

    def level_cells(arm: str) -> list[str]:
        calls = [over_seeds(files(arm), "calls", level) for level in levels]
        return calls + [over_seeds(files(arm), "correct", level) for level in levels]

    table(["arm", "before RL, %", "after, %", "calls", "tokens, thousands"], [*ARMS], main_cells)
    levels = ["easy", "hard", "chain"]
    header = [f"calls, {level}" for level in levels] + [f"%, {level}" for level in levels]
    table(["arm", *header], [*ARMS], level_cells)
    controls = {
        "more imitation in place of RL": files("more-imitation"),
        "after RL, given another problem's output": files("msarl", "misdelivered.jsonl"),
    }
    table(["msarl", "%"], [*controls], lambda name: [over_seeds(controls[name], "correct")])
    draw({arm: files(arm, "") for arm in ARMS if "chains" not in arm and "lora" not in arm})


def draw(arms: dict[str, list[Path]]) -> None:
    if (picture := pictures.figure(10, 3.3)) is None:
        return
    titles = {"accuracy": "accuracy", "tool_calls": "tool calls a trajectory"}
    for panel, (key, title) in zip(picture.subplots(1, 2), titles.items()):
        panel.set(title=f"{title}, as sampled in training", xlabel="RL step")
        for arm, folders in arms.items():
            curves = []
            for folder in folders:
                curves.append([row[key] for row in training(folder)])
            smooth = torch.tensor(curves).unfold(1, 10, 1).mean(-1)  # [seeds, steps]: the last 10
            steps = range(10, 10 + smooth.shape[1])
            style = "--" if arm == "flat-advantage" else "-"
            (line,) = panel.plot(steps, smooth.mean(0), style, label=arm)
            band = dict(color=line.get_color(), alpha=0.12, linewidth=0)
            panel.fill_between(steps, smooth.amin(0), smooth.amax(0), **band)
    panel.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    picture.savefig(ROOT / "docs/results.png")


def main() -> None:
    parser = argparse.ArgumentParser(description="The toy's tables in docs/results.md.")
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    args = parser.parse_args()
    with ProcessPoolExecutor(args.jobs, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        jobs = []
        for seed in range(args.seeds):
            jobs += [pool.submit(arms_from, args.out, start, seed) for start in WARM_STARTS]
        for job in jobs:
            job.result()
    report(args.out, range(args.seeds))


if __name__ == "__main__":
    main()
