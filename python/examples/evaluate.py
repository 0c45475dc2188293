"""Score solutions against their tests, each in a sandbox of its own, and print a table.

    python evaluate.py [TASKS]

TASKS is UTF-8 and has one JSON object a line, with the texts `id`, `solution` and `test`.
"""

import json
import sys
from pathlib import Path
from typing import NamedTuple

from forkd import EvalResult, ForkdError, Sandbox

AT_ONCE = 8
TIMEOUT_SECS = 5
MAX_DETAIL = 60


class Task(NamedTuple):
    id: str
    solution: str
    test: str


def read_tasks(path: Path) -> list[Task]:
    tasks = []
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
        if not line.strip():
            continue
        try:
            tasks.append(parse_task(line))
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
    if not tasks:
        raise ValueError("it holds no task")
    return tasks


def parse_task(line: str) -> Task:
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not one JSON object: {error.msg} at column {error.colno}") from None
    for name in Task._fields:
        if not (isinstance(fields, dict) and isinstance(fields.get(name), str) and fields[name]):
            raise ValueError(f'the task has no text "{name}"')
    return Task(*(fields[name] for name in Task._fields))


def evaluate(tasks: list[Task]) -> list[EvalResult | Exception]:
    with Sandbox.spawn(len(tasks), timeout=TIMEOUT_SECS) as children:
        task_of = dict(zip(children, tasks, strict=True))

        def attempt(child: Sandbox) -> EvalResult:
            loaded = child.run_code(task_of[child].solution)
            return loaded if loaded.error else child.run_code(task_of[child].test)

        return children.map(attempt)


def verdict(outcome: EvalResult | Exception) -> tuple[str, str]:
    if isinstance(outcome, Exception):  # the sandbox failed, and not the solution
        return "error", str(outcome)
    if outcome.timed_out:
        return "timeout", ""
    return ("fail", outcome.error) if outcome.error else ("pass", "")


def printable(text: str) -> str:
    """A solution chooses its error's text, which must not steer the terminal."""
    return "".join(each if each.isprintable() else " " for each in text[:MAX_DETAIL])


def main(path: Path) -> None:
    try:
        tasks = read_tasks(path)
    except (OSError, ValueError) as error:
        sys.exit(f"evaluate: {path}: {error}")
    width = max(len("task"), *(len(printable(task.id)) for task in tasks))
    print(f"{'task':<{width}}  result   detail")
    passed = 0
    for first in range(0, len(tasks), AT_ONCE):
        batch = tasks[first : first + AT_ONCE]
        for task, outcome in zip(batch, evaluate(batch), strict=True):
            result, detail = verdict(outcome)
            passed += result == "pass"
            print(f"{printable(task.id):<{width}}  {result:<7}  {printable(detail)}".rstrip())
    print(f"\n{passed} of {len(tasks)} passed")


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("tasks.jsonl"))
    except ForkdError as error:
        sys.exit(f"evaluate: {error}")
