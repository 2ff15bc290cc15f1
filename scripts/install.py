"""Find or make a Python that can train, and print its path. `run.sh` passes its arguments here.

The first of these that works is taken:

1. this interpreter, as it is;
2. the .venv of an earlier run;
3. a new .venv that borrows this interpreter's torch and adds what it lacks;
4. a new .venv that sees nothing else, with a torch that suits the driver and the card.

Only .venv is ever written to, and only the standard library is needed. See docs/install.md.
"""

import importlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shlex
import shutil
import site
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NoReturn

TORCH = "torch>=2.6"
TRAINING = ["transformers>=5.17", "tqdm", "numpy", "scipy", "matplotlib"]
TESTING = ["ruff", "mypy", "pytest", "pyarrow", "tensorboard", "setuptools>=64", "wheel", "pip"]

SCRIPT = Path(__file__).resolve()
VENV = SCRIPT.parents[1] / ".venv"
VENV_PYTHON = VENV / "bin/python"
RECORD = VENV / "run_sh.json"  # which interpreter .venv was made for, and which torch it was given
VERSION = f"python{sys.version_info.major}.{sys.version_info.minor}"
VENV_PACKAGES = VENV / "lib" / VERSION / "site-packages"
THIS_PYTHON = f"{VERSION} in {sys.prefix}"


def say(line: str) -> None:
    print(f"run.sh: {line}", file=sys.stderr)


def stop(line: str) -> NoReturn:
    say(line)
    sys.exit(1)


def numbers(version: str) -> list[int]:
    """'2.10.0+cpu' -> [2, 10]"""
    return [int(part) for part in re.findall(r"\d+", version)[:2]]


def run(*command: str | Path, folder: str | None = None) -> subprocess.CompletedProcess[str]:
    """Run a command out of sight. One that cannot start, or that hangs, has failed."""
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


# Which torch suits the machine


@dataclass
class Gpu:
    driver: int  # 525 and later run CUDA 12; 580 and later run CUDA 13
    capability: list[int]  # of the oldest card: [7, 0] is a V100


def find_gpu(arguments: list[str]) -> Gpu | None:
    """The NVIDIA cards that this run could use."""
    if re.search(r"--device[ =]cpu\b", " ".join(arguments)):
        return None
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    reply = run("nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader")
    if reply.returncode:  # an old driver does not know compute_cap
        reply = run("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    cards = re.findall(r"^(\d+)\.[\d.]+(.*)$", reply.stdout, re.MULTILINE)
    if reply.returncode or not cards:
        return None
    oldest = min(numbers(capability) for _, capability in cards)
    return Gpu(driver=int(cards[0][0]), capability=oldest or [7, 0])


def torch_for(gpu: Gpu | None) -> str | None:
    """Each release on PyPI is built for one CUDA, so choosing the release chooses the CUDA."""
    if gpu is None:
        return TORCH
    if gpu.driver >= 580 and gpu.capability >= [7, 5]:
        return "torch>=2.11"  # CUDA 13
    if gpu.driver < 525 or gpu.capability < [5, 0] or platform.machine() != "x86_64":
        return None
    if gpu.capability >= [7, 0]:
        return "torch==2.10.*"  # CUDA 12.8: the last for these drivers, and the last with sm_70
    return "torch==2.7.*"  # CUDA 12.6: the last with sm_50 and sm_60


# Whether an interpreter can train


@dataclass
class Health:
    fault: str = ""  # what adding packages would not cure
    missing: list[str] = field(default_factory=list)
    runs_on_gpu: bool = False


def has(requirement: str) -> bool:
    name, _, least = requirement.partition(">=")
    try:
        return numbers(importlib.metadata.version(name) or "") >= numbers(least)
    except importlib.metadata.PackageNotFoundError:
        return False


def runs_on_gpu() -> bool:
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        return False
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:  # a card that is full or busy is no reason to replace torch
        return "no kernel image" not in str(error)
    return True


def examine_self(packages: list[str]) -> Health:
    if not has(TORCH):
        return Health(fault=f"it has no {TORCH}")
    missing = [package for package in packages if not has(package)]
    try:
        # transformers imports torchvision and torchaudio if it finds them, so they must work too.
        for name in ("torch", "torchvision", "torchaudio"):
            if importlib.util.find_spec(name):
                importlib.import_module(name)
        if set(missing).isdisjoint(TRAINING):
            for name in ("transformers.modeling_utils", "scipy", "matplotlib"):
                importlib.import_module(name)
        return Health(missing=missing, runs_on_gpu=runs_on_gpu())
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return Health(fault=f"{name} does not import ({first_line})")


def examine(python: str | Path, packages: list[str]) -> Health:
    """Ask in a process of its own, since a broken torch can crash the one that imports it."""
    reply = run(python, SCRIPT, "--examine", *packages)
    report = re.search(r"^health: (.*)$", reply.stdout, re.MULTILINE)
    if report is None:
        return Health(fault="it does not start, or crashes on importing torch")
    return Health(**json.loads(report[1]))


# Making .venv


def read_record() -> dict[str, str]:
    try:
        return json.loads(RECORD.read_text())
    except (OSError, ValueError):
        return {}


def clear_venv() -> None:
    """Delete our own .venv. One that the user made is only moved aside."""
    if RECORD.exists() and not VENV.is_symlink():
        shutil.rmtree(VENV)
    elif os.path.lexists(VENV):
        aside = Path(tempfile.mkdtemp(prefix=".venv-old-", dir=VENV.parent))
        (aside / ".gitignore").write_text("*\n")
        VENV.rename(aside / ".venv")
        say(f"Moved the old .venv into {aside}. Delete it if you do not need it.")


def add_pip(python: str | Path) -> None:
    """Debian and Colab leave out ensurepip, and a bare Debian leaves out pip as well."""
    if run(VENV_PYTHON, "-m", "ensurepip").returncode == 0:
        return
    if run(python, "-m", "pip", "install", "--target", VENV_PACKAGES, "pip").returncode == 0:
        return
    with tempfile.TemporaryDirectory() as folder:
        run("apt-get", "download", "python3-pip-whl", folder=folder)  # needs no root
        for package in Path(folder).glob("*.deb"):
            run("dpkg-deb", "--extract", package, folder)
        for wheel in Path(folder).rglob("pip-*.whl"):
            shutil.unpack_archive(wheel, VENV_PACKAGES, "zip")
            return
    stop("pip is missing and could not be fetched: check the network, or install python3-venv")


def create_venv() -> None:
    python = Path(sys.executable)
    if inside_venv():  # which is about to go
        python = Path(sys.base_prefix, "bin", VERSION)
    clear_venv()
    VENV.mkdir()
    RECORD.write_text("{}")  # ours, but not finished
    reply = run(python, "-m", "venv", "--without-pip", VENV)
    if reply.returncode:
        stop(f"could not create {VENV}: {' '.join(reply.stderr.split())}")
    add_pip(python)


def inside_venv() -> bool:
    return Path(sys.prefix).resolve() == VENV.resolve()


def install(packages: list[str]) -> None:
    say(f"Installing {' '.join(packages)} into {VENV}")
    if run(VENV_PYTHON, "-m", "pip", "--version").returncode:
        run(VENV_PYTHON, "-m", "ensurepip")  # the user may have made it without pip
    command = [str(VENV_PYTHON), "-m", "pip", "install", "--no-user", *packages]
    if subprocess.run(command, stdout=sys.stderr).returncode:
        stop("pip failed, for the reason above. Run this again once that is put right.")


def borrow_torch(packages: list[str]) -> None:
    """`venv --system-site-packages` would show the base Python's packages, not an active venv's."""
    create_venv()
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    with open(VENV_PACKAGES / "borrowed.pth", "w") as file:
        for folder in sys.path:
            if folder in folders:
                print(f"import site; site.addsitedir({folder!a})", file=file)
    install(packages)
    RECORD.write_text(json.dumps({"python": THIS_PYTHON, "torch": "borrowed"}))


def fetch_torch(torch: str, packages: list[str]) -> None:
    for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        for name in ("torch", "torchvision", "torchaudio"):
            if folder and Path(folder, name).is_dir():
                stop(f"the {name} in {folder} would hide a new one: take it off PYTHONPATH")
    create_venv()
    install([torch, *packages])
    RECORD.write_text(json.dumps({"python": THIS_PYTHON, "torch": torch}))


# The four choices


def is_sound(health: Health, needs_gpu: bool) -> bool:
    """It lacks nothing that adding packages would not cure."""
    return not health.fault and (health.runs_on_gpu or not needs_gpu)


def reuse_venv(packages: list[str], needs_gpu: bool) -> bool:
    health = examine(VENV_PYTHON, packages)
    if is_sound(health, needs_gpu) and health.missing:
        install(health.missing)
        health = examine(VENV_PYTHON, packages)
    return is_sound(health, needs_gpu) and not health.missing


def use_what_is_here(packages: list[str], torch: str | None, needs_gpu: bool) -> str | Path | None:
    """Choices 1 to 3, which fetch no torch."""
    health = examine(sys.executable, packages)
    is_good = is_sound(health, needs_gpu)
    if is_good and not health.missing:
        return sys.executable

    record = read_record()
    unfinished = RECORD.exists() and not record
    for_another = record.get("python") != THIS_PYTHON and not inside_venv()
    outranked = for_another and (is_good or bool(os.environ.get("PYTHON")))
    # If the right torch is there and cannot use the GPU, to fetch it on every run would not help.
    did_our_best = record.get("torch", "") == torch and not is_good
    if not unfinished and not outranked and reuse_venv(packages, needs_gpu and not did_our_best):
        return VENV_PYTHON

    if is_good and not inside_venv():
        borrow_torch(health.missing)
        health = examine(VENV_PYTHON, packages)
        if is_sound(health, needs_gpu) and not health.missing:
            return VENV_PYTHON
    reason = health.fault or "its torch cannot use the GPU"
    say(f"{sys.executable} will not do: {reason}")
    return None


def choose(arguments: list[str]) -> str | Path:
    packages = TRAINING + TESTING if arguments[:1] == ["test"] else TRAINING
    fresh = os.environ.get("FRESH_TORCH") or "0"
    if fresh not in ("0", "1"):
        stop(f"FRESH_TORCH must be 0 or 1, not {fresh!r}")
    gpu = find_gpu(arguments)
    torch = torch_for(gpu)
    if fresh == "0":
        needs_gpu = gpu is not None and torch is not None
        if python := use_what_is_here(packages, torch, needs_gpu):
            return python
    if torch is None:
        stop("no torch on PyPI suits this driver and card: see docs/install.md, or --device cpu")
    fetch_torch(torch, packages)
    if fault := examine(VENV_PYTHON, packages).fault:
        stop(f"the new .venv does not work: {fault}")
    return VENV_PYTHON


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--examine"]:
        print("\nhealth:", json.dumps(asdict(examine_self(arguments[1:]))))
        return
    try:
        python = choose(arguments)
    except OSError as error:
        stop(f"could not set up {VENV}: {error}")
    except KeyboardInterrupt:
        stop("interrupted. The next run finishes the set-up.")
    if python == VENV_PYTHON and not inside_venv():
        activate = shlex.quote(str(VENV / "bin/activate"))
        say(f"Using {VENV}. For the other commands: source {activate}")
    print(python)


if __name__ == "__main__":
    main(sys.argv[1:])
