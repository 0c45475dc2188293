// Describes the page, and changes the document to match. What has not changed is not touched, so selections,
// scroll positions and the focus stay. A string only ever becomes a text node, so nothing from a guest can be markup.

/** Describes an element by "tag.class.class", its properties if any, and its children. A `key` tells siblings apart. */
export function el(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const { key = "", ...properties } = parts[0]?.constructor === Object && !parts[0].tag ? parts.shift() : {};
  const children = parts.flat(Infinity).filter((child) => child !== false && child !== null && child !== undefined && child !== "");
  return {
    tag: tag || "div",
    kind: `${tag}.${classes[0] ?? ""} ${key}`,
    properties: { className: classes.join(" "), ...properties },
    children: children.map((child) => (child.tag ? child : { kind: "", text: String(child) })),
  };
}

const descriptions = new WeakMap();

function patch(node, next) {
  const last = descriptions.get(node);
  if (last === next) return;
  descriptions.set(node, next);
  if (!next.tag) {
    // Appending keeps a selection in text that grows.
    if (next.text.startsWith(node.data)) node.appendData(next.text.slice(node.length));
    else node.data = next.text;
    return;
  }
  const { style = {}, follows = false, created = null, ...properties } = next.properties;
  const atEnd = follows && node.scrollHeight - node.scrollTop - node.clientHeight < 40;
  render(node, next.children);
  for (const [name, value] of Object.entries(properties)) {
    // The user changes a value too. Any other property is set only when its description changes.
    if (value !== (name === "value" ? node.value : last?.properties[name])) node[name] = value;
  }
  for (const name of Object.keys({ ...last?.properties.style, ...style })) node.style[name] = style[name] ?? "";
  if (atEnd) queueMicrotask(() => node.scrollTo(0, node.scrollHeight));
  if (!last && created) queueMicrotask(() => created(node));
}

export function render(parent, children) {
  const unused = Map.groupBy([...parent.childNodes].reverse(), (node) => descriptions.get(node)?.kind);
  const nodes = children.map((child) => unused.get(child.kind)?.pop() ?? (child.tag ? document.createElement(child.tag) : new Text()));
  for (const node of [...unused.values()].flat()) node.remove();
  let place = parent.firstChild;
  nodes.forEach((node, index) => {
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
    patch(node, children[index]);
  });
}
