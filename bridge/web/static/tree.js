// The tree: a fork hangs under its source, a sandbox under its snapshot, and a branch under the sandbox that was saved.

import { el } from "./dom.js";
import { set } from "./state.js";
import { bound, empty, isCheckpoint, labelsOf, linkTo, meter, sharedBytes, shortId, size, snapshotKey } from "./widgets.js";

const search = { text: "" };

export const labelChips = (subject) =>
  el(".chips", labelsOf(subject).map((label) => el("button.chip", { key: label, title: "Filter by this", onclick: () => set(search, { text: label }) }, label)));

/** A whole label must match as a whole, so that customer=acme does not find customer=acme-2. */
function matcher(nodes) {
  const labels = new Set(nodes.flatMap((node) => node.labels));
  const text = search.text.trim();
  const words = labels.has(text) ? [text] : text.split(/\s+/);
  return (node) => words.every((word) => (labels.has(word) ? node.labels.includes(word) : `${node.text} ${node.labels}`.toLowerCase().includes(word.toLowerCase())));
}

function sandboxRow(sandbox, scale) {
  const { name, ...labels } = sandbox.labels;
  const own = sandbox.memory_private_bytes;
  return [
    el(`i.dot.${sandbox.state}`, { title: sandbox.state }),
    el(
      "span.lines",
      el("span.line", el("span.name", name || sandbox.id), name && el("code.note", shortId(sandbox))),
      Object.keys(labels).length > 0 && el("small.note", labelsOf({ labels }).join("  ")),
    ),
    sandbox.tentative && el("span.badge", "trial"),
    sandbox.self_fork_index > 0 && el("span.badge", `child ${sandbox.self_fork_index}`),
    el("span.aside", sandbox.state === "running" ? [size(own), meter(scale, { private: own, shared: sharedBytes(sandbox) })] : sandbox.state),
  ];
}

function snapshotRow(snapshot) {
  const stored = snapshot.stored_bytes;
  const aside = snapshot.status !== "ready" ? snapshot.status : stored === undefined ? "snapshot" : `branch, ${size(stored)}`;
  return [el("i.diamond"), el("span.name", snapshot.tag), el("span.aside", aside)];
}

function nodesOf({ sandboxes, snapshots }) {
  const scale = sandboxes.reduce((most, sandbox) => Math.max(most, sandbox.memory_pss_bytes), 0);
  const nodes = new Map();
  const add = (key, subject, text, parents, row) => nodes.set(key, { key, text, labels: labelsOf(subject), parents, row, children: [] });
  for (const snapshot of snapshots.filter((each) => !isCheckpoint(each))) {
    add(snapshotKey(snapshot.tag), snapshot, snapshot.tag, [snapshot.branched_from], () => snapshotRow(snapshot));
  }
  for (const sandbox of sandboxes) {
    const { id, state, snapshot_tag: tag, tenant = "", node = "" } = sandbox;
    const parents = [sandbox.forked_from, snapshotKey(tag), tag.match(/^checkpoint-(.*)-\d+$/)?.[1]];
    add(id, sandbox, [id, state, tag, tenant, node].join(" "), parents, () => sandboxRow(sandbox, scale));
  }
  return nodes;
}

export function treeView(world) {
  const [nodes, roots] = [nodesOf(world), []];
  for (const node of nodes.values()) {
    // A tag can be given again, even to a branch of a sandbox that came from it.
    const descends = (other) => other === node || (other.parent && descends(other.parent));
    node.parent = node.parents.map((key) => nodes.get(key)).find((other) => other && !descends(other));
    (node.parent?.children ?? roots).push(node);
  }
  const matches = matcher([...nodes.values()]);
  // What does not match stays, faintly, above what does.
  const items = (branch) =>
    branch.flatMap((node) => {
      const [below, isMatch, href] = [items(node.children), matches(node), linkTo(node.key)];
      if (!isMatch && below.length === 0) return [];
      const row = el(isMatch ? "a.row" : "a.row.faint", { href, ariaCurrent: String(href === location.hash) }, node.row());
      return el("li", { key: node.key }, row, below.length > 0 && el("ul", below));
    });
  const shown = items(roots);
  return el(
    "nav",
    { ariaLabel: "Snapshots and sandboxes" },
    el("input.search", bound(search, "text", "Filter", { type: "search", placeholder: "Filter by label, id or state" })),
    el(
      ".scroll",
      el("a.row", { href: "#", ariaCurrent: String(location.hash.length < 2) }, el("i.square"), "This host", el("span.aside", "capacity and disk")),
      shown.length ? el("ul", shown) : search.text && empty("Nothing matches."),
    ),
  );
}
