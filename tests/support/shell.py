"""The `tenure` command, as a user runs it."""

import json
import os
import pty
import select
import subprocess
import time

from tests.support.cluster import TENURE, clean_environment


class Shell:
    def __init__(self, home, directory, **environment):
        self.home, self.directory, self.command = home, directory, TENURE
        self.environment = clean_environment() | {"TENURE_HOME": str(home), **environment}

    def configure(self, text):
        self.home.mkdir(parents=True, exist_ok=True)
        (self.home / "config.toml").write_text(text)

    def __call__(self, *arguments, code=0, input="", **environment):
        done = subprocess.run(
            [*self.command, *arguments],
            cwd=self.directory,
            env=self.environment | environment,
            input=input,
            capture_output=True,
            text=True,
        )
        assert done.returncode == code, done.stderr
        own = [line for line in done.stderr.splitlines() if not line.startswith("  │ ")]
        assert "Traceback" not in "\n".join(own)  # The other lines are a command's output.
        return done

    def refuses(self, *arguments, code=2, **options):
        """The one line that the command fails with."""
        done = self(*arguments, code=code, **options)
        [line] = [line for line in done.stderr.splitlines() if "starting the local" not in line]
        assert done.stdout == ""
        return line

    def json(self, *arguments, **options):
        return [
            json.loads(line) for line in self(*arguments, "--json", **options).stdout.splitlines()
        ]

    def in_terminal(self, *arguments):
        return Terminal([*self.command, *arguments], self.directory, self.environment)


class Terminal:
    def __init__(self, command, directory, environment):
        self._screen, theirs = pty.openpty()
        self.shown = ""
        self.process = subprocess.Popen(
            command, cwd=directory, env=environment, stdin=theirs, stdout=theirs, stderr=theirs
        )
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)

    def expect(self, text):
        """Return what was shown up to the text, and forget it."""
        deadline = time.monotonic() + 30
        while text not in self.shown:
            assert select.select([self._screen], [], [], deadline - time.monotonic())[0], self.shown
            self.shown += os.read(self._screen, 65536).decode()
        before, _, self.shown = self.shown.partition(text)
        return before

    def type(self, line, end="\n"):
        os.write(self._screen, f"{line}{end}".encode())
