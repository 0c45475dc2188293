// What a sandbox has changed on its disk, side by side.

import { call, sandboxPath } from "./api.js";
import { el, empty, fill, form } from "./dom.js";
import { nameOf } from "./tree.js";

const [OPEN_FILES, SHOWN_FILES, SHOWN_ROWS] = [12, 1000, 5000];

/** Pairs each run of removed lines with the added lines after it. A row is two cells, or a hunk's heading. */
function rowsOf(patch) {
  const rows = [];
  let [inHunk, before, after, paired] = [false, 0, 0, 0];
  for (const line of patch.split("\n")) {
    const [heading, text] = [line.match(/^@@ -(\d+),\d+ \+(\d+)/), line.slice(1)];
    if (heading) {
      [inHunk, before, after, paired] = [true, Number(heading[1]), Number(heading[2]), rows.push(line)];
    } else if (!inHunk || line.startsWith("diff ")) {
      inHunk = false;
    } else if (line[0] === " ") {
      paired = rows.push([["", before++, text], ["", after++, text]]);
    } else if (line[0] === "-") {
      rows.push([["deleted", before++, text], null]);
    } else if (line[0] === "+") {
      rows[paired] ??= [null, null];
      rows[paired++][1] = ["added", after++, text];
    }
  }
  return rows;
}

function bodyOf({ patch = "", too_large }) {
  const rows = rowsOf(patch);
  const cell = (side) => (side ? [el(`span.number.${side[0]}`, side[1]), el(`code.${side[0]}`, side[2])] : [el("span.void"), el("span.void")]);
  const note =
    (too_large && "Too large to show.") ||
    (patch.includes("\nGIT binary patch\n") && "Binary.") ||
    (rows.length > SHOWN_ROWS && "The rest is left out.") ||
    patch.match(/^old mode \d+\nnew mode \d+$/m)?.[0].replace("\n", ", ") ||
    (rows.length === 0 && "No lines have changed.");
  return [el(".sides", rows.slice(0, SHOWN_ROWS).map((row) => (Array.isArray(row) ? row.map(cell) : el("span.hunk", row)))), note && empty(note)];
}

function file(change, index) {
  const element = el("details", el("summary", el(`span.badge.${change.change}`, change.change), change.path));
  element.ontoggle = () => element.children.length === 1 && element.append(el("div", bodyOf(change)));
  element.open = index < OPEN_FILES;
  return element;
}

export function diffTab(view) {
  const directory = el("input", { value: "/", ariaLabel: "Directory", required: true });
  const option = (value, label) => el("option", { value }, `against ${label}`);
  const against = el(
    "select",
    { ariaLabel: "Against" },
    option("", view.sandbox.forked_from ? "its fork point" : "its start"),
    view.world.sandboxes.filter(({ id }) => id !== view.id).map((other) => option(other.id, nameOf(other))),
    view.world.snapshots.map(({ tag }) => option(tag, tag)),
  );
  const files = el(".scroll.files");
  let asked = 0;
  async function compare() {
    const turn = ++asked;
    fill(files, empty("Comparing…"));
    const query = new URLSearchParams({ path: directory.value, against: against.value });
    const content = await call("GET", `${sandboxPath(view.id)}/diff?${query}`).then(
      (changes) => [
        changes.slice(0, SHOWN_FILES).map(file),
        changes.length === 0 && empty("Nothing differs."),
        changes.length > SHOWN_FILES && empty(`${changes.length - SHOWN_FILES} more files differ.`),
      ],
      (error) => empty(error.message),
    );
    if (turn === asked) fill(files, content);
  }
  compare();
  return { element: el(".column", form(compare, directory, against, el("button.primary", "Compare")), files) };
}
