// A sandbox's steps, the newest first.

import { call, sandboxPath } from "./api.js";
import { button, duration, el, empty, fill } from "./dom.js";

const SHOWN = 200;

function step(view, entry) {
  const fork = () => view.act("fork", { at: entry.index });
  const undo = () => view.act("undo", { before: entry.index });
  return el(
    `li.step.${entry.undone ? "undone" : ""}`,
    el(`i.dot.${entry.outcome}`, { title: entry.outcome }),
    el("span.index", entry.index),
    el("span.badge", entry.kind),
    el("div", el("pre", entry.text), entry.error && el("pre.stderr", entry.error)),
    el(
      "span.aside",
      entry.branches.map((tag) => el("span.badge", tag)),
      [entry.undone && "undone", entry.exit_code && `status ${entry.exit_code}`, entry.duration_ms !== null && duration(entry.duration_ms)].filter(Boolean).join(" · "),
      entry.checkpoint && [button(".small", "Undo", undo, `Go back to before step ${entry.index}?`), button(".small", "Fork before", fork)],
    ),
  );
}

export function historyTab(view) {
  const element = el(".scroll");
  let drawn;
  async function update() {
    const entries = await call("GET", `${sandboxPath(view.id)}/history`).catch(() => null); // it may just have been killed
    if (!entries || drawn === JSON.stringify(entries)) return;
    drawn = JSON.stringify(entries);
    const steps = entries.slice(-SHOWN).reverse().map((entry) => step(view, entry));
    fill(element, steps.length ? el("ol", steps) : empty("It has run nothing yet."), entries.length > SHOWN && empty("forkd log has the earlier steps."));
  }
  return { element, update };
}
