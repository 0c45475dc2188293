// A shell in the sandbox. The daemon emulates the terminal, and this draws its screen and sends it keys.
// The shell belongs to the guest, so it runs on when the page goes, and a fork has it too.

import { el } from "./dom.js";
import { encodeKey, encodePaste } from "./keys.js";
import { follow, notRunning, processesOf } from "./processes.js";
import { keep, set, task } from "./state.js";
import { button } from "./widgets.js";

// The last word marks the shell as the dashboard's.
const SHELL = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash -l; exec sh -l", "forkd-dashboard"];
export const isTerminalStep = ({ text }) => text.startsWith(`${SHELL[0]} ${SHELL[1]} '${SHELL[2]}' ${SHELL[3]}`);
const SCROLLBACK = 2000;
const [MAX_COLS, MAX_ROWS] = [400, 150];
const RESIZE_MS = 150;

const colour = (name) => name && (name[0] === "#" ? name : `var(--ansi-${name})`);

function span({ text, cells, foreground, background: given, styles = [] }) {
  // Curses paints on black, which must match the terminal's own background.
  const background = given === "0" ? undefined : given;
  const [color, behind] = styles.includes("reverse") ? [colour(background) ?? "var(--deep)", colour(foreground) ?? "var(--text)"] : [colour(foreground), colour(background)];
  return el(["span", cells ? "cell" : "text", ...styles].join("."), { style: { color, background: behind, width: cells && `${cells}ch` } }, text);
}

/** Each connection draws the shell's output anew from its start, which is how lines are wrapped again at another size. */
function attach(sandbox, process, size) {
  const view = { past: [], screen: null, status: "" };
  let count = 0;
  const connection = follow(sandbox, process, view, {
    opening: () => ({ screen: size }),
    received(message) {
      if (message.type === "attached") view.past = [];
      if (message.type !== "screen") return;
      view.past = [...view.past, ...message.scrolled.map((spans) => el(".line", { key: count++ }, spans.map(span)))].slice(-SCROLLBACK);
      set(view, { screen: message });
      requestAnimationFrame(() => connection.send({ type: "ack" }));
    },
  });
  function type(text) {
    for (const piece of text.match(/.{1,65536}/gsu) ?? []) connection.send(new TextEncoder().encode(`\0${piece}`));
  }
  return Object.assign(view, { type, stop: connection.stop });
}

function measure() {
  const fit = { size: null, watch: (element) => observer.observe(element), stop: () => observer.disconnect() };
  let timer = 0;
  const observer = new ResizeObserver(([{ target, contentRect }]) => {
    const cell = target.querySelector(".ruler").getBoundingClientRect();
    const count = (length, unit, most) => Math.min(most, Math.max(4, Math.floor(length / unit)));
    const size = { cols: count(contentRect.width, cell.width / 100, MAX_COLS), rows: count(contentRect.height, cell.height, MAX_ROWS) };
    clearTimeout(timer);
    if (contentRect.width) timer = setTimeout(set, fit.size ? RESIZE_MS : 0, fit, { size });
  });
  return fit;
}

function keyboard(view) {
  const send = (text, { target }) => {
    view?.type(text);
    target.parentElement.scrollTo(0, target.parentElement.scrollHeight);
  };
  const intercept = (encode) => (event) => {
    const text = encode(event, view?.screen ?? {});
    if (!text) return;
    event.preventDefault();
    send(text, event);
  };
  function typed(event) {
    if (event.isComposing || !event.target.value) return;
    send(event.target.value.replaceAll("\n", "\r"), event);
    event.target.value = "";
  }
  return el("textarea.keys", {
    ariaLabel: "Terminal",
    autocapitalize: "off",
    spellcheck: false,
    onkeydown: intercept(encodeKey),
    onpaste: intercept(({ clipboardData }, screen) => encodePaste(clipboardData.getData("text"), screen)),
    oninput: typed,
    created(element) {
      element.addEventListener("compositionend", (event) => element.oninput(event));
      element.focus({ preventScroll: true });
    },
  });
}

export function terminalTab({ sandbox, act }) {
  if (sandbox.state !== "running") return notRunning(sandbox, act);
  const fit = keep(["fit", sandbox.id], measure);
  const shell = keep(["shell", sandbox.id, sandbox.epoch], () => ({ id: null, tried: false }));
  const [processes, starting] = [processesOf(sandbox), task(["shell", sandbox.id])];
  const start = async () => set(shell, { id: (await act("processes", { args: SHELL, pty: fit.size })).id });
  if (processes && fit.size && !shell.tried) {
    shell.tried = true;
    shell.id = processes.findLast(({ running, args }) => running && args?.[3] === SHELL[3])?.id;
    if (!shell.id) starting.run(start);
  }
  const view = shell.id && keep(["screen", sandbox.id, sandbox.epoch, shell.id, fit.size], () => attach(sandbox, shell.id, fit.size));
  const hasEnded = shell.id ? processes?.some(({ id, running }) => id === shell.id && !running) : shell.tried && !starting.busy;
  const focus = ({ currentTarget }) => getSelection().isCollapsed && currentTarget.querySelector(".keys").focus({ preventScroll: true });
  return [
    el(
      ".terminal.scroll",
      { follows: true, created: fit.watch, onclick: focus },
      el("span.ruler"),
      el(".past", view?.past),
      el(".present", view?.screen?.lines.map((spans) => el(".line", spans.map(span)))),
      keyboard(view),
    ),
    (view?.status || hasEnded) && el(".overlay", view?.status, hasEnded && button(".small", "New shell", start)),
  ];
}
