// What a sandbox has changed on its disk, side by side.

import { sandboxPath } from "./api.js";
import { el } from "./dom.js";
import { stepsOf } from "./history.js";
import { notRunning } from "./processes.js";
import { keep, query, set } from "./state.js";
import { bound, empty, form, isCheckpoint, nameOf, option } from "./widgets.js";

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
      paired = rows.push([["", before++, text], ["twin", after++, text]]);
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

function files(changes, key) {
  // A body is made once, when its file is first opened.
  const bodies = keep(["diff", key], () => changes.slice(0, OPEN_FILES).map((change) => el("div", bodyOf(change))));
  const file = (change, index) =>
    el(
      "details",
      { key: change.path, open: index < OPEN_FILES, ontoggle: () => bodies[index] || set(bodies, { [index]: el("div", bodyOf(change)) }) },
      el("summary", el(`span.badge.${change.change}`, change.change), change.path),
      bodies[index],
    );
  return [
    changes.slice(0, SHOWN_FILES).map(file),
    changes.length === 0 && empty("Nothing differs."),
    changes.length > SHOWN_FILES && empty(`${changes.length - SHOWN_FILES} more files differ.`),
  ];
}

/** Changes whenever a sandbox is rewound or takes a step. It is undefined until that is known. */
function versionOf({ id, epoch }) {
  const steps = stepsOf(id);
  return steps && [epoch, steps.at(-1)?.index, steps.at(-1)?.outcome];
}

export function diffTab({ sandbox, world, act, model }) {
  if (sandbox.state === "paused") return notRunning(sandbox, act);
  const others = world.sandboxes.filter(({ id }) => id !== sandbox.id);
  const choices = new Map([["", sandbox.forked_from ? "its fork point" : "its start"]]);
  for (const other of others) choices.set(other.id, nameOf(other));
  for (const { tag } of world.snapshots.filter((each) => !isCheckpoint(each))) choices.set(tag, tag);
  const against = choices.has(model.against) ? model.against : "";
  const versions = [sandbox, ...others.filter(({ id }) => id === against)].map(versionOf);
  const [path, version] = [`${sandboxPath(sandbox.id)}/diff?${new URLSearchParams({ path: model.path, against })}`, [versions, model.comparisons]];
  const { value = null, error = null } = versions.every(Boolean) ? query(path, { version }) : {};
  return [
    form(
      "Compare",
      () => set(model, { path: model.directory, comparisons: model.comparisons + 1 }),
      el("input", bound(model, "directory", "Directory", { required: true })),
      el("select", bound(model, "against", "Against", { value: against }), [...choices].map(([value, label]) => option(value, `against ${label}`))),
    ),
    el(".scroll.files", value ? files(value, [path, version]) : empty(error?.message ?? "Comparing…")),
  ];
}
