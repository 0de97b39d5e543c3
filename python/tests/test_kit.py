"""The GPU kit's runner, rehearsed in the simulator."""

import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest

KIT = Path(__file__).parents[2] / "benchmarks/gpu-kit"
pytestmark = pytest.mark.cpu


def run(*words: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, KIT / "run", *map(str, words)], capture_output=True, text=True)


def test_a_rehearsal_says_what_needs_a_card_and_keeps_the_last_report(tmp_path: Path) -> None:
    for parts in (["trace"], ["bench", "kernels"]):
        assert run(tmp_path, "--device", "sim:sm_90a", *parts).returncode == 0
    report = (tmp_path / "report.md").read_text()
    assert report.count("need a card") == 3 and report.count("No part failed") == 2
    assert "| attention, bfloat16 |" in report and " µs" not in report


def test_a_failed_part_leaves_the_others_to_run(tmp_path: Path) -> None:
    assert run(tmp_path, "trace", "bench", "--device", "sim:nothing").returncode == 1
    report = (tmp_path / "report.md").read_text()
    assert "These parts failed: trace, bench" in report and "nothing" in report.partition("## bench")[2]


def test_a_hang_is_ended_and_keeps_what_it_printed(tmp_path: Path) -> None:
    part = runpy.run_path(str(KIT / "runner.py"))["Part"]("", {}, tmp_path, tmp_path / "log", time.monotonic() + 2)
    part.show(["/bin/sh", "-c", "echo begun; echo '```' >&2; while :; do /bin/sleep 1; done"])
    assert part.has_failed and "".join(part.text) == "begun\n\nFAILED: out of time\n\n````text\n```\n````\n\n"


def test_another_file_of_the_reports_name_stays(tmp_path: Path) -> None:
    (tmp_path / "report.md").write_text("my notes")
    assert "choose another folder" in run(tmp_path, "--device", "sim:sm_90a").stderr
    assert (tmp_path / "report.md").read_text() == "my notes"
