"""Find or make a Python that can train, and print its path. `run.sh` passes its arguments here.

It takes the first that works: this Python, the .venv of an earlier run, a new .venv that borrows
this Python's torch, or a new .venv with a torch of its own. See docs/install.md.
"""

import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shutil
import site
import subprocess
import sys
import tempfile
from pathlib import Path

TORCH = "torch>=2.6"
TORCH_FAMILY = ["torch", "torchvision", "torchaudio"]  # transformers imports any that it finds
TRAINING = ["transformers>=5.17", "jinja2>=3.1.6", "tqdm", "numpy", "scipy", "matplotlib"]
TESTING = ["ruff", "mypy", "pytest", "pytest-xdist", "pyarrow", "tensorboard"]
TESTING += ["setuptools>=64", "wheel", "pip"]

SCRIPT = Path(__file__).resolve()
VENV = SCRIPT.parents[1] / ".venv"
VENV_PYTHON = VENV / "bin/python"
RECORD = VENV / "run_sh.json"  # marks .venv as ours, and says which Python and torch it was given
VERSION = f"python{sys.version_info.major}.{sys.version_info.minor}"
VENV_PACKAGES = VENV / "lib" / VERSION / "site-packages"
THIS_PYTHON = f"{VERSION} in {sys.prefix}"
INSIDE_VENV = Path(sys.prefix).resolve() == VENV.resolve()
MAKER = Path(sys.base_prefix, "bin", VERSION) if INSIDE_VENV else sys.executable  # outlives .venv


def say(line: str) -> None:
    print(f"run.sh: {line}", file=sys.stderr)


def numbers(version: str) -> list[int]:
    """'2.10.1+cu128' -> [2, 10, 1]"""
    release = re.split(r"[^\d.]", version)[0]
    return [int(part) for part in release.split(".") if part]


def output_of(*command: str | Path) -> str:
    """Run a command out of sight. One that fails, hangs or cannot start gives no output."""
    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=600)
    except (OSError, subprocess.SubprocessError):
        return ""


def suitable_torch(arguments: list[str]) -> str | None:
    """Each torch on PyPI is built for one CUDA, so the driver and the card decide the release."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or re.search(r"--device[ =]cpu\b", " ".join(arguments)):
        return TORCH
    ask = ["nvidia-smi", "--format=csv,noheader"]
    reply = output_of(*ask, "--query-gpu=driver_version,compute_cap")
    reply = reply or output_of(*ask, "--query-gpu=driver_version")  # all that an old driver knows
    cards = re.findall(r"^(\d+)\.[\d.]+[, ]*(.*)$", reply, re.MULTILINE)
    if not cards:
        return TORCH
    driver = int(cards[0][0])
    oldest_card = min(numbers(capability) for _, capability in cards) or [7, 0]  # 7.0 is a V100
    if driver >= 580 and oldest_card >= [7, 5]:
        return "torch>=2.11"  # CUDA 13
    if driver < 525 or oldest_card < [5, 0] or platform.machine() != "x86_64":
        return None
    if oldest_card >= [7, 0]:
        return "torch==2.10.*"  # CUDA 12.8: the last for these drivers, and the last with sm_70
    return "torch==2.7.*"  # CUDA 12.6: the last with sm_50 and sm_60


def own_fault(device: str, *packages: str) -> str:
    """What this Python lacks of the packages, and of a torch that runs on the device."""
    for requirement in (TORCH, *packages):
        name, _, least = requirement.partition(">=")
        installed = next(iter(importlib.metadata.distributions(name=name)), None)
        if installed is None or numbers(installed.version) < numbers(least):
            return f"it has no {requirement}"
    modules = [name for name in TORCH_FAMILY if importlib.util.find_spec(name)]
    if packages:
        modules += ["transformers.modeling_utils", "scipy", "matplotlib"]
    for name in modules:
        try:
            importlib.import_module(name)
        except Exception as error:
            return f"{name} does not import: {error!r}"
    torch = sys.modules["torch"]
    if device == "cuda" and not torch.cuda.is_available():
        return "its torch cannot use the GPU"
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if "no kernel image" in str(error):  # a card that is full is no reason to replace torch
            return "its torch has no kernels for this card"
    return ""


def fault_of(python: str | Path, device: str, *packages: str) -> str:
    """Why a Python cannot train, or "". It runs apart, since a broken torch can crash it."""
    reply = output_of(python, SCRIPT, "--examine", device, *packages)
    report = re.search(r"^fault: (.*)$", reply, re.MULTILINE)
    return report[1] if report else "it does not start, or crashes on importing torch"


def create_venv(torch: str) -> None:
    """Start an empty .venv. An old one of ours is deleted, but the user's is only moved aside."""
    if RECORD.exists() and not VENV.is_symlink():
        shutil.rmtree(VENV)
    elif os.path.lexists(VENV):
        aside = Path(tempfile.mkdtemp(prefix=".venv-old-", dir=VENV.parent))
        (aside / ".gitignore").write_text("*\n")
        VENV.rename(aside / ".venv")
        say(f"Moved the old .venv into {aside}. Delete it if you do not need it.")
    VENV.mkdir()
    RECORD.write_text(json.dumps({"python": THIS_PYTHON, "torch": torch}))
    subprocess.run([MAKER, "-m", "venv", "--without-pip", VENV], stdout=sys.stderr, check=True)


def borrow_packages() -> None:
    """`venv --system-site-packages` would show the base Python's packages, not an active venv's."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    lines = [f"import site; site.addsitedir({path!a})\n" for path in sys.path if path in folders]
    (VENV_PACKAGES / "borrowed.pth").write_text("".join(lines))


def install(*packages: str) -> None:
    """pip skips the packages that .venv already has or borrows."""
    say(f"Installing what {VENV} lacks of {' '.join(packages)}")
    pip = [str(VENV_PYTHON), "-m", "pip"]
    if not output_of(*pip, "--version") and not output_of(VENV_PYTHON, "-m", "ensurepip"):
        # Debian and Colab leave out ensurepip.
        output_of(MAKER, "-m", "pip", "install", "--target", VENV_PACKAGES, "pip")
    if not output_of(*pip, "--version"):
        sys.exit("run.sh: pip is missing. On Debian or Ubuntu, install python3-venv.")
    if subprocess.run([*pip, "install", "--no-user", *packages], stdout=sys.stderr).returncode:
        sys.exit("run.sh: pip failed, for the reason above. Fix that and run this again.")


def complete_venv(device: str, packages: list[str]) -> str:
    """If the torch that .venv sees is good, add what is missing. Return the fault that is left."""
    if not fault_of(VENV_PYTHON, device, *packages):
        return ""
    if fault := fault_of(VENV_PYTHON, device):
        return fault
    install(*packages)
    return fault_of(VENV_PYTHON, device, *packages)


def choose(arguments: list[str]) -> str | Path:
    packages = TRAINING + TESTING if arguments[:1] == ["test"] else TRAINING
    torch = suitable_torch(arguments)
    device = "cpu" if torch in (TORCH, None) else "cuda"
    fresh = os.environ.get("FRESH_TORCH") or "0"
    if fresh not in ("0", "1"):
        sys.exit(f"run.sh: FRESH_TORCH must be 0 or 1, not {fresh!r}")
    if fresh == "0":
        if not fault_of(sys.executable, device, *packages):
            return sys.executable
        record = RECORD.read_text() if RECORD.exists() else ""
        is_wanted = INSIDE_VENV or json.dumps(THIS_PYTHON) in record or not os.environ.get("PYTHON")
        # If the right torch is there and cannot use the GPU, fetching it again would not help.
        venv_device = "cpu" if json.dumps(torch) in record else device
        if is_wanted and not complete_venv(venv_device, packages):
            return VENV_PYTHON
        fault = fault_of(sys.executable, device)
        if not fault and not INSIDE_VENV:
            create_venv("borrowed")
            borrow_packages()
            fault = complete_venv(device, packages)
            if not fault:
                return VENV_PYTHON
        say(f"Cannot use {sys.executable}: {fault or 'one of its packages does not import'}")
    if torch is None:
        sys.exit("run.sh: no torch on PyPI suits this driver and card. See docs/install.md.")
    for folder in filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)):
        if any(Path(folder, name).is_dir() for name in TORCH_FAMILY):
            sys.exit(f"run.sh: {folder} would hide a new torch. Take it off PYTHONPATH.")
    create_venv(torch)
    install(torch, *packages)
    if fault := fault_of(VENV_PYTHON, "cpu", *packages):
        sys.exit(f"run.sh: the new .venv does not work: {fault}")
    return VENV_PYTHON


if __name__ == "__main__" and sys.argv[1:2] == ["--examine"]:
    print("\nfault:", own_fault(*sys.argv[2:]))
elif __name__ == "__main__":
    try:
        python = choose(sys.argv[1:])
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"run.sh: could not set up {VENV}: {error}")
    except KeyboardInterrupt:
        sys.exit("run.sh: interrupted. The next run finishes the set-up.")
    if python == VENV_PYTHON and not INSIDE_VENV:
        say(f'Using {VENV}. For the other commands: source "{VENV}/bin/activate"')
    print(python)
