"""`run.sh` on each kind of machine. Python and venv are real; pip, torch and the rest stand in."""

import json
import os
import platform
import runpy
import shutil
import subprocess
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
INSTALL = runpy.run_path(str(ROOT / "scripts/install.py"))
TRAINING = INSTALL["TRAINING"]
PACKAGES = f"lib/{INSTALL['VERSION']}/site-packages"

H100 = "580.65.06, 9.0"
V100 = "580.65.06, 7.0"
x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="the CUDA 12 wheels are x86")

# Writes a stand-in for each requirement that is not met, and logs it. TORCH_IS says how torch behaves.
PIP = '''
import os, re, shutil, sys, sysconfig
from pathlib import Path

TORCH = """
import os
class cuda:
    is_available = lambda: KIND != "cpu"
class ones:
    def __init__(self, size, device):
        if KIND != "good" and device == "cuda":
            raise RuntimeError(KIND)
    def item(self):
        return 1
if KIND == "crash":
    os._exit(139)
"""
folder = Path(sysconfig.get_path("purelib"))
words = sys.argv[2:]
if "--target" in words:
    shutil.copy(__file__, words[1])
    sys.exit()
print("pip says hello")
numbers = lambda version: [int(part) for part in re.findall(r"\\d+", version)]
for requirement in [word for word in words if not word.startswith("-")]:
    name, version = re.match(r"(\\w+)[>=]*(.*)", requirement.removesuffix(".*").replace("-", "_")).groups()
    seen = [Path(entry, f"{name}-0.dist-info/METADATA") for entry in sys.path]
    seen = [file.read_text().split()[-1] for file in seen if file.exists()]
    if seen and numbers(seen[0]) >= numbers(version):
        continue
    with open(os.environ["PIP_CALLS"], "a") as log:
        print(requirement, file=log)
    info = folder / f"{name}-0.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Name: {name}\\nVersion: {version or 1}\\n")
    if os.environ.get("PIP_DIES"):
        sys.exit(1)
    if name == "pip":
        continue
    (folder / name).mkdir(exist_ok=True)
    source = f"KIND = {os.environ.get('TORCH_IS', 'good')!r}" + TORCH
    (folder / name / "__init__.py").write_text(source if name == "torch" else "")
    (folder / name / "modeling_utils.py").touch()
    (folder / name / "__main__.py").write_text(f"import sys; print({name!r}, *sys.argv[1:])")
'''

ENSUREPIP = """
import os, shutil, sysconfig
shutil.copy(os.environ["STAND_IN_PIP"], sysconfig.get_path("purelib"))
print("Successfully installed pip")
"""

MSARL = """
import importlib.util, json, sys, torch, transformers, scipy, matplotlib
vision = importlib.util.find_spec("torchvision") is not None
print(json.dumps(dict(prefix=sys.prefix, torch=torch.__file__, vision=vision, argv=sys.argv[1:])))
"""


class Machine:
    """A checkout, and a venv of the user's that is first on PATH."""

    def __init__(self, folder):
        self.folder = folder
        self.checkout = folder / "my checkout"
        self.venv = self.checkout / ".venv"
        self.home = folder / "user's env"
        self.tools = folder / "tools"
        self.tools.mkdir()
        (self.checkout / "scripts").mkdir(parents=True)
        for name in ("run.sh", "scripts/install.py"):
            shutil.copy(ROOT / name, self.checkout / name)
        (self.checkout / "msarl.py").write_text(MSARL)
        (folder / "pip.py").write_text(PIP)
        (self.tools / "ensurepip.py").write_text(ENSUREPIP)
        self.tool("nvidia-smi", "exit 1")
        venv.create(self.home, symlinks=True)
        self.env = {
            "PATH": os.pathsep.join([str(self.home / "bin"), str(self.tools), os.environ["PATH"]]),
            "PYTHONPATH": str(self.tools),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PIP_NO_INDEX": "1",  # should a real pip ever run, it can fetch nothing
            "PIP_CALLS": str(folder / "calls"),
            "STAND_IN_PIP": str(folder / "pip.py"),
        }

    def tool(self, name, script):
        (self.tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.tools / name).chmod(0o755)

    def gpu(self, cards):
        self.tool("nvidia-smi", f"echo '{cards}'")

    def preinstall(self, *requirements, into=None, **env):
        python = (into or self.home) / "bin/python"
        command = [python, self.folder / "pip.py", "install", *requirements]
        subprocess.run(command, env=self.env | env, check=True, capture_output=True, timeout=300)

    def run(self, *arguments, **env):
        (self.folder / "calls").write_text("")
        command = ["bash", self.checkout / "run.sh", *arguments]
        return subprocess.run(
            command, cwd=self.home, env=self.env | env, capture_output=True, text=True, timeout=300
        )

    def train(self, *arguments, **env):
        result = self.run(*arguments, **env)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def refusal(self, *arguments, **env):
        result = self.run(*arguments, **env)
        assert result.returncode == 1 and not result.stdout and "Traceback" not in result.stderr
        return result.stderr.splitlines()[-1]

    def fetched(self):
        return (self.folder / "calls").read_text().split()

    def torch_folder(self, *arguments, **env):
        """Train, and return the environment whose torch was used."""
        return Path(self.train(*arguments, **env)["torch"]).parents[4]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path.resolve())


def test_a_complete_python_is_used_as_it_is(machine):
    machine.preinstall("torch==2.6", "torchvision", *TRAINING)
    ran = machine.train("--out", "a b")
    assert ran["prefix"] == str(machine.home) and ran["argv"] == ["train", "--out", "a b"]
    assert not machine.venv.exists()


def test_an_active_venv_lends_its_torch_and_is_left_unchanged(machine):
    machine.gpu(H100)
    machine.preinstall("torch==2.6", "torchvision", "numpy", "transformers==4.57")
    before = {path: path.lstat().st_mtime_ns for path in machine.home.rglob("*")}
    assert machine.torch_folder() == machine.home
    assert machine.fetched() == ["transformers>=5.17", "jinja2>=3.1.6", "tqdm", "scipy", "matplotlib"]
    assert machine.torch_folder() == machine.home and not machine.fetched()
    assert before == {path: path.lstat().st_mtime_ns for path in machine.home.rglob("*")}


@pytest.mark.parametrize("version, fetched", [("3.1.5", ["jinja2>=3.1.6"]), ("3.1.10", [])])
def test_whole_versions_are_compared(machine, version, fetched):
    others = [package for package in TRAINING if not package.startswith("jinja2")]
    machine.preinstall("torch==2.6.0a0+df5bbc0", f"jinja2=={version}", *others)
    ran = machine.train()
    assert ran["prefix"] == str(machine.venv if fetched else machine.home)
    assert machine.fetched() == fetched


def test_a_torch_below_the_floor_goes_out_of_view_with_its_torchvision(machine):
    machine.preinstall("torch==2.5", "torchvision", *TRAINING)
    ran = machine.train()
    assert ran["torch"].startswith(str(machine.venv)) and not ran["vision"]


@pytest.mark.parametrize("name", ["torchvision", "scipy"])
def test_a_package_that_does_not_import_goes_out_of_view(machine, name):
    machine.preinstall("torch==2.8", name)
    (machine.home / PACKAGES / name / "__init__.py").write_text("raise RuntimeError('no operator')")
    assert f"{name} does not import: RuntimeError('no operator')" in machine.run().stderr
    assert machine.torch_folder() == machine.venv and not machine.fetched()


@x86_only
@pytest.mark.parametrize("kind", ["cpu", "no kernel image is available", "crash"])
def test_a_torch_that_cannot_use_the_gpu_is_replaced(machine, kind):
    machine.gpu(V100)
    machine.preinstall("torch==2.13", *TRAINING, TORCH_IS=kind)
    assert machine.torch_folder() == machine.venv
    assert machine.fetched() == ["torch==2.10.*", *TRAINING]


@pytest.mark.parametrize(
    "kind, flags, env",
    [("out of memory", [], {}), ("cpu", ["--device", "cpu"], {}), ("cpu", [], {"CUDA_VISIBLE_DEVICES": ""})],
)
def test_torch_is_not_blamed_for_a_full_or_unwanted_gpu(machine, kind, flags, env):
    machine.gpu(H100)
    machine.preinstall("torch==2.13", *TRAINING, TORCH_IS=kind)
    assert machine.torch_folder(*flags, **env) == machine.home


@pytest.mark.parametrize(
    "cards, processor, torch",
    [
        (H100, "x86_64", "torch>=2.11"),
        (H100, "aarch64", "torch>=2.11"),
        ("580.65.06, 12.0", "x86_64", "torch>=2.11"),
        ("580.65.06, 7.5", "x86_64", "torch>=2.11"),
        ("575.57.08, 9.0", "x86_64", "torch==2.10.*"),
        ("525.60.13, 8.0", "x86_64", "torch==2.10.*"),
        ("550.54.15, [N/A]", "x86_64", "torch==2.10.*"),
        (V100, "x86_64", "torch==2.10.*"),
        (f"{H100}\n{V100}", "x86_64", "torch==2.10.*"),
        ("580.65.06, 6.0", "x86_64", "torch==2.7.*"),
        ("470.82.01", "x86_64", None),
        ("570.86.15, 9.0", "aarch64", None),
        ("No devices were found", "x86_64", "torch>=2.6"),
    ],
)
def test_the_wheel_suits_the_driver_and_the_card(tmp_path, monkeypatch, cards, processor, torch):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{cards}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("platform.machine", lambda: processor)
    assert INSTALL["suitable_torch"]([]) == torch


def test_a_driver_that_no_wheel_suits_needs_a_torch_of_the_users(machine):
    machine.tool("nvidia-smi", 'case "$*" in *compute_cap) exit 2;; esac; echo 470.82.01')
    assert "no torch on PyPI suits" in machine.refusal()
    assert not machine.venv.exists()
    machine.preinstall("torch==2.6")
    assert machine.torch_folder() == machine.home


def test_the_right_torch_is_fetched_once_and_again_only_on_request(machine):
    machine.gpu(H100)
    assert "pip says hello" in machine.run(TORCH_IS="cpu").stderr
    assert machine.torch_folder() == machine.venv and not machine.fetched()
    machine.preinstall("torch==2.8", *TRAINING)
    assert machine.torch_folder(FRESH_TORCH="1") == machine.venv
    assert machine.fetched() == ["torch>=2.11", *TRAINING]


@x86_only
def test_a_venv_made_for_another_card_is_rebuilt_even_while_active(machine):
    machine.gpu(H100)
    machine.train(TORCH_IS="no kernel image is available")
    machine.gpu(V100)
    assert machine.torch_folder(PYTHON=str(machine.venv / "bin/python")) == machine.venv
    assert machine.fetched()[0] == "torch==2.10.*"


def test_a_python_without_ensurepip_needs_a_pip_of_its_own(machine):
    (machine.tools / "ensurepip.py").write_text("raise SystemExit('ensurepip is not available')")
    assert "install python3-venv" in machine.refusal()
    shutil.copy(machine.folder / "pip.py", machine.home / PACKAGES)
    assert machine.torch_folder() == machine.venv


def test_a_half_finished_or_damaged_venv_heals(machine):
    assert "pip failed" in machine.refusal(PIP_DIES="1")
    assert machine.torch_folder() == machine.venv
    for lost in ("bin/python", f"{PACKAGES}/transformers/modeling_utils.py"):
        (machine.venv / lost).unlink()
        assert machine.torch_folder() == machine.venv and machine.fetched()
    assert not list(machine.checkout.glob(".venv-old-*"))


def test_the_venv_follows_the_python_that_is_named(machine):
    machine.preinstall("torch==2.8")
    machine.train()
    other = machine.folder / "other"
    venv.create(other, symlinks=True)
    machine.preinstall("torch==2.9", into=other)
    assert machine.torch_folder(PYTHON=str(other / "bin/python")) == other
    shutil.rmtree(other)
    assert machine.torch_folder() == machine.home


def test_a_venv_that_the_user_made_is_never_deleted(machine):
    venv.create(machine.venv, symlinks=True)
    machine.preinstall("torch==2.8", "theirs", into=machine.venv)
    assert machine.torch_folder() == machine.venv and machine.fetched() == TRAINING
    machine.train(FRESH_TORCH="1")
    assert list(machine.checkout.glob(f".venv-old-*/.venv/{PACKAGES}/theirs"))


def test_a_venv_from_release_1_1_is_kept(machine):
    machine.gpu(H100)
    venv.create(machine.venv, symlinks=True)
    machine.preinstall("torch==2.13", "jinja2==3.1.2", *set(TRAINING) - {"jinja2>=3.1.6"}, into=machine.venv, TORCH_IS="cpu")
    record = {"python": f"{INSTALL['VERSION']} in {machine.home}", "torch": "torch>=2.11"}
    (machine.venv / "run_sh.json").write_text(json.dumps(record))
    assert machine.torch_folder(PYTHON=str(machine.home / "bin/python")) == machine.venv
    assert machine.fetched() == ["jinja2>=3.1.6"]


def test_the_test_command_adds_only_its_tools(machine):
    machine.train()
    lines = machine.run("test", "-k", "grpo").stdout.splitlines()
    assert machine.fetched() == INSTALL["TESTING"]
    assert [line.split()[0] for line in lines] == ["ruff", "mypy", "pytest"]
    assert lines[-1] == "pytest -q -p xdist.plugin -n 2 -k grpo"


def test_bad_input_gets_one_line(machine):
    assert "Python 3.10 or later" in machine.refusal(PYTHON="/no/such/python")
    assert "must be 0 or 1" in machine.refusal(FRESH_TORCH="please")
    (machine.tools / "torchvision").mkdir()
    assert "Take it off PYTHONPATH" in machine.refusal()


def test_the_floors_are_those_of_the_package():
    declared = (ROOT / "pyproject.toml").read_text()
    for requirement in [INSTALL["TORCH"], *TRAINING]:
        assert f'"{requirement}"' in declared
