// The output of a sandbox's processes, as it is written.

import { call, sandboxPath } from "./api.js";
import { el } from "./dom.js";
import { follow, notRunning, processesOf } from "./processes.js";
import { keep, redraw, set } from "./state.js";
import { bound, button, form } from "./widgets.js";

const KEPT_CHARACTERS = 256 << 10;
// What a piece counts for beside its text.
const PIECE_COST = 64;
const SHOWN_PROCESSES = 12;
const STDERR_LIKE = [1, 3, 4];
const DISPLAY = 5;
const HEADER_BYTES = 9;
// Colours and the like, which only a terminal can show.
const ESCAPES = /\x1b\[[0-?]*[ -/]*[@-~]/g;
const SHELL = ["/bin/sh", "-c", 'command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1"', "sh"];

/** Output is acknowledged once it is taken, so a flood waits for the page. */
function read(sandbox, process) {
  const [view, decoders] = [{ pieces: [], status: "" }, []];
  let [offset, kept, count] = [0, 0, 0];
  function append(kind, text) {
    view.pieces.push({ cost: text.length + PIECE_COST, element: el(`span.${kind}`, { key: count++ }, text) });
    for (kept += view.pieces.at(-1).cost; kept > KEPT_CHARACTERS && view.pieces.length > 1; ) kept -= view.pieces.shift().cost;
    redraw();
  }
  const connection = follow(sandbox, process, view, {
    opening: () => ({ offset, ack: true }),
    received(message) {
      if (message.type === "gap") append("note", `[${message.to - message.from} bytes are gone]\n`);
      if (message.type) return;
      const [header, bytes] = [new DataView(message), new Uint8Array(message, HEADER_BYTES)];
      const kind = header.getUint8(0);
      decoders[kind] ??= new TextDecoder();
      if (kind !== DISPLAY) append(STDERR_LIKE.includes(kind) ? "stderr" : "stdout", decoders[kind].decode(bytes, { stream: true }).replace(ESCAPES, ""));
      offset = Number(header.getBigUint64(1)) + bytes.length;
      connection.send({ type: "ack", offset });
    },
  });
  return Object.assign(view, { stop: connection.stop });
}

const titleOf = ({ args, kind }) => (args?.[2] === SHELL[2] ? args[4] : args?.join(" ") || kind);

export function outputTab({ sandbox, act, model }) {
  if (sandbox.state !== "running") return notRunning(sandbox, act);
  const listed = (processesOf(sandbox) ?? []).filter(({ pty }) => !pty).reverse();
  const process = listed.find(({ id }) => id === model.process) ?? listed[0];
  model.process ||= process?.id; // a newer one must not take the place of what is being read
  const output = process && keep(["output", sandbox.id, sandbox.epoch, process.id], () => read(sandbox, process.id));
  async function run() {
    const started = await act("processes", { args: [...SHELL, model.command] });
    set(model, { command: "", process: started.id });
  }
  const chip = (each) =>
    el(
      "button.chip",
      { key: each.id, ariaPressed: String(each === process), onclick: () => set(model, { process: each.id }) },
      el(`i.dot.${each.running ? "running" : ""}`),
      titleOf(each),
    );
  return [
    form("Run", run, el("input", bound(model, "command", "Command", { placeholder: "A command to run", required: true }))),
    el(
      ".chips",
      listed.filter((each, index) => index < SHOWN_PROCESSES || each.running).map(chip),
      process?.running && el(".actions", button(".danger.small", "Stop", () => call("DELETE", `${sandboxPath(sandbox.id)}/processes/${process.id}`))),
    ),
    el("pre.log.scroll", { key: process?.id, follows: true }, output?.pieces.map(({ element }) => element), output?.status && el("span.status", output.status)),
  ];
}
