// What the tabs Output and Terminal share: a sandbox's processes, and a stream from one.

import { sandboxPath, socket } from "./api.js";
import { query, refresh, set } from "./state.js";
import { button, empty } from "./widgets.js";

const POLL_MS = 1000;

/** Looking neither wakes the sandbox nor keeps it awake. */
export const processesOf = ({ id, epoch }) => query(`${sandboxPath(id)}/processes?wake=false`, { version: epoch, everyMs: POLL_MS }).value;

export const notRunning = (sandbox, act) =>
  empty(`This sandbox is ${sandbox.state}. `, sandbox.state === "paused" && button("", "Resume it", () => act("resume")));

/** Attaches to a process, and again after each lost connection. `view.status` says why nothing arrives. */
export function follow(sandbox, process, view, { opening, received }) {
  const connection = socket(`${sandboxPath(sandbox.id)}/stream`, {
    opened: () => connection.send({ type: "attach", process, epoch: sandbox.epoch, ...opening() }),
    closed: () => set(view, { status: "Reconnecting…" }),
    received(message) {
      if (message.type === "attached") set(view, { status: "" });
      if (message.type === "exit" || (message.type === "error" && message.code !== "unavailable")) {
        connection.stop();
        set(view, { status: message.error || `Exited with status ${message.exit_code}.` });
        refresh();
      }
      received(message);
    },
  });
  return connection;
}
