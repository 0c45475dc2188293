"""Search for several rounds, and keep the best two whole machines of each."""

from forkd import Controller, Sandbox

TARGET, MOVES, ROUNDS, WIDTH = 46, ["+ 3", "* 4", "- 2"], 3, 2


def expand(tag: str) -> list[tuple[float, str]]:
    """Try each move from a saved state. A model would plug in here, to propose the moves."""
    tags = {}

    def attempt(child: Sandbox, move: str) -> float:
        distance = child.eval(f"x = x {move}; moves.append({move!r}); abs(x - {TARGET})")
        tags[move] = child.branch(ttl_secs=600)
        return -float(str(distance))

    with Sandbox(tag) as sandbox:
        attempts = sandbox.explore(MOVES, attempt, adopt=False).attempts
    return [(each.score, tags[each.candidate]) for each in attempts if each.score is not None]


def main() -> None:
    with Sandbox() as sandbox:
        sandbox.eval("x, moves = 3, []")
        beam = [sandbox.branch(ttl_secs=600)]
        saved = list(beam)
        for _ in range(ROUNDS):
            scored = sorted((each for tag in beam for each in expand(tag)), reverse=True)
            saved += [tag for _, tag in scored]
            beam = [tag for _, tag in scored[:WIDTH]]
        sandbox.rollback(beam[0])
        print(sandbox.eval("x, moves"))
    for tag in reversed(saved):
        Controller().delete_snapshot(tag)


if __name__ == "__main__":
    main()
