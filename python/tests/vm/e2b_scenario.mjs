import assert from "node:assert/strict";
import { CommandExitError, Sandbox } from "e2b";

const sandbox = await Sandbox.create("python", { envs: { A: "1" }, metadata: { from: "npm & co" } });
try {
  assert.equal((await sandbox.commands.run("echo $A $(whoami)")).stdout, "1 user\n");
  await assert.rejects(sandbox.commands.run("exit 3"), (error) => error instanceof CommandExitError && error.exitCode === 3);

  await sandbox.files.write([{ path: "a/one", data: "1" }, { path: "a/b/two", data: "żółw" }]);
  assert.deepEqual((await sandbox.files.list("a", { depth: 2 })).map((entry) => entry.name), ["b", "two", "one"]);
  assert.equal(await (await fetch(await sandbox.downloadUrl("a/b/two"))).text(), "żółw");

  const listed = await Sandbox.list({ query: { metadata: { from: "npm & co" } } }).nextItems();
  assert.deepEqual(listed.map((info) => info.sandboxId), [sandbox.sandboxId]);

  const [fork] = await sandbox.fork();
  assert.equal(await fork.files.read("a/one"), "1");
  await fork.kill();

  await sandbox.pause();
  assert.equal(await sandbox.isRunning(), false);
  assert.equal(await (await Sandbox.connect(sandbox.sandboxId)).files.read("a/one"), "1");
} finally {
  await sandbox.kill();
}
console.log("passed");
