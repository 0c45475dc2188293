// Calls the daemon. The token stays in this tab.

const KEY = "forkd.token";
const RECONNECT_MS = 1000;
// The dashboard may be under a proxy's prefix.
const address = (path) => new URL(`..${path}`, location.href);

export const token = () => sessionStorage.getItem(KEY);
export const setToken = (value) => sessionStorage.setItem(KEY, value);
export const sandboxPath = (id) => `/v1/sandboxes/${encodeURIComponent(id)}`;
export const snapshotPath = (tag) => `/v1/snapshots/${encodeURIComponent(tag)}`;

export async function redeem(ticket) {
  const reply = await fetch("session", { method: "POST", headers: { "Forkd-Ticket": ticket } });
  if (!reply.ok) throw new Error(await reply.text());
  setToken(await reply.text());
}

/** An error has a `status` if the daemon has answered. */
export async function call(method, path, body, signal) {
  const request = { method, signal, headers: { Authorization: `Bearer ${token()}` }, body: body && JSON.stringify(body) };
  const reply = await fetch(address(path), request).catch(() => Promise.reject(new Error("The daemon does not answer.")));
  const value = reply.status === 204 ? null : await reply.json();
  if (reply.status === 401) sessionStorage.removeItem(KEY);
  if (!reply.ok) throw Object.assign(new Error(value.error), { status: reply.status });
  return value;
}

/** A websocket that connects again until it is stopped. A text message arrives as its JSON value. */
export function socket(path, { opened = null, received, closed = null }) {
  let [connection, timer] = [null, 0];
  function connect() {
    connection = new WebSocket(address(path).href.replace(/^http/, "ws"), ["forkd.v1", `forkd.token.${token()}`]);
    connection.binaryType = "arraybuffer";
    connection.onopen = opened;
    connection.onmessage = ({ data }) => received(typeof data === "string" ? JSON.parse(data) : data);
    connection.onclose = () => {
      timer = setTimeout(connect, RECONNECT_MS);
      closed?.();
    };
  }
  connect();
  return {
    send: (data) => connection.readyState === WebSocket.OPEN && connection.send(data instanceof Uint8Array ? data : JSON.stringify(data)),
    stop() {
      clearTimeout(timer);
      connection.onopen = connection.onclose = connection.onmessage = null;
      connection.close();
    },
  };
}
