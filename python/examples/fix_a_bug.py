"""Try four patches for a failing test at once, and bring the one that passes back as a branch.

Each attempt queues a notification, and only the winner's is released. With a URL as the argument
it is posted there, and otherwise it comes back as a message.
"""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from forkd import Sandbox

SOURCE = "def median(values):\n    values, n = sorted(values), len(values)\n    return BODY\n"
TEST = "from stats import median\nassert (median([3, 1, 2]), median([4, 1, 3, 2])) == (2, 2.5)\n"
NOTIFY = """
import os, sys, forkd
news = {"fixed_by": os.environ["FORKD_ATTEMPT"]}
forkd.outbox.post(sys.argv[1], json=news) if sys.argv[1:] else forkd.outbox.message(news)
"""


def propose_patches() -> list[str]:
    """A model would plug in here: ask it for several, or give each fork an agent's command."""
    bodies = [
        "values[(n - 1) // 2]",
        "values[n / 2]",
        "(values[n // 2] + values[(n - 1) // 2]) / 2",
        "max(values) - 1",
    ]
    return [f"printf %s {shlex.quote(SOURCE.replace('BODY', body))} >stats.py" for body in bodies]


def passes(child: Sandbox, directory: str) -> bool:
    return child.commands.run("python3 test_stats.py", cwd=directory).exit_code == 0


def main(repo: Path) -> None:
    def git(*args: str) -> None:
        identity = ["-c", "user.name=forkd", "-c", "user.email=forkd@localhost"]
        subprocess.run(["git", "--no-pager", *identity, *args], cwd=repo, check=True)

    (repo / "stats.py").write_text(SOURCE.replace("BODY", "values[n // 2]"))
    (repo / "test_stats.py").write_text(TEST)
    git("init", "--quiet")
    git("add", ".")
    git("commit", "--quiet", "--no-gpg-sign", "--message", "Add a median with a bug")

    notify = shlex.join(["python3", "-c", NOTIFY, *sys.argv[1:2]])
    commands = [f"{patch} && {notify}" for patch in propose_patches()]
    with Sandbox() as sandbox:
        result = sandbox.explore_repo(repo, commands, passes)
    for attempt in result.attempts:
        said = attempt.output.splitlines()[-1:] or [str(attempt.error or "the test passes")]
        print(attempt.branch, attempt.outcome, *said, flush=True)
    if result.winner is None:
        sys.exit("no patch passed")
    for item in result.outbox:
        print("released:", item.url or item.message, item.error or item.outcome, flush=True)
    git("diff", "HEAD", str(result.winner.branch))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
