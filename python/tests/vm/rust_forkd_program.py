"""Uses only what the Rust forkd's Python package offers."""

from forkd import CommandResult, ControllerError
from forkd.controller import Controller
from forkd.sandbox import Sandbox

controller = Controller()
assert "python" in [snapshot["tag"] for snapshot in controller.list_snapshots()]

first, second = controller.spawn_sandboxes("python", n=2, per_child_netns=True, prewarm=True)
assert {each["id"] for each in controller.list_sandboxes()} == {first["id"], second["id"]}
assert controller.get_sandbox(first["id"])["snapshot_tag"] == "python"
assert controller.ping_sandbox(first["id"])["pong"] is True
assert controller.eval_code(first["id"], "numpy.zeros(3).size")["result"] == "3"
assert controller.exec_command(second["id"], ["touch", "/mark"], timeout_secs=20)["exit_code"] == 0

with Sandbox(target=second["guest_addr"], spawn=False) as attached:
    assert attached.commands.run("ls /mark").stdout == "/mark\n"
controller.kill_sandbox(first["id"])
controller.kill_sandbox(second["id"])

try:
    controller.kill_sandbox(first["id"])
except ControllerError as error:
    print(error.status, error.body["error"].replace(first["id"], "ID"))

with Sandbox.create(tag="python", timeout=60) as sandbox:
    missing = sandbox.commands.run(["no-such-program"])
    assert isinstance(missing, CommandResult)
    assert missing.exit_code == 127
    assert sandbox.ping()["numpy_version"] == sandbox.eval("np.__version__").strip("'")
    try:
        sandbox.eval("1 / 0")
    except RuntimeError as error:
        print(error)
sandbox.kill()
