"""Running a command in this process."""

import json
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from unittest.mock import patch

import pytest

from kfc_dask.cli import main


def outcome(*arguments):
    """The exit status, standard output and standard error."""
    with (
        patch.object(signal, "signal"),
        patch.object(sys, "argv", ["kfc-dask", *map(str, arguments)]),
        redirect_stdout(StringIO()) as out,
        redirect_stderr(StringIO()) as err,
        pytest.raises(SystemExit) as exit,
    ):
        main.main()
    return exit.value.code, out.getvalue(), err.getvalue()


def run(*arguments, fails=False, as_json=True):
    """A command's result, or with ``fails`` its error message."""
    status, out, err = outcome(*arguments, *["--json"] * as_json)
    assert bool(status) == fails, err
    return err if fails else json.loads(out) if as_json else out
