"""Fork children from the warm parent, and compare that with booting one."""

import statistics
import sys
import time

from forkd import ForkdError, Sandbox, SandboxInfo

CHILDREN = 10
SINGLE_FORKS = 5
EXPRESSION = "float(np.random.rand(100, 100).sum())"
MIB = 1 << 20


def time_to_first_result(*, cold: bool) -> float:
    began = time.perf_counter()
    with Sandbox(cold=cold) as sandbox:
        sandbox.eval(EXPRESSION)
        return time.perf_counter() - began


def fork_many() -> tuple[float, list[SandboxInfo]]:
    """Print each child's result. Return the time until the last, and the children's records."""
    print(f"Forking {CHILDREN} children; each computes {EXPRESSION}\n", flush=True)
    began = time.perf_counter()
    with Sandbox.spawn(CHILDREN) as children:
        results = children.eval(EXPRESSION)
        elapsed = time.perf_counter() - began
        infos = [child.info() for child in children]
    for info, result in zip(infos, results, strict=True):
        if isinstance(result, Exception):
            raise result
        print(f"  {info.id}  {result}")
    return elapsed, infos


def row(label: str, value: str) -> None:
    print(f"  {label:<40}{value:>12}", flush=True)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms"


def show_times(all_at_once: float) -> None:
    print("\nFrom the call to the first numpy result", flush=True)
    forked = statistics.median(time_to_first_result(cold=False) for _ in range(SINGLE_FORKS))
    cold = time_to_first_result(cold=True)
    row("cold boot", milliseconds(cold))
    row(f"fork (median of {SINGLE_FORKS}, one at a time)", milliseconds(forked))
    row("cold boot / fork", f"{cold / forked:.1f}x")
    row(f"all {CHILDREN} children at once", milliseconds(all_at_once))


def show_memory(infos: list[SandboxInfo]) -> None:
    print(f"\nMemory per child (mean of {len(infos)})")
    proportional = statistics.mean(info.memory_pss_bytes for info in infos)
    private = statistics.mean(info.memory_private_bytes for info in infos)
    row("proportional (PSS)", f"{proportional / MIB:.1f} MiB")
    row("private", f"{private / MIB:.1f} MiB")


def show_isolation(info: SandboxInfo) -> None:
    print(f"\nHypervisor: {info.hypervisor}. Isolation: {info.isolation}.")
    if info.isolation == "emulated":
        print(
            "Warning: guests are emulated, without KVM. That is slow, and not a security boundary."
        )


def main() -> None:
    Sandbox().kill()  # starts the daemon and makes the parent, outside the timings
    all_at_once, infos = fork_many()
    show_times(all_at_once)
    show_memory(infos)
    show_isolation(infos[0])


if __name__ == "__main__":
    try:
        main()
    except ForkdError as error:
        sys.exit(f"demo: {error}")
