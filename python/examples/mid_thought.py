"""Fork an agent's sandbox halfway through its work, try each next step, and keep the best."""

from forkd import Sandbox

# The work so far: variables, a file, and a program that is waiting for its input.
SO_FAR = """
x = np.linspace(0, 4, 200)
y = 3 * x**2 - 2 * x + np.random.default_rng(1).normal(0, 0.5, x.size)
def error(model):
    return float(np.sqrt(np.mean((model(x) - y) ** 2)))
"""
NEXT_STEPS = {
    "a constant": "model = lambda x: y.mean()",
    "a line": "model = np.poly1d(np.polyfit(x, y, 1))",
    "a parabola": "model = np.poly1d(np.polyfit(x, y, 2))",
    "a mistake": "del x, y; model",
}


def main() -> None:
    with Sandbox() as sb:
        sb.eval(SO_FAR)
        sb.files.write("notes.txt", "loaded the data\n")
        recorder = sb.commands.start("cat >>notes.txt")

        with sb.fork(len(NEXT_STEPS)) as children:
            idea_of = dict(zip(children, NEXT_STEPS, strict=True))

            def attempt(child: Sandbox) -> float:
                own_recorder = child.commands.attach(recorder.id)
                own_recorder.send(f"tried {idea_of[child]}\n")
                own_recorder.close_stdin()
                own_recorder.wait()
                child.eval(NEXT_STEPS[idea_of[child]])
                return float(child.eval("error(model)") or "nan")

            errors = {}
            for child, outcome in zip(children, children.map(attempt), strict=True):
                if isinstance(outcome, Exception):
                    print(f"{idea_of[child]}: {outcome}")
                else:
                    print(f"{idea_of[child]}: error {outcome:.2f}")
                    errors[child] = outcome
            best = min(errors, key=errors.__getitem__)
            print(f"\nThe best child's notes:\n{best.files.read('notes.txt')}")

        print(f"The source's notes:\n{sb.files.read('notes.txt')}", end="")


if __name__ == "__main__":
    main()
