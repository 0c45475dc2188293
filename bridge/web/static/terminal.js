// A shell in the sandbox: draws a screen, and sends it keys.

import { stream } from "./api.js";
import { el, fill } from "./dom.js";
import { Screen } from "./screen.js";

const SHELL = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash -l; exec sh -l"];
const CURSOR_KEYS = { ArrowUp: "A", ArrowDown: "B", ArrowRight: "C", ArrowLeft: "D", Home: "H", End: "F" };
const KEYS = { Enter: "\r", Backspace: "\x7f", Tab: "\t", Escape: "\x1b", Delete: "\x1b[3~", PageUp: "\x1b[5~", PageDown: "\x1b[6~" };

/** Gives nothing for plain text, which arrives as input, and for the browser's own keys. */
function encode({ key, ctrlKey, altKey, shiftKey, metaKey }, applicationKeys) {
  if (metaKey || (ctrlKey && (shiftKey || altKey)) || (shiftKey && key === "Tab")) return "";
  if (CURSOR_KEYS[key]) return `\x1b${ctrlKey ? "[1;5" : applicationKeys ? "O" : "["}${CURSOR_KEYS[key]}`;
  if (ctrlKey && /^[ a-z[\\\]]$/.test(key)) return String.fromCharCode(key.charCodeAt(0) & 31);
  return altKey && /^[a-z.]$/.test(key) ? `\x1b${key}` : (KEYS[key] ?? "");
}

function drawLine(cells, cursor = -1) {
  const runs = [];
  cells.forEach(({ text, pen }, x) => {
    const last = runs.at(-1);
    if (last?.pen === pen && x !== cursor && !last.isCursor) last.text += text;
    else runs.push({ text, pen, isCursor: x === cursor });
  });
  return el("div", runs.map(({ text, pen, isCursor }) => {
    const span = el(isCursor ? "span.cursor" : "span", text);
    const [color, background] = pen.inverse ? [pen.back ?? "var(--deep)", pen.fore ?? "var(--text)"] : [pen.fore, pen.back];
    Object.assign(span.style, { color, background, fontWeight: pen.bold && "bold", textDecoration: pen.underline && "underline" });
    return span;
  }));
}

export function terminalTab(view) {
  const [past, present, ruler] = [el("div"), el("div"), el("span.ruler", "0".repeat(100))];
  const keys = el("textarea.keys", { ariaLabel: "Terminal", autocapitalize: "off", spellcheck: false });
  const element = el(".terminal.scroll", { onclick: () => getSelection().isCollapsed && keys.focus() }, ruler, past, present, keys);
  const screen = new Screen(80, 24, (answer) => session?.type(answer));
  let [session, frame, started] = [null, 0, false];

  function show(text) {
    screen.write(text);
    if (frame) return;
    frame = requestAnimationFrame(() => {
      frame = 0;
      past.append(...screen.scrolledOff.splice(0).map((cells) => drawLine(cells)));
      while (past.children.length > Screen.SCROLLBACK) past.firstChild.remove();
      fill(present, screen.lines.map((cells, y) => drawLine(cells, y === screen.y && screen.showsCursor ? screen.x : -1)));
      element.scrollTop = element.scrollHeight;
    });
  }

  function start() {
    started = true;
    session = stream(view.id, { type: "start", args: SHELL, env: { TERM: "xterm-256color" }, pty: { cols: screen.cols, rows: screen.rows } }, {
      output: (_, text) => show(text),
      ended(why) {
        session = null;
        show(`\r\n${why} Press a key for a new shell.\r\n`);
      },
    });
  }

  const type = (text) => (session ? session.type(text) : start());
  keys.onkeydown = (event) => {
    const text = encode(event, screen.applicationKeys);
    if (!text) return;
    event.preventDefault();
    type(text);
  };
  keys.oninput = (event) => {
    if (event.isComposing || !keys.value) return;
    const text = keys.value.replaceAll("\n", "\r").replaceAll("\x1b", "");
    keys.value = "";
    type(event.inputType === "insertFromPaste" && screen.bracketsPastes ? `\x1b[200~${text}\x1b[201~` : text);
  };
  keys.addEventListener("compositionend", keys.oninput);
  const resizing = new ResizeObserver(([{ contentRect: room }]) => {
    if (!room.width) return;
    const { width, height } = ruler.getBoundingClientRect();
    screen.resize(Math.max(20, Math.floor((100 * room.width) / width)), Math.max(4, Math.floor(room.height / height)));
    session?.tell({ type: "resize", cols: screen.cols, rows: screen.rows });
    if (!started) start();
    show("");
  });
  resizing.observe(element);
  // Nothing could reach the shell again.
  const hangUp = () => session?.tell({ type: "signal", signal: "HUP" });
  addEventListener("pagehide", hangUp);
  return {
    element,
    focus: () => keys.focus(),
    close() {
      hangUp();
      removeEventListener("pagehide", hangUp);
      resizing.disconnect();
      session?.close();
    },
  };
}
