// Builds the page. A string only ever becomes a text node, so nothing from a guest can be markup.

/** Makes an element from "tag.class.class", its properties if any, and its children. */
export function el(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  if (parts[0]?.constructor === Object) Object.assign(element, parts.shift());
  return fill(element, ...parts);
}

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child !== false && child !== null && child !== undefined) element.append(child);
  }
  return element;
}

export function report(error) {
  const notice = el(".notice", { onclick: () => notice.remove() }, error.message);
  document.getElementById("notices").append(notice);
  setTimeout(() => notice.remove(), 12000);
}

/** A button that waits for its action, and shows what went wrong. With a question, it asks first. */
export function button(selector, label, action, question) {
  const element = el(`button${selector}`, { type: "button" }, label);
  element.onclick = async () => {
    if (question && !confirm(question)) return;
    element.disabled = true;
    await Promise.resolve().then(action).catch(report);
    element.disabled = false;
  };
  return element;
}

export function form(submit, ...fields) {
  const element = el("form.bar", fields);
  element.onsubmit = (event) => {
    event.preventDefault();
    submit().catch(report);
  };
  return element;
}

export const empty = (text) => el("p.empty", text);

export function size(bytes) {
  const mebibytes = bytes / 2 ** 20;
  return mebibytes >= 1024 ? `${(mebibytes / 1024).toFixed(1)} GiB` : `${mebibytes.toFixed(mebibytes < 10 ? 1 : 0)} MiB`;
}

export function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  return ms < 90000 ? `${(ms / 1000).toFixed(1)} s` : `${Math.round(ms / 60000)} min`;
}

export const sharedBytes = (sandbox) => Math.max(0, sandbox.memory_pss_bytes - sandbox.memory_private_bytes);

/** A bar of private and shared memory, which is full at scale bytes. */
export function meter(own, shared, scale) {
  const part = (kind, bytes) => {
    const element = el(`i.${kind}`);
    element.style.width = `${(100 * bytes) / (scale || 1)}%`;
    return element;
  };
  return el("span.meter", { title: `${size(own)} private, ${size(shared)} of shared memory` }, part("private", own), part("shared", shared));
}
