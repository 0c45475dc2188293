// Controls, and the names and figures that every view shows alike.

import { el } from "./dom.js";
import { set, task } from "./state.js";

/** Waits for its action, and ignores the second click of a double one. With a question, it asks first. */
export function button(selector, label, action, { question = "", key = label } = {}) {
  const { busy, run } = task([location.hash, key]);
  const onclick = ({ detail }) => detail < 2 && (!question || confirm(question)) && run(action);
  return el(`button${selector}`, { key: label, type: "button", disabled: busy, onclick }, label);
}

export function form(label, action, ...fields) {
  const { busy, run } = task([location.hash, label]);
  const onsubmit = (event) => {
    event.preventDefault();
    run(action);
  };
  return el("form.bar", { onsubmit }, fields, el("button.primary", { disabled: busy, onclick: ({ detail }) => detail < 2 }, label));
}

/** The properties that tie an input or a select to `model[name]`. */
export const bound = (model, name, ariaLabel, more = {}) => ({
  ariaLabel,
  value: model[name],
  oninput: ({ target }) => set(model, { [name]: target.value }),
  ...more,
});

export const option = (value, label = value) => el("option", { key: value, value }, label);
export const empty = (...content) => el("p.empty", content);
export const fact = (label, value) => el("div", { key: label }, el("dt", label), el("dd", value));

/** A bar that is full at `scale`. Each part is a kind and its amount. */
export const meter = (scale, parts, title = "") =>
  el("span.meter", { title }, Object.entries(parts).map(([kind, amount]) => el(`i.${kind}`, { style: { width: `${(100 * amount) / (scale || 1)}%` } })));

export const MIB = 2 ** 20;

export function size(bytes) {
  const mebibytes = bytes / MIB;
  return mebibytes >= 1024 ? `${(mebibytes / 1024).toFixed(1)} GiB` : `${mebibytes.toFixed(mebibytes < 10 ? 1 : 0)} MiB`;
}

export function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  return ms < 90000 ? `${(ms / 1000).toFixed(1)} s` : `${Math.round(ms / 60000)} min`;
}

export const sharedBytes = (sandbox) => Math.max(0, sandbox.memory_pss_bytes - sandbox.memory_private_bytes);
export const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);

export const linkTo = (key) => `#${encodeURIComponent(key)}`;
export const snapshotKey = (tag) => `tag:${tag}`;
export const isCheckpoint = (snapshot) => snapshot.tag.startsWith(`checkpoint-${snapshot.branched_from}-`);

// Forks inherit the name, so the start of the id goes with it. In a cluster, a node's ids all start alike.
export const shortId = ({ id, node }) => (node ? id : id.slice(0, 9));
export const nameOf = (sandbox) => (sandbox.labels.name ? `${sandbox.labels.name} (${shortId(sandbox)})` : sandbox.id);
export const labelsOf = ({ labels = {} }) => Object.entries(labels).map(([key, value]) => `${key}=${value}`);
