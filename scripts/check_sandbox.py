"""Measure the sandbox on programs that models wrote (Linux only).

    python scripts/check_sandbox.py programs.jsonl [agreement] [speed] [soak]

The file holds one JSON object a line, with the program under "code"; docs/sandbox.md says where
to get one. With no part named, all three run. `agreement` and `speed` also run the programs with
NO sandbox, as the reference: use only a file that you trust.
"""

import argparse
import ast
import json
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from sandbox import Result, Sandbox

# Longer than the sandbox's limit, so that a program cut short counts as a difference.
REFERENCE_SECONDS = 5
PLAIN_ENV = {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1", "MPLBACKEND": "agg"}
Outcome = tuple[str, str]  # "ok", "timeout" or the exception's name, and what was printed


def with_print(code: str) -> str:
    """Rewrite the source so that plain Python prints its last expression."""
    with suppress(SyntaxError, IndexError):
        *body, last = ast.parse(code).body
        if isinstance(last, ast.Expr):
            echo = f"if (_last := ({ast.unparse(last.value)})) is not None: print(_last)"
            return "\n".join([*map(ast.unparse, body), echo])
    return code


def tidy(ending: str, printed: str) -> Outcome:
    if ending == "timeout":
        return ending, ""
    return ending, re.sub(r" at 0x[0-9a-f.]+>", ">", printed).rstrip()


def outcome_of(result: Result) -> Outcome:
    if result.status != "error":
        return tidy(result.status, result.output)
    printed, _, reason = result.output.rpartition("\n")
    return tidy(re.split(r"\W", reason)[0], printed)


def cold_python(source: str, folder: str) -> Outcome:
    command, env = [sys.executable, "-c", source], os.environ | PLAIN_ENV
    try:
        done = subprocess.run(
            command,
            input="",
            capture_output=True,
            text=True,
            cwd=folder,
            env=env,
            timeout=REFERENCE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return "timeout", ""
    names = re.findall(
        r"^(?:\w+\.)*(\w+(?:Error|Exception|Failed|Needed))\b", done.stderr, re.MULTILINE
    )
    return tidy("ok" if done.returncode == 0 else (names or ["unknown"])[-1], done.stdout)


def forked_python(source: str, folder: str) -> Outcome:
    """Plain Python with none of the sandbox's code, forked to spare each program the imports."""
    import numpy  # noqa: F401
    import sympy  # noqa: F401

    printed, ending = Path(folder, "printed"), Path(folder, "ending")
    ending.write_text("ok")
    if (pid := os.fork()) == 0:
        os.chdir(folder)
        signal.setitimer(signal.ITIMER_PROF, REFERENCE_SECONDS)  # CPU time, as in the sandbox
        signal.alarm(20 * REFERENCE_SECONDS)
        with printed.open("w") as sys.stdout, open(os.devnull, "w") as sys.stderr:
            try:
                exec(source, {"__name__": "__main__"})
            except BaseException as error:
                if not (isinstance(error, SystemExit) and not error.code):
                    ending.write_text(type(error).__name__)
        os._exit(0)
    _, status = os.waitpid(pid, 0)
    if os.waitstatus_to_exitcode(status) in (-signal.SIGPROF, -signal.SIGALRM):
        return "timeout", ""
    return tidy(ending.read_text(), printed.read_text())


def agreement(codes: list[str], folder: str) -> bool:
    """The same text and ending (success, the exception's type, or no end) as plain Python."""
    with Sandbox(workers=1) as box:
        results = box.run_batch(codes)
    # The hash seed is read at start-up, hence a new interpreter for the reference.
    os.environ.update(PLAIN_ENV)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        expected = pool.starmap(forked_python, [(with_print(code), folder) for code in codes])
    different = [row for row, result in enumerate(results) if outcome_of(result) != expected[row]]
    for row in different:
        print(f"  line {row + 1}: sandbox {results[row]!r:.200}")
        print(f"    plain Python {expected[row]!r:.200}")
    same = len(codes) - len(different)
    statuses = dict(Counter(result.status for result in results))
    print(f"agreement: {same} of {len(codes)} ({same / len(codes):.2%}); {statuses}")
    sample = random.Random(0).sample(range(len(codes)), min(100, len(codes)))
    confirmed = sum(cold_python(with_print(codes[row]), folder) == expected[row] for row in sample)
    print(f"the forked reference equals a cold `python -c` on {confirmed} of {len(sample)}")
    return same >= 0.99 * len(codes)


def milliseconds(function: Callable[..., object], *args: str) -> float:
    start = time.perf_counter()
    function(*args)
    return 1000 * (time.perf_counter() - start)


def speed(codes: list[str], folder: str) -> bool:
    """Time calls back to back, and again each after a cold Python, which empties the caches."""
    with_sympy = [
        code for code in codes if re.search(r"^\s*(from|import) sympy", code, re.MULTILINE)
    ]
    sample = random.Random(0).sample(with_sympy, min(60, len(with_sympy)))
    with Sandbox(workers=1) as box:
        start_up = milliseconds(box.run, "import sympy")  # paid once a run, not once a call
        ours = median(milliseconds(box.run, code) for code in sample)
        turns = [
            (milliseconds(cold_python, with_print(code), folder), milliseconds(box.run, code))
            for code in sample
        ]
        small = median(milliseconds(box.run, f"print({number} * 7)") for number in range(500))
    plain, alone = map(median, zip(*turns))
    print(f"speed, on {len(sample)} sympy programs:")
    print(f"  median {ours:.1f} ms against {plain:.0f} ms, {plain / ours:.1f}x")
    print(f"  each after a cold Python: {alone:.1f} ms, {plain / alone:.1f}x")
    print(f"  plain arithmetic: {small:.1f} ms a call; starting a sympy worker: {start_up:.0f} ms")
    return plain >= 20 * ours


def family(pid: int) -> list[int]:
    """A process and all its descendants, zombies included."""
    members = [pid]
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # a process may end while we look
            if int(stat.read_text().rpartition(")")[2].split()[1]) == pid:
                members += family(int(stat.parent.name))
    return members


def usage() -> tuple[int, int, float]:
    """Processes, open descriptors and resident megabytes, over this process and its descendants."""
    pids = family(os.getpid())
    descriptors = sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)
    pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids)
    return len(pids), descriptors, round(pages * os.sysconf("SC_PAGE_SIZE") / 2**20, 1)


def soak(codes: list[str], folder: str) -> bool:
    """10,000 calls, one in 20 hostile. The workers are killed early, so that a leak can show."""
    hostile = [
        ("while True: pass", "timeout"),
        ("import time; time.sleep(60)", "timeout"),
        ("while True: print('x' * 1000)", "timeout"),
        *[("print('x' * 10**6)", "ok"), ("bytearray(2**40)", "error"), ("1 / 0", "error")] * 3,
        *[("import numpy; numpy.ctypeslib.ctypes.string_at(0)", "error")] * 3,
    ]
    rng, wrong, readings, statuses = random.Random(0), 0, [], Counter[str]()
    others, before = family(os.getpid()), usage()
    with Sandbox(timeout=0.25, workers=1) as box:
        for thousand in range(10):
            if thousand == 1:
                for pid in set(family(os.getpid())) - set(others):
                    os.kill(pid, signal.SIGKILL)
            for call in range(1000):
                code, status = rng.choice(hostile) if call % 20 == 0 else (f"{call} * 3", "ok")
                result = box.run(code)
                statuses[result.status] += 1
                wrong += result.status != status or (
                    call % 20 > 0 and result.output != f"{call * 3}\n"
                )
            readings.append(usage())
    after = usage()
    print(f"soak: {dict(statuses)}, {wrong} wrong")
    print(f"  (processes, descriptors, MB) before {before}, closed {after}")
    print(f"  after each thousand {readings}")
    steady = readings[0][:2] == readings[-1][:2] and readings[-1][2] < readings[0][2] + 5
    return wrong == 0 and steady and before[:2] == after[:2]


if __name__ == "__main__":
    parts = {"agreement": agreement, "speed": speed, "soak": soak}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("programs", type=Path)
    parser.add_argument("parts", nargs="*", help="any of: " + ", ".join(parts))
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    programs = [
        json.loads(line)["code"]
        for line in args.programs.read_text("utf-8").split("\n")
        if line.strip()
    ]
    with tempfile.TemporaryDirectory() as scratch:
        passed = [parts[name](programs, scratch) for name in args.parts or parts]
    sys.exit(0 if all(passed) else 1)
