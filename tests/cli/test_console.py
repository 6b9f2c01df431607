"""What the commands print, and where."""

import io
import json
import logging
import os
import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
from rich.console import Console

from kfc_dask.arrays.progress import Steps
from kfc_dask.cli import console

HOSTILE = "\x1b[2J[/red]:smile:\r\x9b\u202e"
SPELLED = r"\x1b[2J[/red]:smile:\r\x9b\u202e"


def test_users_text_stays_text(capsys):
    table = pd.DataFrame({HOSTILE: [HOSTILE, "Bø\n"]})
    result = {"table": table, "classes": [HOSTILE], HOSTILE: {HOSTILE: [HOSTILE]}}
    console.show(result, as_json=False)
    console.say(f"two\n  lines {HOSTILE}")
    printed = capsys.readouterr()
    assert printed.out.count(SPELLED) == 6 and r"Bø\n" in printed.out
    assert printed.err == f"two lines {SPELLED}\n"
    console.show(result, as_json=True)
    printed = capsys.readouterr().out
    assert printed.isascii() and "\x1b" not in printed
    assert json.loads(printed)["classes"] == [HOSTILE]


def test_a_terminal_gets_bars_with_literal_names(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen = Console(file=io.StringIO(), force_terminal=True, width=200, **console._LITERAL)
    monkeypatch.setattr(console, "err", screen)
    with console.showing_progress(), Steps(HOSTILE, 2) as steps:
        steps.advance()
    assert SPELLED in screen.file.getvalue() and "1/2" in screen.file.getvalue()


def test_a_log_gets_lines_for_long_stages_alone(capsys, monkeypatch):
    timers, clock = [], SimpleNamespace(now=0.0)

    class Timer:
        def __init__(self, _, function):
            self.fire = function

        def start(self):
            timers.append(self)

        def cancel(self):
            self.fire = lambda: None

    monkeypatch.setattr(console, "threading", SimpleNamespace(Timer=Timer))
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: clock.now))
    lines = console.LongStages()
    for report in [("quick", 0, 1), ("quick", 1, 1), ("slow", 0, 4)]:
        lines(*report)
    for timer in timers:
        timer.fire()
    for clock.now, done in [(10, 1), (40, 2), (45, 3), (50, 4)]:
        lines("slow", done, 4)
    expected = ["slow: 0/4", "slow: 2/4, 40.0 s remaining", "slow: 4/4, took 50.0 s"]
    assert capsys.readouterr().err.splitlines() == expected


def test_only_results_reach_standard_output(capfd):
    with console.showing_progress():
        print("a member's chatter")
        os.write(1, b"and its compiled code's\n")
    os.write(1, b"result\n")
    printed = capfd.readouterr()
    assert printed.out == "result\n" and printed.err.count("\n") == 2


def test_only_our_own_warnings_are_printed_and_only_once(capsys):
    ours = {"__name__": "kfc_dask.somewhere", "warnings": warnings, "np": np}
    with console.showing_warnings():
        warnings.simplefilter("always")
        for _ in range(2):
            exec("warnings.warn('ours,\\nin two lines', stacklevel=2); np.log(np.zeros(1))", ours)
        warnings.warn("another library's", stacklevel=1)
        logging.getLogger("kfc_dask").warning("logged")
    assert capsys.readouterr().err == "Warning: ours, in two lines\nWarning: logged\n"
