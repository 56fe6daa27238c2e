"""A wheel built from this checkout works on its own."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]


def output(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    pytest.importorskip("build")
    pytest.importorskip("hatchling")
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    output(*build, "--outdir", tmp_path, cwd=CHECKOUT)
    (wheel,) = tmp_path.glob("*.whl")

    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    install = [sys.executable, "-m", "pip", "--python", python, "install"]
    output(*install, "--no-deps", "--no-index", wheel, cwd=tmp_path)

    # Borrow the dependencies instead of downloading them. Folders named in a .pth file are not
    # searched for more .pth files, so the checkout's editable install stays out of sight.
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(home)}))
    origins = [importlib.util.find_spec(name).origin for name in ("torch", "click", "rich")]
    (packages / "borrowed.pth").write_text("".join(f"{Path(o).parents[1]}\n" for o in origins))

    imported = output(python, "-c", "import paceline; print(paceline.__file__)", cwd=tmp_path)
    assert imported.startswith(str(packages))
    assert (packages / "paceline" / "py.typed").exists()
    demo = output(home / "bin" / "paceline", "demo", "--steps", "50", cwd=tmp_path)
    assert demo.count("ms a step") == 2
    assert "Results match" in demo
