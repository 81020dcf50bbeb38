"""Following a page of the docs as its reader would, in the current directory."""

import contextlib
import io
import re
import shlex
import subprocess
import sys

from ckport.cli import main
from support import ROOT


def follow(page, start=""):
    """Run a page's blocks in order, from the text `start` on, and give the names that its Python defines.

    Each command of an `sh` block must succeed. One of a `console` block must print the lines beneath it, in which
    `…` stands for any text.
    """
    text = (ROOT / page).read_text("utf-8")
    names = {}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text[text.index(start) :], re.DOTALL):
        block = block.replace("\\\n", "")
        if language == "python":
            exec(block, names)
        elif language == "sh":
            for command in block.splitlines():
                status, printed = run(command)
                assert status == 0, f"$ {command}\n{printed}"
        elif language == "console":
            for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                command, _, shown = step.partition("\n")
                _, printed = run(command)
                assert is_shown(printed, shown), f"{page} shows other output than this:\n$ {command}\n{printed}"
    return names


def is_shown(printed, shown):
    return re.fullmatch(".*".join(map(re.escape, shown.split("…"))), printed, re.DOTALL) is not None


def run(command):
    """The exit status of a command, and all that a terminal would show."""
    words = shlex.split(command, comments=True)
    if not words:
        return 0, ""
    if words[0] == "ckport":
        with contextlib.redirect_stdout(io.StringIO()) as terminal, contextlib.redirect_stderr(terminal):
            return main(words[1:]), terminal.getvalue()
    program = sys.executable if words[0] == "python" else words[0]
    done = subprocess.run([program, *words[1:]], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.returncode, done.stdout
