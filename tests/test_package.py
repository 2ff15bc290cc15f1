"""It installs, its pieces come out, and its docs run."""

import doctest
import os
import shutil
import subprocess
import sys

import pytest
from conftest import QUICK, ROOT, flags, metrics


@pytest.mark.parametrize("name", ["generate", "grpo", "sandbox", "grade", "data"])
def test_a_leaf_module_runs_its_example_alone(tmp_path, name):
    shutil.copy(ROOT / f"{name}.py", tmp_path)
    check = f"import doctest, {name}; failed, tried = doctest.testmod({name}); assert tried and not failed"
    subprocess.run([sys.executable, "-E", "-c", check], cwd=tmp_path, check=True, timeout=300)


def test_the_installed_command_trains_from_another_folder(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    source.mkdir()
    for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md", ROOT / "LICENSE"]:
        shutil.copy(path, source)
    shutil.copytree(ROOT / "msarl_kit", source / "msarl_kit")
    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", target, source], check=True, timeout=300)
    assert {path.name for path in target.glob("*.py")} == {path.name for path in ROOT.glob("*.py")} - {"plain.py"}
    command = [target / "bin/msarl", "train", "--preset", "tiny", *flags(QUICK)]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(target)}, check=True, timeout=300)
    assert metrics(tmp_path / "runs/tiny")[-1]["step"] == 2


def test_the_tutorial_prints_what_it_says(monkeypatch):
    monkeypatch.chdir(ROOT)
    failed, tried = doctest.testfile("docs/tutorial.md", module_relative=False, encoding="utf-8")
    assert tried and not failed
