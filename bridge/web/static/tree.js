// The tree: a fork hangs under its source, a sandbox under its snapshot, and a branch under the sandbox that was saved.

import { el, empty, fill, meter, sharedBytes, size } from "./dom.js";

export const linkTo = (key) => `#${encodeURIComponent(key)}`;
export const snapshotKey = (tag) => `tag:${tag}`;
export const nameOf = (sandbox) => sandbox.labels.name ?? sandbox.id;
export const isCheckpoint = (snapshot) => snapshot.tag.startsWith(`checkpoint-${snapshot.branched_from}-`);

function sandboxRow(sandbox, scale) {
  return [
    el(`i.dot.${sandbox.state}`, { title: sandbox.state }),
    el("span.name", nameOf(sandbox)),
    sandbox.tentative && el("span.badge", "trial"),
    sandbox.self_fork_index > 0 && el("span.badge", `child ${sandbox.self_fork_index}`),
    sandbox.state === "running"
      ? el("span.aside", size(sandbox.memory_private_bytes), meter(sandbox.memory_private_bytes, sharedBytes(sandbox), scale))
      : el("span.aside", sandbox.state),
  ];
}

function snapshotRow(snapshot) {
  const stored = snapshot.stored_bytes;
  const aside = snapshot.status !== "ready" ? snapshot.status : stored === undefined ? "snapshot" : `branch, ${size(stored)}`;
  return [el("i.diamond"), el("span.name", snapshot.tag), el("span.aside", aside)];
}

function nodesOf({ sandboxes, snapshots }) {
  const scale = Math.max(0, ...sandboxes.map((sandbox) => sandbox.memory_pss_bytes));
  const nodes = new Map();
  const add = (key, parents, row) => nodes.set(key, { key, parents, row, children: [] });
  for (const snapshot of snapshots.filter((each) => !isCheckpoint(each))) {
    add(snapshotKey(snapshot.tag), [snapshot.branched_from], snapshotRow(snapshot));
  }
  for (const sandbox of sandboxes) {
    const checkpointed = sandbox.snapshot_tag.match(/^checkpoint-(.*)-\d+$/)?.[1];
    add(sandbox.id, [sandbox.forked_from, snapshotKey(sandbox.snapshot_tag), checkpointed], sandboxRow(sandbox, scale));
  }
  return nodes;
}

export function drawTree(container, world, selected) {
  const [nodes, roots] = [nodesOf(world), []];
  for (const node of nodes.values()) {
    // A tag can be given again, even to a branch of a sandbox that came from it.
    const descends = (other) => other === node || (other.parent && descends(other.parent));
    node.parent = node.parents.map((key) => nodes.get(key)).find((other) => other && !descends(other));
    (node.parent?.children ?? roots).push(node);
  }
  const rows = new Map([...container.querySelectorAll("a")].map((row) => [row.getAttribute("href"), row]));
  const focused = document.activeElement;
  const list = (branch) =>
    el("ul", branch.map(({ key, row, children }) => {
      // The same element, so that a click or the focus outlasts a redrawing.
      const link = rows.get(linkTo(key)) ?? el("a.row", { href: linkTo(key) });
      link.ariaCurrent = String(key === selected);
      return el("li", fill(link, row), children.length > 0 && list(children));
    }));
  fill(container, el("h2", "Snapshots and sandboxes"), roots.length ? list(roots) : empty("Nothing yet. Try forkd fork."));
  if (focused instanceof HTMLElement && container.contains(focused)) focused.focus({ preventScroll: true });
}
