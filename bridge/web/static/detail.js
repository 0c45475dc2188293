// The selected snapshot or sandbox: its facts, its actions and its tabs.

import { call, sandboxPath } from "./api.js";
import { diffTab } from "./diff.js";
import { button, duration, el, empty, fill, sharedBytes, size } from "./dom.js";
import { historyTab } from "./history.js";
import { outputTab } from "./output.js";
import { terminalTab } from "./terminal.js";
import { isCheckpoint, linkTo, nameOf, snapshotKey } from "./tree.js";

// Each takes a view, and returns its element with an optional update and close. The first wakes no sandbox.
const TABS = { History: historyTab, Output: outputTab, Terminal: terminalTab, Diff: diffTab };
let shown = null;

export function showDetail(container, world, key, refresh) {
  const sandbox = world.sandboxes.find(({ id }) => id === key);
  const snapshot = world.snapshots.find(({ tag }) => snapshotKey(tag) === key);
  const identity = sandbox || snapshot ? key : "";
  if (shown?.identity !== identity) {
    shown?.close?.();
    const view = sandbox ? sandboxView({ id: key, world, refresh }) : snapshot ? snapshotView(snapshot.tag, refresh) : {};
    shown = { identity, ...view };
    fill(container, shown.elements ?? empty("Choose a sandbox or a snapshot."));
  }
  shown.update?.(sandbox ?? snapshot, world);
}

const fact = (label, value) => el("div", el("dt", label), el("dd", value));

async function select(starting, refresh) {
  const [child] = await starting;
  location.hash = linkTo(child.id);
  await refresh();
}

function snapshotView(tag, refresh) {
  const facts = el("dl");
  const spawn = button(".primary", "Start a sandbox", () => select(call("POST", "/v1/sandboxes", { snapshot_tag: tag }), refresh));
  const update = (snapshot) =>
    fill(
      facts,
      fact("Made", new Date(snapshot.created_at_unix * 1000).toLocaleString()),
      snapshot.memory_mib > 0 && fact("Machine", `${snapshot.vcpus} vCPU, ${snapshot.memory_mib} MiB`),
      snapshot.pause_us > 0 && [fact("Its source paused", duration(snapshot.pause_us / 1000)), fact("Stored", size(snapshot.stored_bytes ?? 0))],
      snapshot.warning && fact("Warning", snapshot.warning),
    );
  return { elements: [el(".title", el("i.diamond"), el("h2", tag), el(".actions", spawn)), facts], update };
}

function sandboxFacts(sandbox) {
  const allowed = sandbox.network.allow;
  return [
    fact("Id", sandbox.id),
    sandbox.forked_from ? fact("Fork of", el("a", { href: linkTo(sandbox.forked_from) }, sandbox.forked_from)) : fact("From", sandbox.snapshot_tag),
    fact("Private", size(sandbox.memory_private_bytes)),
    fact("Its part of shared", size(sharedBytes(sandbox))),
    fact("Network", allowed ? allowed.join(", ") || "offline" : "public"),
    fact("Runs on", `${sandbox.hypervisor}, ${sandbox.isolation}`),
    sandbox.tenant && fact("Tenant", sandbox.tenant),
    sandbox.reason && fact("Reason", el("pre", sandbox.reason)),
    sandbox.warning && fact("Warning", el("pre", sandbox.warning)),
  ];
}

function sandboxView(view) {
  view.act = (verb, body) => call("POST", `${sandboxPath(view.id)}/${verb}`, body).then(view.refresh);
  const [dot, name, facts, panel, tags] = [el("i"), el("h2"), el("dl"), el("section.panel"), el("select", { ariaLabel: "Snapshot to roll back to" })];
  const verbs = {
    running: button("", "Pause", () => view.act("pause")),
    paused: button("", "Resume", () => view.act("resume")),
    failed: button("", "Restart", () => view.act("restart")),
  };
  const actions = el(
    ".actions",
    button(".primary", "Fork", () => select(call("POST", `${sandboxPath(view.id)}/fork`), view.refresh)),
    button("", "Branch", () => view.act("branch")),
    Object.values(verbs),
    el("span.joined", tags, button("", "Roll back", () => view.act("rollback", { tag: tags.value }), "Replace this sandbox's memory and disk?")),
    button(".danger", "Kill", () => call("DELETE", sandboxPath(view.id)).then(view.refresh), "Kill this sandbox, and erase its disk?"),
  );
  const opened = new Map();
  let current;
  const open = (label) => {
    if (!opened.has(label)) opened.set(label, TABS[label](view));
    current = opened.get(label);
    for (const tab of tabs) tab.ariaSelected = String(tab.textContent === label);
    fill(panel, current.element);
    current.update?.();
    current.focus?.();
  };
  const tabs = Object.keys(TABS).map((label) => el("button.tab", { role: "tab", onclick: () => open(label) }, label));
  return {
    elements: [el(".title", dot, name, actions), facts, el(".tabs", { role: "tablist" }, tabs), panel],
    close() {
      for (const tab of opened.values()) tab.close?.();
    },
    update(sandbox, world) {
      Object.assign(view, { sandbox, world });
      dot.className = `dot ${sandbox.state}`;
      fill(name, nameOf(sandbox));
      fill(facts, sandboxFacts(sandbox));
      for (const [state, verb] of Object.entries(verbs)) verb.hidden = state !== sandbox.state;
      const isRelated = (each) => each.tag === sandbox.snapshot_tag || (each.branched_from === sandbox.id && !isCheckpoint(each));
      const related = world.snapshots.filter(isRelated).map(({ tag }) => tag);
      if (String(related) !== String([...tags.options].map(({ value }) => value))) fill(tags, related.map((tag) => el("option", tag)));
      tags.parentElement.hidden = related.length === 0;
      current ? current.update?.() : open("History");
    },
  };
}
