// How full the host is, and what takes the space.

import { call } from "./api.js";
import { el } from "./dom.js";
import { deleteButton, startSandbox } from "./snapshot.js";
import { keep, query, set } from "./state.js";
import { button, empty, linkTo, MIB, meter, nameOf, sharedBytes, size, snapshotKey, sum } from "./widgets.js";

const DEFAULT_TAG = "python";
// Measuring reads the whole data directory.
const DISK_POLL_MS = 15000;
const SHOWN_ITEMS = 100;

const figure = (value, label, kind = "") => el(`span.figure.${kind}`, { key: label }, el("b", value), ` ${label}`);
const count = (sandboxes, state) => figure(sandboxes.filter((sandbox) => sandbox.state === state).length, state, state);

function memoryOf({ sandboxes, capacity: { host } }) {
  const [own, shared] = [sum(sandboxes, (sandbox) => sandbox.memory_private_bytes), sum(sandboxes, sharedBytes)];
  const [total, free] = [host.memory_mib * MIB, host.free_memory_mib * MIB];
  const other = Math.max(0, total - free - own - shared);
  return { own, shared, other, total, free, bar: meter(total, { private: own, shared, other }, `${size(free)} of ${size(total)} is free`) };
}

export function totals(world) {
  const { own, free, bar } = memoryOf(world);
  return el(
    ".totals",
    { id: "totals" },
    world.sandboxes.some((sandbox) => sandbox.isolation === "emulated") && el("span.badge.paused", "Emulated: not a security boundary"),
    ["running", "paused", "failed"].map((state) => count(world.sandboxes, state)),
    figure(size(own), "private", "private"),
    el("a.gauge", { href: "#" }, bar, figure(size(free), "free")),
  );
}

function firstSandbox({ snapshots }) {
  const model = keep("first sandbox", () => ({ progress: "" }));
  async function start() {
    if (!snapshots.some(({ tag, status }) => tag === DEFAULT_TAG && status === "ready")) {
      set(model, { progress: "Preparing the snapshot python. The first time, that downloads a kernel and builds an image, which takes minutes." });
      await call("POST", "/v1/snapshots", { tag: DEFAULT_TAG, reuse: true }).finally(() => set(model, { progress: "" }));
    }
    await startSandbox(DEFAULT_TAG);
  }
  return el(
    "section.welcome",
    el("div", el("h2", "No sandbox is running"), el("p.note", model.progress || "Start one, run a command in it, and undo that command.")),
    button(".primary", "Start a sandbox", start),
  );
}

const card = (title, headline, ...rest) => el("section.card", { key: title }, el("h3", title), el("strong", headline), rest);

function diskRow(item, { sandboxes, snapshots }, largest) {
  const sandbox = item.kind === "sandbox" && sandboxes.find(({ id }) => id === item.name);
  const snapshot = item.kind === "snapshot" && !item.tenant && snapshots.find(({ tag }) => tag === item.name);
  const name = sandbox ? el("a", { href: linkTo(sandbox.id) }, nameOf(sandbox)) : snapshot ? el("a", { href: linkTo(snapshotKey(item.name)) }, item.name) : item.name;
  return el(
    "tr",
    { key: `${item.kind} ${item.tenant} ${item.name}` },
    el("td", el("span.badge", item.kind)),
    el("td.wide", name, item.tenant && el("span.note", ` of ${item.tenant}`)),
    el("td.bars", meter(largest, { private: item.own_bytes })),
    el("td.amount", size(item.own_bytes)),
    el("td.amount", size(item.shared_bytes)),
    el("td", snapshot ? deleteButton(snapshot, ".danger.small") : item.freeable && el("span.note", "unused")),
  );
}

function diskTable(usage, world) {
  const items = usage.items.slice(0, SHOWN_ITEMS);
  const largest = Math.max(...items.map((item) => item.own_bytes));
  const question = `Remove ${size(usage.freeable_bytes)} of unused images, build steps and downloads?`;
  return [
    el(".title", el("h3", "What takes the disk"), usage.freeable_bytes > 0 && el(".actions", button(".small", "Prune", () => call("POST", "/v1/prune", {}), { question }))),
    el(
      "table.usage",
      el("thead", el("tr", el("th", "Kind"), el("th", "Name"), el("th.bars"), el("th.amount", "Its own"), el("th.amount", "Shared"), el("th"))),
      el("tbody", items.map((item) => diskRow(item, world, largest))),
    ),
    usage.items.length > SHOWN_ITEMS && empty(`forkd df has ${usage.items.length - SHOWN_ITEMS} smaller items.`),
  ];
}

export function hostView(world) {
  const { host, tenant } = world.capacity;
  const memory = memoryOf(world);
  const usage = tenant.name === null && query("/v1/usage", { everyMs: DISK_POLL_MS }).value;
  const vacancies = Math.min(host.free_sandboxes ?? Infinity, tenant.free_sandboxes ?? Infinity);
  const [usedDisk, freeDisk] = [usage ? usage.total_bytes : tenant.usage.disk_bytes, Math.min(host.free_disk_mib, tenant.free_disk_mib ?? Infinity) * MIB];
  const running = tenant.usage.sandboxes;
  return el(
    ".overview.scroll",
    location.hash.length > 1 && el("p.note", "What this link names does not exist, or no longer does."),
    world.sandboxes.length === 0 && firstSandbox(world),
    el(
      ".cards",
      card(
        "Sandboxes",
        vacancies === Infinity ? "No limit" : `${vacancies} more fit`,
        meter(running + vacancies, { running }),
        el(".legend", ["running", "paused", "failed"].map((state) => count(world.sandboxes, state)), figure(tenant.usage.queued, "queued")),
      ),
      card(
        "Memory",
        `${size(memory.free)} free of ${size(memory.total)}`,
        memory.bar,
        el(".legend", figure(size(memory.own), "private", "private"), figure(size(memory.shared), "shared", "shared"), figure(size(memory.other), "other")),
      ),
      card(
        "Disk",
        `${size(freeDisk)} free`,
        meter(usedDisk + freeDisk, { private: usedDisk }),
        el(".legend", figure(size(usedDisk), "used", "private"), usage && figure(size(usage.freeable_bytes), "can be pruned")),
      ),
    ),
    usage && diskTable(usage, world),
  );
}
