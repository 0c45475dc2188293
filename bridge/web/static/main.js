// Signs in, and keeps the page in step with the daemon.

import { call, redeem, setToken, socket, token } from "./api.js";
import { showDetail } from "./detail.js";
import { el, fill, meter, report, sharedBytes, size } from "./dom.js";
import { drawTree } from "./tree.js";

// Events tell of changes at once. Memory has none, so it is polled.
const POLL_MS = 3000;
const byId = (id) => document.getElementById(id);
let world = { sandboxes: [], snapshots: [] };
let [events, timer, loading, stale] = [null, 0, false, false];

function drawTotals(reachable) {
  const sum = (of) => world.sandboxes.reduce((total, sandbox) => total + of(sandbox), 0);
  const [own, shared] = [sum((sandbox) => sandbox.memory_private_bytes), sum(sharedBytes)];
  const figure = (value, label, kind = "") => el(`span.figure.${kind}`, el("b", value), ` ${label}`);
  fill(
    byId("totals"),
    !reachable && el("span.badge.failed", "The daemon does not answer"),
    world.sandboxes.some((sandbox) => sandbox.isolation === "emulated") && el("span.badge.paused", "Emulated: not a security boundary"),
    figure(sum((sandbox) => sandbox.state === "running"), "running"),
    figure(sum((sandbox) => sandbox.state === "paused"), "paused"),
    figure(size(own), "private", "private"),
    figure(size(shared), "shared", "shared"),
    meter(own, shared, own + shared),
  );
}

function draw() {
  const selected = decodeURIComponent(location.hash.slice(1));
  drawTree(byId("tree"), world, selected);
  showDetail(byId("detail"), world, selected, refresh);
}

async function refresh() {
  stale = true;
  if (loading) return;
  clearTimeout(timer);
  [loading, stale] = [true, false];
  try {
    if (token() && !document.hidden) await load();
  } catch (error) {
    drawTotals(false);
    if (error.status) report(error);
  }
  byId("sign-in").hidden = Boolean(token());
  document.querySelector("main").hidden = byId("totals").hidden = !token();
  [loading, timer] = [false, setTimeout(refresh, stale ? 100 : POLL_MS)];
}

async function load() {
  const [sandboxes, snapshots] = await Promise.all([call("GET", "/v1/sandboxes"), call("GET", "/v1/snapshots")]);
  world = { sandboxes, snapshots };
  events ??= Object.assign(socket("/v1/events"), { onmessage: refresh, onclose: () => (events = null) });
  drawTotals(true);
  draw();
}

async function follow() {
  const ticket = location.hash.match(/^#ticket=(\w+)$/)?.[1];
  if (!ticket) return draw();
  history.replaceState(null, "", location.pathname);
  await redeem(ticket).catch(report);
  events?.close();
  await refresh();
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const field = /** @type {HTMLInputElement} */ (byId("token"));
  setToken(field.value.replace(/[^!-~]/g, ""));
  field.form.reset();
  refresh();
};
addEventListener("hashchange", follow);
document.addEventListener("visibilitychange", refresh);
await follow();
await refresh();
