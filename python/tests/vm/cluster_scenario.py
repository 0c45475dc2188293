"""A user's program for a cluster, which test_cluster.py runs as `make cluster` would."""

import os

import e2b
import httpx

from forkd import Controller, Sandbox

first, second, third = os.environ["FORKD_URLS"].split()

with Sandbox(url=first) as parent:
    parent.eval("table = np.arange(1000)")
    tag = parent.branch()

with Sandbox.spawn(30, tag, url=second) as children:
    assert list(children.eval("int(table.sum())")) == ["499500"] * 30
    places = {each["id"]: each["node"] for each in Controller(third).list_sandboxes()}
    assert sorted(places) == sorted(child.id for child in children)
    assert set(places.values()) == {"node-1", "node-2", "node-3"}
    for node in set(places.values()):
        child_id = next(key for key, place in places.items() if place == node)
        for url in (first, second, third):
            child = Sandbox.connect(child_id, url=url)
            with child.commands.start("cat") as process:
                process.send(url)
                process.close_stdin()
                assert "".join(chunk.text for chunk in process) == url
assert Controller(first).list_sandboxes() == []

# E2B's SDK talks to the first node alone, and one of these is elsewhere.
boxes = [e2b.Sandbox.create("python")]
controller = Controller()
while controller.get_sandbox(boxes[-1].sandbox_id)["node"] == "node-1":
    boxes.append(e2b.Sandbox.create("python"))
far = boxes[-1]
far.files.write("note", "far away")
assert far.commands.run("cat note").stdout == "far away"
assert httpx.get(far.download_url("note")).text == "far away"
assert len(e2b.Sandbox.list().next_items()) == len(boxes)
assert all(box.kill() for box in boxes)
print("done")
