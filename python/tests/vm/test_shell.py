import os
import random
import subprocess
from contextlib import ExitStack

import pytest

from forkd import CommandError, InvalidRequestError, Sandbox
from support import PATIENCE_SECS, both_clients, eventually, run


@pytest.fixture
def sh(guest, request):
    return guest.shell(request.node.name)


def outcome(result):
    return result.stdout, result.stderr, result.exit_code


@both_clients
def test_state_lasts_and_each_call_has_its_own_output(guest, sh):
    assert outcome(sh.run("cd /srv; B=2; f() { echo $A$B; }; echo a >&2; false")) == ("", "a\n", 1)
    assert outcome(sh.run("echo $? $PWD; f")) == ("1 /srv\nspawn2\n", "", 0)
    assert guest.shell("other", user="user").run("echo $B$USER >/dev/stdout").stdout == "user\n"
    printed = []
    assert sh.run("f", on_stdout=printed.append).stdout == "".join(printed) == "spawn2\n"
    with pytest.raises(CommandError, match="127: bash: nonesuch: command not found"):
        sh.run("nonesuch", check=True)


def test_an_activated_venv_lasts(sh):
    sh.run("python3 -m venv --without-pip /tmp/v && . /tmp/v/bin/activate", check=True)
    assert sh.run("command -v python").stdout == "/tmp/v/bin/python\n"


def test_nothing_hangs_or_confuses_it(sh):
    sh.run("KEPT=yes")
    for command, stdout, code in [
        ('echo "unbalanced', b"", 2),
        ("if true; then", b"", 2),
        ("cat <<END\nunended", b"unended\n", 0),
        ("echo a \\", b"a\n", 0),
        ("", b"", 0),
        ("cat; read line; echo $?", b"1\n", 0),
        ("printf '\\0\\377no end'", b"\0\377no end", 0),
        ("echo ${UNSET?}; echo after", b"", 1),
        ("exec >/dev/null 2>&1 <&-; echo lost", b"", 0),
        ("set -e; (exit 7); echo after", b"", 7),
        ("f() { false; echo after; }; f", b"", 1),
        ("false || echo handled; set +e", b"handled\n", 0),
        ("PS1=x PROMPT_COMMAND='printf noise'; echo a!b", b"a!b\n", 0),
        ("(while :; do echo noise >&2; sleep .1; done) & true", b"", 0),
        ("head -c 3000000 /dev/zero", bytes(3000000), 0),
        ("echo " + "x" * 500000, b"x" * 500000 + b"\n", 0),
    ]:
        result = sh.run(command)
        assert (result.stdout_bytes, result.exit_code) == (stdout, code), command[:80]
        assert outcome(sh.run("echo $KEPT")) == ("yes\n", "", 0), command[:80]
    ended = sh.run("kill $!; exit 3")
    assert (ended.exit_code, "starts a fresh one" in ended.stderr) == (3, True)
    assert outcome(sh.run("echo $KEPT; ls -A /dev | grep -c forkd-")) == ("\n3\n", "", 0)


def test_a_timeout_ends_one_command_and_nothing_else(sh):
    sh.run("sleep 999 & earlier=$!")
    for command in [
        "sleep 777 & sleep 777; echo after",
        "while :; do :; done",
        "x=$(sleep 777); echo after",
        "(trap '' INT TERM; sleep 777); echo after",
    ]:
        result = sh.run(f"echo before; {command}", timeout=2)
        assert (result.stdout, result.exit_code, result.timed_out) == ("before\n", 124, True)
        assert sh.run("kill -0 $earlier && pgrep -fc 'slee[p] 777'").stdout == "0\n"
    sh.run("kill $earlier")


def test_an_image_without_bash(guest):
    with guest.fork() as (sb,):
        sb.commands.run(["rm", "/usr/bin/bash"], check=True)
        sh = sb.shell()
        assert sh.run("A=1\necho 'unbalanced").exit_code == 2
        assert sh.run("while :; do sleep 9; done", timeout=1).timed_out
        assert outcome(sh.run("echo $A$BASH")) == ("1\n", "", 0)


def test_it_goes_on_through_a_sandboxs_life(prepared_data_directory, monkeypatch):
    for name, value in prepared_data_directory.items():
        monkeypatch.setenv(name, value)
    with Sandbox(timeout=PATIENCE_SECS, env={"A": "a"}, lease_secs=0) as sb:
        sh = sb.shell()
        sh.run("N=1")
        tag = sb.branch()
        with sb.fork(env={"A": "it's b"}) as (child,):
            shown = child.shell().run("N=2; echo $N $A; [ $HOSTNAME = $(hostname) ]")
            assert outcome(shown) == ("2 it's b\n", "", 0)
        sb.pause()
        assert sh.run("echo $((N++)) $A").stdout == "1 a\n"
        run("forkd", "stop")
        assert run("forkd", "exec", "--session", "main", sb.id, "--", "echo", "$N").stdout == "2\n"
        sb.rollback(tag)
        assert sh.run("echo $N").stdout == "1\n"
        sb.update(idle_pause_secs=1)
        eventually(lambda: sb.info().state == "paused")  # a shell that waits is not work


def test_attaching_from_now(guest):
    with guest.commands.start("echo old; read line; echo $line") as process:
        eventually(lambda: process.info().output_offset)
        late = guest.commands.attach(process.id, from_now=True)
        process.send("new\n")
        assert (late.wait().stdout, late.wait().truncated) == ("new\n", False)


def test_a_line_that_cannot_be_passed_on_is_refused(sh):
    with pytest.raises(InvalidRequestError, match="NUL"):
        sh.run("echo \0")


STEPS = [
    "cd {dir}",
    "cd -P ..",
    "{name}={n}",
    'export {name}="${name} {n}\'"',
    "unset {name}",
    "f{n}() {{ echo {n} ${name}; return {n}; }}",
    "f{n} 2>/dev/null",
    "list+=({n}); echo ${{list[*]}}",
    "echo $? $PWD $A $B; umask",
    "printenv {name}",
    "umask 0{n}{n}",
    "(exit {n})",
    "echo {n} >&2",
    "shopt -s nullglob; echo /none/*",
    "set -- $@ {n}; echo $#",
]


def in_plain_bash(commands):
    """What the last of the commands gives, when one bash has run them all."""
    earlier = "".join(
        f"{{ {each}\n}} &>/dev/null\n" for each in ["cd /usr; umask 22", *commands[:-1]]
    )
    env = {"PATH": os.defpath}
    done = subprocess.run(
        ["bash"], input=earlier + commands[-1], env=env, capture_output=True, text=True
    )
    return done.stdout, done.stderr, done.returncode


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_random_commands_forks_and_undos_agree_with_bash(seed, guest):
    chance = random.Random(seed)
    with guest.fork(env={"A": ""}) as (first,), ExitStack() as forks:
        first.shell().run("cd /usr; unset A")
        first.update(checkpoints=100)
        # Each sandbox's commands, and how many of them it can undo.
        models = [(first, [], [])]
        for _ in range(60):
            sb, commands, undoable = chance.choice(models)
            if (draw := chance.random()) < 0.08 and len(models) < 4:
                models.append((forks.enter_context(sb.fork())[0], [*commands], []))
            elif draw < 0.2 and undoable:
                sb.undo()
                del commands[undoable.pop() :]
            else:
                undoable.append(len(commands))
                words = {"dir": chance.choice(["/etc", "/usr/lib"]), "name": chance.choice("AB")}
                commands.append(chance.choice(STEPS).format(n=chance.randrange(3), **words))
                assert outcome(sb.shell().run(commands[-1])) == in_plain_bash(commands), commands
        for sb, commands, _ in models:
            state = "declare -f; echo $PWD $A $B $@ ${list[*]}; umask"
            assert outcome(sb.shell().run(state)) == in_plain_bash([*commands, state]), commands
