// The output of a sandbox's processes, as it is written.

import { call, sandboxPath, shell, stream } from "./api.js";
import { button, el, fill, form, report } from "./dom.js";

const KEPT_CHARACTERS = 256 << 10;
const STDERR_LIKE = [1, 3, 4];
const DISPLAY = 5;
// Colours and the like, which only a terminal can show.
const ESCAPES = /\x1b\[[0-?]*[ -/]*[@-~]/g;

export function outputTab(view) {
  const command = el("input", { placeholder: "A command to run", ariaLabel: "Command", required: true });
  const [processes, log] = [el(".chips"), el("pre.log.scroll")];
  let [reading, chosen, kept] = [null, null, 0];

  function append(kind, text) {
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    log.append(el(`span.${kind}`, text));
    for (kept += text.length + 16; kept > KEPT_CHARACTERS && log.children.length > 1; log.firstChild.remove()) {
      kept -= log.firstChild.textContent.length + 16;
    }
    if (atEnd) log.scrollTop = log.scrollHeight;
  }

  function read(first) {
    reading?.close();
    fill(log);
    kept = 0;
    reading = stream(view.id, first, {
      output: (kind, text) => append(STDERR_LIKE.includes(kind) ? "stderr" : "", kind === DISPLAY ? "" : text.replace(ESCAPES, "")),
      message(said) {
        if (said.type === "gap") append("note", `[${said.to - said.from} bytes are gone]\n`);
        if (said.type === "attached") list(said.process.id).catch(report);
      },
      ended: (why) => append("note", `\n${why}\n`),
    });
  }

  async function list(id = chosen) {
    chosen = id;
    const listed = (await call("GET", `${sandboxPath(view.id)}/processes`)).filter(({ pty }) => !pty).reverse();
    const chip = ({ id, args, kind, running }) =>
      el(
        "button.chip",
        { ariaPressed: String(id === chosen), onclick: () => read({ type: "attach", process: id }) },
        el(`i.dot.${running ? "running" : ""}`),
        args?.[2] === shell("")[2] ? args[4] : args?.join(" ") || kind,
      );
    fill(processes, listed.slice(0, 12).map(chip));
    if (!reading && listed.length) read({ type: "attach", process: listed[0].id });
  }

  const run = async () => read({ type: "start", args: shell(command.value) });
  const controls = form(run, command, el("button.primary", "Run"), button("", "Stop", () => reading?.tell({ type: "kill" })), button("", "Refresh", list));
  list().catch(report);
  return { element: el(".column", controls, processes, log), close: () => reading?.close() };
}
