// What a terminal sends for a key or a paste.

const FINALS = { ArrowUp: "A", ArrowDown: "B", ArrowRight: "C", ArrowLeft: "D", Home: "H", End: "F", F1: "P", F2: "Q", F3: "R", F4: "S" };
const NUMBERS = { Insert: 2, Delete: 3, PageUp: 5, PageDown: 6, F5: 15, F6: 17, F7: 18, F8: 19, F9: 20, F10: 21, F11: 23, F12: 24 };
const CHARACTERS = { Enter: "\r", Backspace: "\x7f", Tab: "\t", Escape: "\x1b" };

/** Gives nothing for plain text, which arrives as input, and for the browser's own keys, such as those that paste. */
export function encodeKey({ key, ctrlKey, altKey, shiftKey, metaKey, isComposing }, screen) {
  const modifiers = shiftKey + 2 * altKey + 4 * ctrlKey;
  if (metaKey || isComposing || (ctrlKey && key === "v") || (shiftKey && (key === "Insert" || key === "Tab"))) return "";
  if (FINALS[key]) return `\x1b${modifiers ? `[1;${modifiers + 1}` : screen.application_keys || key[0] === "F" ? "O" : "["}${FINALS[key]}`;
  if (NUMBERS[key]) return `\x1b[${NUMBERS[key]}${modifiers ? `;${modifiers + 1}` : ""}~`;
  if (ctrlKey && !altKey && /^[ a-z[\\\]^_]$/.test(key)) return String.fromCharCode(key.charCodeAt(0) & 31);
  if (altKey && !ctrlKey && /^([a-z.]|Backspace)$/.test(key)) return `\x1b${CHARACTERS[key] ?? key}`;
  return CHARACTERS[key] ?? "";
}

/** Without its escapes, a paste cannot end its own brackets and run a command. */
export function encodePaste(pasted, screen) {
  const text = pasted.replace(/\r?\n/g, "\r").replaceAll("\x1b", "");
  return screen.bracketed_paste ? `\x1b[200~${text}\x1b[201~` : text;
}
