// A sandbox's steps, the newest first.

import { sandboxPath } from "./api.js";
import { el } from "./dom.js";
import { query } from "./state.js";
import { isTerminalStep } from "./terminal.js";
import { button, duration, empty, nameOf } from "./widgets.js";

const SHOWN = 200;
const POLL_MS = 1500;

export const stepsOf = (id) => query(`${sandboxPath(id)}/history`, { everyMs: POLL_MS }).value;

function step(entry, { sandbox, act }) {
  const { index } = entry;
  const question = `Take ${nameOf(sandbox)} back to before step ${index}?`;
  return el(
    `li.step.${entry.undone ? "undone" : ""}`,
    { key: index },
    el(`i.dot.${entry.outcome}`, { title: entry.outcome }),
    el("span.index", index),
    el("span.badge", entry.kind),
    el("div", el("pre", isTerminalStep(entry) ? "A shell in the tab Terminal" : entry.text), entry.error && el("pre.stderr", entry.error)),
    el(
      "span.aside",
      entry.branches.map((tag) => el("span.badge", tag)),
      [entry.undone && "undone", entry.exit_code && `status ${entry.exit_code}`, entry.duration_ms !== null && duration(entry.duration_ms)].filter(Boolean).join(" · "),
      entry.checkpoint && [
        button(".small", "Undo", () => act("undo", { before: index }), { key: `undo ${index}`, question }),
        button(".small", "Fork before", () => act("fork", { at: index }), { key: `fork ${index}` }),
      ],
    ),
  );
}

export function historyTab(view) {
  const entries = stepsOf(view.sandbox.id);
  if (!entries?.length) return entries && empty("It has run nothing yet. The tabs Output and Terminal take commands.");
  const steps = entries.slice(-SHOWN).reverse().map((entry) => step(entry, view));
  return el(".scroll", el("ol", steps), entries.length > SHOWN && empty("forkd log has the earlier steps."));
}
