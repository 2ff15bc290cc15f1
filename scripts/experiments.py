"""The experiments of docs/results.md. Finished runs are kept and unfinished ones continue, so stop it at will.

    python scripts/experiments.py [tune] [tiny] [smol] [pilot] [report]      # all five by default

Each run gets one thread, and `--jobs` of them go at once. `report` prints the tables and draws docs/results.png.
"""

import argparse
import json
import os
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

import msarl  # noqa: E402
from generate import generate  # noqa: E402
from msarl_kit import (
    cli,  # noqa: E402
    lessons,  # noqa: E402
    models,  # noqa: E402
)
from msarl_kit.report import answer, figure, paired, read_rows, save_trajectories, show  # noqa: E402
from msarl_kit.runs import describe  # noqa: E402
from rollout import reasoner_prompt  # noqa: E402
from sandbox import Result, Sandbox  # noqa: E402

TINY = msarl.preset("tiny", device="cpu")  # where a seed repeats bit for bit
CHAINS = dict(train_data="toy2_train", warm_data="toy2_train", eval_data="toy2_test", max_calls=3)
# A lone agent gets as many supervised steps as the two agents have between them.
ALONE = dict(warm_steps=TINY.warm_steps + TINY.helper_warm_steps)
WARM_STARTS: dict[str, dict[str, Any]] = {
    "msarl": {},
    "tool": dict(mode="tool", **ALONE),
    "cot": dict(mode="cot", **ALONE),
    "chains": dict(warm_steps=1600, **CHAINS),  # this Reasoner has more moves to learn
}
# Each arm: its warm start, and what it switches. `tune` checks that the shared rate suits both `tool` and `msarl`.
ARMS: dict[str, tuple[str, dict[str, Any]]] = {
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
TUNING_SEED, RATES = 100, (2e-4, 4e-4, 8e-4)


class Misdelivering(Sandbox):
    """Hands each program the output of another: the control for whether the tool is really used."""

    def run_batch(self, codes: Any) -> list[Result]:
        results = super().run_batch(codes)
        return results[1:] + results[:1]


def run(folder: Path, settings: msarl.Settings) -> float:
    """Train and evaluate, unless that is done already. Returns the seconds that training took."""
    record = folder / "seconds.json"
    if not record.exists():
        start = time.perf_counter()
        # The loop would also evaluate before RL, which arms that share a warm start need not repeat.
        msarl.train(replace(settings, eval_size=1, eval_every=0), folder)
        seconds = time.perf_counter() - start
        evaluate(folder, settings, Sandbox(), "held_out.jsonl")
        record.write_text(json.dumps(seconds))
    return json.loads(record.read_text())


def agents_of(folder: Path, settings: msarl.Settings) -> msarl.Settings:
    helper = str(folder / "helper") if settings.mode == "msarl" else ""
    return replace(settings, model=str(folder / "reasoner"), helper=helper, warm_steps=0, helper_warm_steps=0)


def evaluate(folder: Path, settings: msarl.Settings, sandbox: Sandbox, name: str) -> None:
    with sandbox:
        team = models.load_team(replace(agents_of(folder, settings), temperature=0.0), sandbox, training=False)
        save_trajectories(folder / name, answer(team, lessons.load(settings.eval_data, settings.eval_size)))


def after_warm_start(out: Path, start: str, seed: int, **common: Any) -> msarl.Settings:
    """Settings that go on from a shared warm start. That gives the same run as doing the warm start again."""
    folder, settings = out / f"warm-{start}-{seed}", replace(TINY, seed=seed, **WARM_STARTS[start] | common)
    run(folder, replace(settings, steps=0))
    return agents_of(folder, settings)


def tune(out: Path, start: str) -> None:
    """The same three rates for the baseline and the method, on the dev set and a seed that is not reported."""
    base = after_warm_start(out / "tune", start, TUNING_SEED, eval_data="toy_dev", eval_size=300)
    for rate in RATES:
        run(out / f"tune/{start}-{rate}", replace(base, lr=rate, helper_lr=rate))


def tiny(out: Path, start: str, seed: int) -> None:
    base = after_warm_start(out, start, seed)
    for arm, (its_start, changes) in ARMS.items():
        if its_start == start:
            run(out / f"{arm}-{seed}", replace(base, **changes))
    if start == "msarl":
        trained = out / f"msarl-{seed}"
        if not (trained / "misdelivered.jsonl").exists():
            evaluate(trained, base, Misdelivering(), "misdelivered.jsonl")
        # Imitation goes on for as many seconds as RL took, on freshly drawn examples.
        share = totals(trained)["seconds"] / run(out / f"warm-msarl-{seed}", base)
        more: dict[str, Any] = {key: round(share * getattr(TINY, key)) for key in ("warm_steps", "helper_warm_steps")}
        run(out / f"more-imitation-{seed}", replace(base, steps=0, seed=seed + 1000, **more))


def smol(out: Path, mode: str) -> None:
    settings = msarl.preset("smol", mode=mode)
    if mode == "msarl":  # the preset as shipped, with its own before and after
        msarl.train(settings, out / "smol-msarl")
    else:
        run(out / "smol-tool", replace(settings, warm_steps=settings.warm_steps + settings.helper_warm_steps))


def pilot(out: Path) -> None:
    if not (out / "pilot/summary.json").exists():
        subset = ["--limit", "50", "--turn-tokens", "384", "--context", "1024", "--cache-tokens", "131072"]
        cli.main(msarl.train, ["pilot", "HuggingFaceTB/SmolLM2-360M-Instruct", *subset, "--out", str(out / "pilot")])


# ---- The report ----


def evaluation(folder: Path) -> list[dict[str, Any]]:
    return read_rows(folder / "held_out.jsonl")


def training(folder: Path) -> list[dict[str, Any]]:
    return [row for row in read_rows(folder / "metrics.jsonl") if row["split"] == "train"]


def totals(folder: Path) -> dict[str, float]:
    """What RL cost, without evaluations or the warm start."""
    rows, settings = training(folder), describe(folder)["settings"]
    return {
        "tokens": sum(row["tokens"] for row in rows) * settings["questions"] * settings["m"] * settings["n"],
        "seconds": sum(value for row in rows for key, value in row.items() if key.startswith("seconds")),
        "waiting": sum(row["seconds_sandbox"] + row["seconds_grader"] for row in rows),
    }


def average(rows: list[dict[str, Any]], key: str, level: str = "") -> float | None:
    values = [row[key] for row in rows if level in ("", row["level"])]
    return fmean(values) if values else None


def unaided(folder: Path) -> list[dict[str, Any]]:
    """What a toy Reasoner gets right when it is made to answer at once. OTC can drop no other calls."""
    settings = msarl.Settings(**describe(folder)["settings"])
    team = models.load_team(agents_of(folder, settings), None, training=False)
    agent, problems = team.reasoner, lessons.load(settings.eval_data)
    opening = lessons._boxed("").removesuffix("}.")
    prompts = [reasoner_prompt(team, p.question).ids + agent.encode(opening) for p in problems]
    said = [agent.decode(sample.ids) for sample in generate(agent.model, prompts, max_new_tokens=5, temperature=0)]
    return [
        {"level": p.level, "correct": opening + text == lessons._boxed(p.answer)} for p, text in zip(problems, said)
    ]


def productivity(rows: list[dict[str, Any]]) -> float | None:
    calls = sum(row["calls"] for row in rows)
    return sum(row["correct"] for row in rows) / calls if calls else None


def spread(values: list[Any], scale: float = 1, digits: int = 2) -> str:
    if None in values:
        return "-"
    return f"{scale * fmean(values):.{digits}f} ± {scale * (stdev(values) if len(values) > 1 else 0):.{digits}f}"


def table(header: list[str], rows: list[list[str]]) -> None:
    print("\n" + "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]))


def report_tiny(out: Path, seeds: range) -> None:
    def accuracy(results: list[Any], level: str = "") -> str:
        return spread([average(rows, "correct", level) for rows in results], 100, 1)

    def calls(results: list[Any], level: str = "") -> str:
        return spread([average(rows, "calls", level) for rows in results])

    def helper_right(results: list[Any]) -> str:
        said = [[dict(row["turns"]).get("helper", "").endswith(" " + row["gold"]) for row in rows] for rows in results]
        return spread([sum(s) / sum(row["calls"] for row in rows) for s, rows in zip(said, results)], 100, 1)

    folders = {arm: [out / f"{arm}-{seed}" for seed in seeds] for arm in ARMS}
    after = {arm: [evaluation(folder) for folder in runs] for arm, runs in folders.items()}
    warm = {start: [evaluation(out / f"warm-{start}-{seed}") for seed in seeds] for start in WARM_STARTS}
    before = {arm: warm[start] for arm, (start, _) in ARMS.items()}
    main, by_level = [], []
    for arm, results in after.items():
        costs = [totals(folder) for folder in folders[arm]]
        main.append([arm, accuracy(before[arm]), accuracy(results), calls(results)])
        main[-1] += [spread([productivity(rows) for rows in results]), spread([c["tokens"] for c in costs], 1e-3, 0)]
        main[-1] += [spread([cost["seconds"] for cost in costs], digits=0)]
        by_level.append([arm, *(f(results, level) for f in (calls, accuracy) for level in ("easy", "hard", "chain"))])
    table(["arm", "before RL, %", "after, %", "calls", "productivity", "tokens, thousands", "RL seconds"], main)
    table(["arm", *(f"{key}, {level}" for key in ("calls", "%") for level in ("easy", "hard", "chain"))], by_level)

    starts = {s: [unaided(out / f"warm-{s}-{seed}") for seed in seeds] for s in WARM_STARTS}
    lines = [[start, accuracy(results, "easy"), accuracy(results, "hard")] for start, results in starts.items()]
    table(["warm start", "unaided, easy, %", "unaided, hard, %"], lines)

    controls = {
        "after the warm start": before["msarl"],
        "after RL": after["msarl"],
        "after RL, Helper frozen": after["frozen-helper"],
        "more imitation in place of RL": [evaluation(out / f"more-imitation-{seed}") for seed in seeds],
        "after RL, given another problem's output": [read_rows(f / "misdelivered.jsonl") for f in folders["msarl"]],
    }
    lines = [[name, helper_right(r), accuracy(r), accuracy(r, "hard")] for name, r in controls.items()]
    table(["msarl", "Helper states the answer, %", "accuracy, %", "on hard problems, %"], lines)
    for results in (before["msarl"], after["msarl"]):  # the first hard problem, on the first seed
        row = next(row for row in results[0] if row["level"] == "hard")
        print("\n" + show([("question", row["question"]), *row["turns"][1:]]))
    pairs = {a: [f"{average(x, 'correct'):.1%} to {average(y, 'correct'):.1%}" for x, y in zip(before[a], after[a])]
             for a in after}  # fmt: skip
    table(["arm", *(f"seed {seed}" for seed in seeds)], [[arm, *cells] for arm, cells in pairs.items()])
    draw(folders)


def draw(folders: dict[str, list[Path]]) -> None:
    if (picture := figure(10, 3.3)) is None:
        return
    panels = picture.subplots(1, 2)
    for panel, key, title in zip(panels, ("accuracy", "tool_calls"), ("accuracy", "tool calls a trajectory")):
        panel.set(title=f"{title}, as sampled in training", xlabel="RL step")
        for arm in (arm for arm in folders if "chains" not in arm and "lora" not in arm):
            curves = torch.tensor([[row[key] for row in training(folder)] for folder in folders[arm]])
            smooth = curves.unfold(1, 10, 1).mean(-1)  # [seeds, steps], each the mean of its last 10 steps
            steps = range(10, curves.shape[1] + 1)
            (line,) = panel.plot(steps, smooth.mean(0), "--" if arm == "flat-advantage" else "-", label=arm)
            panel.fill_between(steps, smooth.amin(0), smooth.amax(0), color=line.get_color(), alpha=0.12, linewidth=0)
    panels[1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    picture.savefig(ROOT / "docs/results.png")


def report_smol(out: Path) -> None:
    def gain(old: list[Any], new: list[Any]) -> str:
        return "{:+.1f} ({:+.1f} to {:+.1f})".format(*paired(old, new))

    before, after = (read_rows(out / f"smol-msarl/eval/step_{step}.jsonl") for step in (0, msarl.preset("smol").steps))
    final = {"msarl": after, "tool": evaluation(out / "smol-tool")}
    lines = []
    for mode, rows in final.items():
        cost = totals(out / f"smol-{mode}")
        lines.append([mode, f"{average(rows, 'correct'):.1%}", f"{average(rows, 'calls'):.2f}"])
        lines[-1] += [f"{cost['tokens'] / 1e3:.0f}", f"{cost['seconds'] / 60:.0f}"]
        lines[-1] += [f"{cost['waiting'] / cost['seconds']:.1%}"]
    table(["arm", "accuracy", "calls", "tokens, thousands", "RL minutes", "waiting on sandbox and grader"], lines)
    print(f"\nmsarl before RL: {average(before, 'correct'):.1%}; gain {gain(before, final['msarl'])}")
    print(f"msarl - tool: {gain(final['tool'], final['msarl'])}")


def report(out: Path, seeds: range) -> None:
    if (out / "tune").exists():
        dev = {
            s: [average(evaluation(out / f"tune/{s}-{rate}"), "correct") for rate in RATES] for s in ("tool", "msarl")
        }
        table(["rate", *map(str, RATES)], [[start, *(f"{a:.1%}" for a in scores)] for start, scores in dev.items()])
    if all((out / f"{arm}-{seed}/seconds.json").exists() for arm in ARMS for seed in seeds):
        report_tiny(out, seeds)
    if (out / "smol-tool/seconds.json").exists():
        report_smol(out)
    if (out / "pilot/pilot.png").exists():
        print("\n", json.loads((out / "pilot/summary.json").read_text())["results"])
        shutil.copy(out / "pilot/pilot.png", ROOT / "docs/pilot.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["tune", "tiny", "smol", "pilot", "report"])
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()
    jobs: dict[str, list[tuple[Any, ...]]] = {
        "tune": [(tune, args.out, start) for start in ("tool", "msarl")],
        "tiny": [(tiny, args.out, start, seed) for start in WARM_STARTS for seed in range(args.seeds)],
        "smol": [(smol, args.out, mode) for mode in ("msarl", "tool")],
        "pilot": [(pilot, args.out)],
        "report": [],
    }
    if unknown := set(args.parts) - set(jobs):
        parser.error(f"unknown part {unknown.pop()}: choose from {', '.join(jobs)}")
    with ProcessPoolExecutor(args.jobs, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        for future in [pool.submit(*job) for part in args.parts for job in jobs[part]]:
            future.result()
    if "report" in args.parts:
        report(args.out, range(args.seeds))


if __name__ == "__main__":
    main()
