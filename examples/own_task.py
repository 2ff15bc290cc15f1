"""A task of your own: another tool, another call syntax, and answers that are words.

    pip install .
    python examples/own_task.py codes        # writes codes/train.csv and codes/test.csv
    msarl train --preset tiny --task examples/own_task.py --out runs/codes --warm-steps 300 \\
        --helper-warm-steps 300 --train-data codes/train.csv --warm-data codes/train.csv \\
        --eval-data codes/test.csv --steps 20
"""

import csv
import random
import re
import sys
from pathlib import Path

from rollout import Tags, Task


def look_up(code: str) -> str:
    """The tool: a catalogue that says what each code stands for."""
    rng = random.Random(code)
    return f"{rng.choice(['red', 'tan', 'jet'])} {rng.choice(['cat', 'dog', 'owl', 'bee'])}"


def last_answer(text: str) -> str | None:
    answers = re.findall(r"A: *(\w+)", text)
    return answers[-1] if answers else None


TASK = Task(
    prompt="Look a code up with [code]. End with A: and one word.",
    prompt_without_tool="End with A: and one word.",
    helper_prompt="Name the animal.",
    call=Tags("[", "]"),
    reply=Tags("(", ")"),
    tool=lambda calls: [look_up(call) for call in calls],
    answer=last_answer,
    is_right=lambda answer, gold: answer.lower() == gold.lower(),
)

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    codes = [str(code) for code in random.Random(0).sample(range(100, 1000), 900)]
    for name, part in (("train", codes[100:]), ("test", codes[:100])):
        with (folder / f"{name}.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["question", "answer", "transcript"])
            for code in part:
                animal = look_up(code).split()[1]
                transcript = f"[{code}]\n({look_up(code)})\n{animal}\nA: {animal}"
                table.writerow([f"{code}?", animal, transcript])
