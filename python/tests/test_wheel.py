"""The wheel, as a user gets it. `SATEEN_WHEELS` names the folder that holds it."""

import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]


def test_the_readmes_example_runs_in_a_new_environment(tmp_path: Path) -> None:
    (wheel,) = Path(os.environ["SATEEN_WHEELS"]).glob("sateen-*.whl")
    venv.create(tmp_path, symlinks=True)
    python, (packages,) = tmp_path / "bin/python", tmp_path.glob("lib/python*/site-packages")
    # With no PATH there is no compiler to find.
    bare = {"PATH": "", "HOME": str(tmp_path)}
    install = [sys.executable, "-m", "pip", "--python", str(python), "install", "--no-deps", "--no-index", str(wheel)]
    subprocess.run(install, check=True, env=bare)
    # PyTorch is gigabytes, so it is borrowed.
    (packages / "borrowed.pth").write_text(str(Path(torch.__file__).parents[1]))

    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    report = "import sateen; print(sateen.kernels_compiled(), sateen.__file__, open('/proc/self/maps').read())"
    (tmp_path / "example.py").write_text(example + report)
    printed = subprocess.run(
        [python, "example.py"], check=True, cwd=tmp_path, env=bare, stdout=subprocess.PIPE, text=True
    )
    assert re.search(rf"^[1-9]\d* {re.escape(str(packages))}/sateen/", printed.stdout, re.MULTILINE)
    assert not re.search("libLLVM|libMLIR|/usr/lib/llvm", printed.stdout)
    assert (packages / "sateen/py.typed").exists() and (packages / "sateen/_native.pyi").exists()
