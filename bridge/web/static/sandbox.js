// A sandbox: its facts, its actions and its tabs.

import { call, sandboxPath } from "./api.js";
import { diffTab } from "./diff.js";
import { el } from "./dom.js";
import { historyTab } from "./history.js";
import { outputTab } from "./output.js";
import { keep, set } from "./state.js";
import { terminalTab } from "./terminal.js";
import { labelChips } from "./tree.js";
import { bound, button, fact, isCheckpoint, labelsOf, linkTo, nameOf, option, sharedBytes, size } from "./widgets.js";

const TABS = { History: historyTab, Output: outputTab, Terminal: terminalTab, Diff: diffTab };
const STATE_CHANGES = { running: "Pause", paused: "Resume", failed: "Restart" };
// The choice outlasts the sandbox, so that a fork opens where its source was.
const chosen = { tab: "History" };

function facts(sandbox, { sandboxes }) {
  const allowed = sandbox.network.allow;
  const { name: _inTitle, ...labels } = sandbox.labels;
  const source = sandboxes.find(({ id }) => id === sandbox.forked_from);
  return el(
    "dl",
    fact("Id", sandbox.id),
    source ? fact("Fork of", el("a", { href: linkTo(source.id) }, nameOf(source))) : fact("From", sandbox.snapshot_tag),
    fact("Private memory", size(sandbox.memory_private_bytes)),
    fact("Part of shared", size(sharedBytes(sandbox))),
    fact("Network", allowed ? allowed.join(", ") || "offline" : "public"),
    fact("Runs on", [sandbox.node, sandbox.hypervisor, sandbox.isolation].filter(Boolean).join(", ")),
    sandbox.tenant && fact("Tenant", sandbox.tenant),
    labelsOf({ labels }).length > 0 && fact("Labels", labelChips({ labels })),
    sandbox.reason && fact("Reason", el("pre", sandbox.reason)),
    sandbox.warning && fact("Warning", el("pre", sandbox.warning)),
  );
}

function rollback(sandbox, { snapshots }, act) {
  const isRelated = (each) => each.tag === sandbox.snapshot_tag || (each.branched_from === sandbox.id && !isCheckpoint(each));
  const tags = snapshots.filter(isRelated).map(({ tag }) => tag);
  const model = keep(["rollback", sandbox.id], () => ({ tag: "" }));
  const tag = tags.includes(model.tag) ? model.tag : tags[0];
  const question = `Replace the memory and disk of ${nameOf(sandbox)} with the snapshot ${tag}?`;
  const choice = el("select", bound(model, "tag", "Snapshot to roll back to", { value: tag }), tags.map((each) => option(each)));
  return tag && el("span.joined", choice, button("", "Roll back", () => act("rollback", { tag }), { question }));
}

export function sandboxView(sandbox, world) {
  const [path, name, stateChange] = [sandboxPath(sandbox.id), nameOf(sandbox), STATE_CHANGES[sandbox.state]];
  const act = (verb, body) => call("POST", `${path}/${verb}`, body);
  async function fork() {
    const [child] = await act("fork");
    location.hash = linkTo(child.id);
  }
  async function branch() {
    const tag = prompt(`A name for the snapshot of ${name}, or none for a generated one:`);
    if (tag !== null) await act("branch", { tag: tag.trim() });
  }
  async function kill() {
    await call("DELETE", path);
    location.hash = "";
  }
  const tab = (label) => el("button.tab", { role: "tab", ariaSelected: String(label === chosen.tab), onclick: () => set(chosen, { tab: label }) }, label);
  // What was typed into a tab stays while another is open.
  const model = keep(["tabs", sandbox.id], () => ({ command: "", process: "", directory: "/", path: "/", against: "", comparisons: 0 }));
  return [
    el(
      ".title",
      el(`i.dot.${sandbox.state}`),
      el("h2", name),
      el(
        ".actions",
        button(".primary", "Fork", fork),
        button("", "Branch", branch),
        button("", stateChange, () => act(stateChange.toLowerCase())),
        rollback(sandbox, world, act),
        button(".danger", "Kill", kill, { question: `Kill ${name}, and erase its disk?` }),
      ),
    ),
    facts(sandbox, world),
    el(".tabs", { role: "tablist" }, Object.keys(TABS).map(tab)),
    el("section.panel", { key: chosen.tab }, TABS[chosen.tab]({ sandbox, world, act, model })),
  ];
}
