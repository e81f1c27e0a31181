"""Finds and runs outside programs."""

import contextlib
import shutil
import socket
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def find(name):
    path = shutil.which(name)
    assert path, f"{name} is not on PATH; .ci/run shows how to install it"
    return path


def run(name, *arguments, **options):
    """Return the program's output, and fail with it unless the program succeeds."""
    done = subprocess.run([find(name), *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextlib.contextmanager
def running(folder, name, *arguments):
    """Yield a check that fails, with the program's output, once the program has ended."""
    log = folder / f"{name}.log"
    with log.open("wb") as output:
        command = [find(name), *arguments]
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)

    def assert_alive():
        assert process.poll() is None, log.read_text()[-4000:]

    try:
        yield assert_alive
    finally:
        process.kill()
        process.wait()


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]
