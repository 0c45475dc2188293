"""E2B's code interpreter package, and the two templates that its SDKs start by default."""

import asyncio
import base64

import e2b
import pytest
from e2b_code_interpreter import AsyncSandbox, Sandbox

import forkd

pytestmark = pytest.mark.usefixtures("e2b_daemon")


def test_cells_and_contexts():
    with Sandbox.create("python", envs={"A": "all"}) as sb:
        first = sb.run_code("import os, sys\nx = 21\nprint('out'); print('err', file=sys.stderr)")
        assert (first.logs.stdout, first.logs.stderr, first.results) == (["out\n"], ["err\n"], [])
        second = sb.run_code("display('shown'); {'x': x * 2}")
        assert [(each.text, each.is_main_result) for each in second.results] == [
            ("shown", False),
            ("{'x': 42}", True),
        ]
        assert (second.results[1].json, second.execution_count) == ({"x": 42}, 2)
        both = "os.getenv('A'), os.getenv('B')"
        assert sb.run_code(both, envs={"B": "once"}).text == "('all', 'once')"
        assert sb.run_code(both).text == "('all', None)"
        error = sb.run_code("1 / 0").error
        assert (error.name, "1 / 0" in error.traceback) == ("ZeroDivisionError", True)

        with pytest.raises(e2b.TimeoutException):
            sb.run_code("while True: pass", timeout=2)
        assert sb.run_code("x").text == "21"

        other = sb.create_code_context(cwd="/tmp")
        assert sb.run_code("x", context=other).error.name == "NameError"
        assert sb.run_code("import os; y = os.getcwd(); y", context=other).text == "/tmp"
        with sb.fork()[0] as fork:
            assert fork.run_code("y", context=other).text == "/tmp"
            assert forkd.Sandbox.connect(fork.sandbox_id).eval("x") == "21"
        sb.restart_code_context(other)
        assert sb.run_code("y", context=other).error.name == "NameError"
        sb.remove_code_context(other)
        with pytest.raises(e2b.NotFoundException):
            sb.run_code("1", context=other)
        with pytest.raises(e2b.SandboxException, match="does not support the language 'r'"):
            sb.run_code("1", language="r")


def test_bash_keeps_its_state_and_takes_variables_as_text():
    with Sandbox.create("python") as sb:

        def bash(code, **envs):
            return sb.run_code(code, language="bash", envs=envs)

        assert bash("cd /tmp; n=1; cat; sleep 600 &").error is None
        assert bash('echo "$PWD $n $A"', A="'$(id)").logs.stdout == ["/tmp 1 '$(id)\n"]
        assert bash('echo "[$A]"; break').logs.stdout == ["[]\n"]
        assert [bash(code).error.value for code in ("(exit 3)", "if")] == ["3", "2"]
        assert bash("exit").error.name == "ChildProcessError"
        assert bash('echo "[$n]"').logs.stdout == ["[]\n"]


def test_async_output_arrives_while_a_cell_runs():
    async def main():
        async with await AsyncSandbox.create("python") as sb:
            printed = asyncio.Event()
            code = "import os, time\nprint(1)\nwhile not os.path.exists('go'): time.sleep(0.1)\n7"
            cell = asyncio.create_task(sb.run_code(code, on_stdout=lambda _: printed.set()))
            await asyncio.wait_for(printed.wait(), 120)
            await sb.files.write("go", "")
            assert (await cell).text == "7"

    asyncio.run(main())


@pytest.mark.slow
def test_the_template_base(daemon):
    forkd.Sandbox("base").kill()
    with e2b.Sandbox.create() as sb:
        script = "echo 'int main(){}' | cc -xc -o /usr/local/bin/a - && a && node -p 6*7 | jq ."
        assert sb.commands.run(script + "; sudo whoami", timeout=300).stdout == "42\nroot\n"


@pytest.mark.slow
def test_the_interpreters_template(daemon):
    forkd.Sandbox("code-interpreter-v1").kill()
    with Sandbox.create(timeout=900) as sb:
        table = sb.run_code("import pandas as pd; pd.DataFrame({'a': [1, 2]})").results[0]
        assert (table.data, "<table" in table.html) == ({"a": [1, 2]}, True)
        chart = sb.run_code("import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()")
        assert base64.b64decode(chart.results[0].png).startswith(b"\x89PNG")
        assert sb.run_code("n = 6\n!echo {n * 7} $$PWD").logs.stdout == ["42 /home/user\n"]
        sb.run_code("const n = await Promise.resolve(21)", language="js")
        assert sb.run_code("n * 2", language="js").text == "42"
        assert sb.run_code("null.a", language="js").error.name == "TypeError"
