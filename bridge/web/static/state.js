// The page is a function of state. A view asks for all that it needs each time it is drawn, by a key that names
// everything the answer depends on. What no view asks for any more is dropped, so nothing can be shown stale.

import { call } from "./api.js";
import { render } from "./dom.js";

const kept = new Map();
let [page, asked, isDue] = [null, new Set(), false];

export function show(view) {
  page = view;
  redraw();
}

export function redraw() {
  if (isDue) return;
  isDue = true;
  requestAnimationFrame(() => {
    [isDue, asked] = [false, new Set()];
    render(document.body, page().children);
    for (const [key, entry] of kept) {
      if (asked.has(key)) continue;
      kept.delete(key);
      entry.stop?.();
    }
  });
}

/** Returns what `start` has made for this key. Its `stop` is called once a drawing has not asked for it. */
export function keep(key, start) {
  const name = JSON.stringify(key);
  asked.add(name);
  if (!kept.has(name)) kept.set(name, start());
  return kept.get(name);
}

export function set(object, changes) {
  Object.assign(object, changes);
  redraw();
}

const RETRY_MS = 1000;
const HURRIED_MS = 100;
const polls = new Set();

/** Has every poll ask again now. */
export function refresh() {
  for (const hurry of polls) hurry();
}

/** Gives `{value, error}` of a GET. It is asked again for another `version`, and with `everyMs` at that pace. */
export const query = (path, { version = null, everyMs = 0 } = {}) =>
  keep(["GET", path, version], () => {
    const aborting = new AbortController();
    const result = { value: undefined, error: null, stop };
    let [timer, loading, hurried] = [0, false, false];
    async function load() {
      clearTimeout(timer);
      [loading, hurried] = [true, false];
      if (!document.hidden || !everyMs) {
        set(result, await call("GET", path, undefined, aborting.signal).then((value) => ({ value, error: null }), (error) => ({ error })));
      }
      const pause = hurried ? HURRIED_MS : result.error && !result.error.status ? RETRY_MS : everyMs;
      loading = false;
      if (pause && !aborting.signal.aborted) timer = setTimeout(load, pause);
    }
    function hurry() {
      if (loading) hurried = true;
      else load();
    }
    function stop() {
      clearTimeout(timer);
      polls.delete(hurry);
      aborting.abort();
    }
    if (everyMs) polls.add(hurry);
    load();
    return result;
  });

export const notices = new Set();
const NOTICE_MS = 12000;

export function report(error) {
  const notice = { text: error.message, close: () => notices.delete(notice) && redraw() };
  notices.add(notice);
  setTimeout(notice.close, NOTICE_MS);
  redraw();
}

/** Gives `{busy, run}`. `run` does one action at a time, and shows what went wrong. */
export const task = (key) =>
  keep(["task", key], () => {
    const self = { busy: false, run };
    async function run(action) {
      if (self.busy) return;
      set(self, { busy: true });
      await Promise.resolve().then(action).catch(report);
      set(self, { busy: false });
      refresh();
    }
    return self;
  });
