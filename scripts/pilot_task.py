"""The pilot study for a model that was never trained to call a tool: each prompt has an example.

    python scripts/pilot_task.py runs/gsm8k_levels.jsonl      # writes the problems
    msarl pilot MODEL --task scripts/pilot_task.py --data runs/gsm8k_levels.jsonl

The problems are GSM8K's. A level is the number of steps in the reference solution, from 2 to 5.
"""

import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import data
from msarl_kit.folders import write_rows
from rollout import MATHS

QUESTION = "Question: A tray holds 12 eggs. Mia buys 3 trays and breaks 5 eggs. How many are left?"
ENDING = "The answer is \\boxed{31}."
WITH_CODE = f"""You are a Python programmer. Always begin your reply with a ```python code block \
that prints the answer. Never calculate by hand. Then box the answer. For example:

{QUESTION}
```python
bought = 3 * 12
left = bought - 5
print(left)
```
```output
31
```
{ENDING}"""
WITHOUT_CODE = f"""Solve the problem in a few short steps. Then box the answer. For example:

{QUESTION}
She buys 3 * 12 = 36 eggs.
That leaves 36 - 5 = 31.
{ENDING}"""

TASK = replace(MATHS, prompt=WITH_CODE, prompt_without_tool=WITHOUT_CODE)

if __name__ == "__main__":
    rows = []
    for problem in data.load("gsm8k_test"):
        steps = min(max(len(problem.solution.splitlines()), 2), 5)
        rows.append({"question": problem.question, "answer": problem.answer, "level": steps})
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    write_rows(path, rows)
