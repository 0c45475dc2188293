// Signs in, and lays out the page.

import { call, redeem, setToken, socket, token } from "./api.js";
import { el } from "./dom.js";
import { hostView, totals } from "./host.js";
import { sandboxView } from "./sandbox.js";
import { snapshotView } from "./snapshot.js";
import { keep, notices, query, redraw, refresh, report, show } from "./state.js";
import { treeView } from "./tree.js";
import { bound, empty, form, linkTo, snapshotKey } from "./widgets.js";

// Events tell of changes at once. Memory has none, so it is polled.
const POLL_MS = 3000;

function signIn() {
  const model = keep("sign in", () => ({ token: "" }));
  async function submit() {
    setToken(model.token.replace(/[^!-~]/g, ""));
    await call("GET", "/version");
  }
  return el(
    "section.sign-in",
    el("h2", "Sign in"),
    el("p", "Run ", el("code", "forkd ui"), ", or paste a token."),
    form("Sign in", submit, el("input", bound(model, "token", "Token", { type: "password", autocomplete: "off", required: true }))),
  );
}

/** Gives nothing until all of it has arrived. */
function loadWorld() {
  keep(["events", token()], () => socket("/v1/events", { received: refresh, closed: refresh }));
  const answers = ["sandboxes", "snapshots", "capacity"].map((name) => query(`/v1/${name}`, { version: token(), everyMs: POLL_MS }));
  const [sandboxes, snapshots, capacity] = answers.map(({ value }) => value);
  return { world: sandboxes && snapshots && capacity && { sandboxes, snapshots, capacity }, error: answers.find(({ error }) => error)?.error };
}

function detail(world) {
  const sandbox = world.sandboxes.find(({ id }) => linkTo(id) === location.hash);
  const snapshot = world.snapshots.find(({ tag }) => linkTo(snapshotKey(tag)) === location.hash);
  const content = sandbox ? sandboxView(sandbox, world) : snapshot ? snapshotView(snapshot, world) : hostView(world);
  return el("article", { key: sandbox || snapshot ? location.hash : "" }, content);
}

function page() {
  const { world = null, error = null } = token() ? loadWorld() : {};
  return el(
    "body",
    el(
      "header",
      el("h1", el("a", { href: "#" }, el("img", { src: "icon.svg", alt: "" }), "forkd")),
      error && el("span.badge.failed", error.message),
      world && totals(world),
    ),
    !token() ? signIn() : world ? el("main", treeView(world), detail(world)) : empty("Loading…"),
    el(".notices", { id: "notices", role: "alert" }, [...notices].map(({ text, close }) => el(".notice", { onclick: close }, text))),
  );
}

async function navigate() {
  const ticket = location.hash.match(/^#ticket=(\w+)$/)?.[1];
  if (ticket) {
    history.replaceState(null, "", location.pathname);
    await redeem(ticket).catch(report);
  }
  show(page);
}

addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", () => {
  refresh();
  redraw();
});
await navigate();
