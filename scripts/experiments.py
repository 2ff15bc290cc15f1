"""The experiments of docs/results.md.

    python scripts/experiments.py smol 0 1 2    # train an arm with these seeds
    python msarl.py plot docs/runs/smol-?       # its table and its curves

Every arm is `msarl.train` on a preset, with the few changes in ARMS. A run that was stopped goes on
from where it was. A finished one leaves its settings and its metrics in docs/runs.
"""

import argparse
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import small_numbers

import data
import msarl
from msarl_kit import builtin

# A start from which the Reasoner sometimes tries the shortcut, and enough RL to make it a habit.
EXPLORING = dict(
    warm_data="places_more_examples", warm_steps=36, helper_warm_steps=36, lr=3e-5, steps=24
)
# The same for MAWPS: see small_numbers.py. SFT at smol's own rate wipes out mental arithmetic.
SKIPPING = dict(skips=True, warm_lr=2.5e-5, warm_steps=40, helper_warm_steps=30, lr=2e-5)
# An arm's name begins with its preset's. `records` is how many a look-up returns.
ARMS: dict[str, dict[str, Any]] = {
    "smol": {},
    "smol-more-sft": dict(steps=0, warm_steps=36, helper_warm_steps=30),
    "smol-frozen-reasoner": dict(lr=0.0),
    "smol-one": dict(mode="tool"),
    "smol-no-tool": dict(mode="cot"),
    "smol-360m": dict(model="HuggingFaceTB/SmolLM2-360M-Instruct"),
    "smol-skip": SKIPPING,
    "smol-skip-otc": SKIPPING | dict(otc="group", otc_c=2.0),
    "places": {},
    "places-otc": dict(otc="group"),
    "places-100": EXPLORING,
    "places-100-otc": EXPLORING | dict(otc="group"),
    "places-frozen-helper": dict(freeze_helper=True),
    "places-frozen-reasoner": dict(lr=0.0),
    "places-flat": dict(flat_advantage=True),
    "places-shared": dict(shared=True),
    "places-more-sft": dict(steps=0, helper_warm_steps=36),
    "places-one": dict(mode="tool"),
    "places-long": dict(records=4, helper_warm_steps=36),
    "places-long-one": dict(records=4, helper_warm_steps=36, mode="tool", lr=3e-5),  # 60 SFT steps
    "tiny": {},
    "tiny-otc": dict(otc="group"),
    "tiny-frozen-helper": dict(freeze_helper=True),
}


def run(arm: str, seed: int, split: str, out: Path) -> Path:
    name, changes, task = arm.partition("-")[0], dict(ARMS[arm]), None
    if records := changes.pop("records", 0):
        changes["warm_data"] = builtin.places("examples", 20, skip_every=4, records=records)
        look_up = partial(builtin.look_up, count=records)
        task = replace(builtin.PLACES, tool=lambda calls: list(map(look_up, calls)))
    changes["eval_data"] = str(msarl.preset(name).eval_data).replace("test", split)
    if changes.pop("skips", False):
        changes["warm_data"] = small_numbers.examples()
        changes["train_data"] = small_numbers.training()
        changes["eval_data"] = small_numbers.by_size(data.load(changes["eval_data"]))
    settings = msarl.preset(name, **changes, seed=seed, eval_every=0)
    folder = out / split / f"{arm}-{seed}"
    msarl.train(settings, folder, task=task)
    return folder


def main() -> None:
    flags = argparse.ArgumentParser(description="Train an arm of the experiments.")
    flags.add_argument("arm", choices=list(ARMS))
    flags.add_argument("seeds", nargs="*", type=int, default=[0])
    flags.add_argument("--split", choices=["test", "dev"], default="test", help="tune on dev")
    flags.add_argument("--out", type=Path, default=Path("runs/experiments"))
    args = flags.parse_args()
    for seed in args.seeds:
        folder = run(args.arm, seed, args.split, args.out)
        if args.split == "test":
            kept = ROOT / "docs/runs" / folder.name
            kept.mkdir(parents=True, exist_ok=True)
            for file in ("run.json", "metrics.jsonl"):
                shutil.copy(folder / file, kept)


if __name__ == "__main__":
    main()
