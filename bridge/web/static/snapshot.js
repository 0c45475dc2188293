// A snapshot: its facts and its actions.

import { call, snapshotPath } from "./api.js";
import { el } from "./dom.js";
import { query } from "./state.js";
import { labelChips } from "./tree.js";
import { button, duration, fact, linkTo, size, snapshotKey } from "./widgets.js";

const SIZE_POLL_MS = 15000;

/** With checkpoints, so that the page can undo what is run in it. */
export async function startSandbox(tag) {
  const [child] = await call("POST", "/v1/sandboxes", { snapshot_tag: tag, checkpoints: true });
  location.hash = linkTo(child.id);
}

export function deleteButton({ tag }, selector) {
  async function remove() {
    await call("DELETE", `${snapshotPath(tag)}?force=true`);
    location.hash = "";
  }
  return button(selector, "Delete", remove, { key: `delete ${tag}`, question: `Delete the snapshot ${tag}? Its sandboxes and branches keep working.` });
}

export function snapshotView(snapshot, { sandboxes }) {
  const { tag } = snapshot;
  const measured = query("/v1/snapshots?sizes=true", { everyMs: SIZE_POLL_MS }).value?.find((each) => each.tag === tag)?.size;
  async function copy() {
    const to = prompt(`A name for the copy of ${tag}:`)?.trim();
    if (!to) return;
    await call("POST", `${snapshotPath(tag)}/compact`, { to });
    location.hash = linkTo(snapshotKey(to));
  }
  return [
    el(
      ".title",
      el("i.diamond"),
      el("h2", tag),
      el(".actions", button(".primary", "Start a sandbox", () => startSandbox(tag)), button("", "Save as…", copy), deleteButton(snapshot, ".danger")),
    ),
    el(
      "dl",
      fact("Made", new Date(snapshot.created_at_unix * 1000).toLocaleString()),
      snapshot.memory_mib > 0 && fact("Machine", `${snapshot.vcpus} vCPU, ${snapshot.memory_mib} MiB`),
      fact("Sandboxes", sandboxes.filter((sandbox) => sandbox.snapshot_tag === tag).length),
      measured && [fact("Its own disk space", size(measured.own_bytes)), fact("Shared", size(measured.shared_bytes))],
      snapshot.pause_us > 0 && fact("Its source paused", duration(snapshot.pause_us / 1000)),
      snapshot.labels && fact("Labels", labelChips(snapshot)),
      snapshot.warning && fact("Warning", snapshot.warning),
    ),
  ];
}
