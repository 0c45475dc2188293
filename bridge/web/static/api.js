// Calls the daemon. The token stays in this tab.

const KEY = "forkd.token";
// The dashboard may be under a proxy's prefix.
const address = (path) => new URL(`..${path}`, location.href);

export const token = () => sessionStorage.getItem(KEY);
export const setToken = (value) => sessionStorage.setItem(KEY, value);
export const sandboxPath = (id) => `/v1/sandboxes/${encodeURIComponent(id)}`;

export async function redeem(ticket) {
  const reply = await fetch("session", { method: "POST", headers: { "Forkd-Ticket": ticket } });
  if (!reply.ok) throw new Error(await reply.text());
  setToken(await reply.text());
}

export async function call(method, path, body) {
  const reply = await fetch(address(path), { method, headers: { Authorization: `Bearer ${token()}` }, body: body && JSON.stringify(body) });
  const value = reply.status === 204 ? null : await reply.json();
  if (reply.status === 401) sessionStorage.removeItem(KEY);
  if (!reply.ok) throw Object.assign(new Error(value.error), { status: reply.status });
  return value;
}

export function socket(path) {
  const url = address(path).href.replace(/^http/, "ws");
  return Object.assign(new WebSocket(url, ["forkd.v1", `forkd.token.${token()}`]), { binaryType: "arraybuffer" });
}

export const shell = (script) => ["/bin/sh", "-c", 'command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1"', "sh", script];

/** Starts a process or attaches to one. Output is acknowledged once it is taken, so a flood waits for the page. */
export function stream(id, first, { output, message = null, ended }) {
  const connection = socket(`${sandboxPath(id)}/stream`);
  const decoders = [];
  const send = (data) => connection.readyState === WebSocket.OPEN && connection.send(data);
  const tell = (value) => send(JSON.stringify(value));
  let farewell = "The connection was lost.";
  connection.onopen = () => tell({ ...first, ack: true });
  connection.onclose = () => ended(farewell);
  connection.onmessage = ({ data }) => {
    if (typeof data === "string") {
      const said = JSON.parse(data);
      if (said.type === "exit" || said.type === "error") farewell = said.error || `Exited with status ${said.exit_code}.`;
      return message?.(said);
    }
    const [header, bytes] = [new DataView(data), new Uint8Array(data, 9)];
    const kind = header.getUint8(0);
    decoders[kind] ??= new TextDecoder();
    output(kind, decoders[kind].decode(bytes, { stream: true }));
    tell({ type: "ack", offset: Number(header.getBigUint64(1)) + bytes.length });
  };
  return {
    tell,
    type(text) {
      for (const piece of text.match(/.{1,65536}/gsu) ?? []) send(new TextEncoder().encode(`\0${piece}`));
    },
    close() {
      connection.onclose = connection.onmessage = null;
      connection.close();
    },
  };
}
