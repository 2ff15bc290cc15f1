"""Text-to-SQL: a tool that knows its problem's database, and a judge that runs the answer.

    pip install .
    python examples/sql.py runs/sql        # makes up 40 small databases, and trains on them
    msarl eval runs/sql/run --task examples/sql.py

A file of your own needs three columns: `question`, `query` (a right one) and `database` (a path).
"""

import random
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import msarl
from rollout import Call, Leaf, Problem, Tags, Task
from sandbox import Result

SQL, RESULT = Tags("<sql>", "</sql>"), Tags("<result>", "</result>")
SECONDS, MOST_ROWS = 1.0, 1000
READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
RECURSIVE = 33  # sqlite3.SQLITE_RECURSIVE, which Python 3.10 does not name


def only_reading(action: int, *details: object) -> int:
    """Opening the file read-only is not enough, because ATTACH and VACUUM INTO write others."""
    return sqlite3.SQLITE_OK if action in (*READING, RECURSIVE) else sqlite3.SQLITE_DENY


def execute(problem: Problem, query: str) -> list[Any] | Result:
    """The query's rows, or its error. A missing database is not the model's error, so it raises."""
    address = Path(problem.row["database"]).absolute().as_uri()
    deadline = time.thread_time() + SECONDS
    with closing(sqlite3.connect(f"{address}?mode=ro", uri=True)) as database:
        database.set_authorizer(only_reading)
        database.set_progress_handler(lambda: time.thread_time() > deadline, 1000)
        try:
            rows = database.execute(query).fetchmany(MOST_ROWS + 1)
        except (sqlite3.Error, sqlite3.Warning, ValueError) as error:
            return Result("error", str(error))
    return rows if len(rows) <= MOST_ROWS else Result("error", f"over {MOST_ROWS} rows")


def run_queries(calls: list[Call]) -> list[Any]:
    return [execute(call.problem, call.text) for call in calls]


def has_the_right_rows(leaf: Leaf) -> bool:
    wanted = execute(leaf.problem, leaf.problem.row["query"])
    if isinstance(wanted, Result):
        raise ValueError(f"the query of {leaf.problem.question!r} fails: {wanted.output}")
    found = execute(leaf.problem, leaf.answer) if leaf.answer else None
    return isinstance(found, list) and sorted(found, key=repr) == sorted(wanted, key=repr)


TASK = Task(
    prompt="The table is users(name, age). Write a query as <sql>...</sql>. Your last one counts.",
    call=SQL,
    reply=RESULT,
    environment=run_queries,
    answer=SQL,
    judge=lambda leaves: list(map(has_the_right_rows, leaves)),
)


def make_problems(path: Path, rng: random.Random) -> list[Problem]:
    """A database, and a few questions on it. Each has a transcript, which the warm start uses."""
    path.unlink(missing_ok=True)
    users = [(f"user{number}", rng.randrange(18, 70)) for number in range(rng.randrange(5, 30))]
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE users (name, age)")
        database.executemany("INSERT INTO users VALUES (?, ?)", users)
    age = rng.randrange(25, 60)
    queries = {
        "How many users are there?": "SELECT COUNT(*) FROM users",
        "How old is the oldest user?": "SELECT MAX(age) FROM users",
        f"How many users are over {age}?": f"SELECT COUNT(*) FROM users WHERE age > {age}",
    }
    problems = []
    for question, query in queries.items():
        row = {"database": str(path.absolute()), "query": query}
        output = execute(Problem(question, "", row=row), query)
        transcript = f"{SQL.wrap(query)}\n{RESULT.wrap(str(output))}\nDone."
        problems.append(Problem(question, "", transcript=transcript, row=row))
    return problems


def main(folder: Path, **changes: Any) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    problems = [each for i in range(40) for each in make_problems(folder / f"{i}.sqlite", rng)]
    sets = dict(warm_data=problems[:6], train_data=problems[:90], eval_data=problems[90:])
    settings = msarl.preset("places", mode="tool", **sets | dict(steps=5, warm_steps=6) | changes)
    msarl.train(settings, folder / "run", task=TASK)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/sql"))
