// The part of xterm's language that shells, pagers and editors use. It has no titles, links or clipboard, so a guest cannot set them.

const PLAIN = {};
const BASIC = ["#484f58", "#ff7b72", "#56d364", "#e3b341", "#79c0ff", "#d2a8ff", "#5eead4", "#c9d1d9"];
// A control sequence, a string for the terminal, a short escape, the start of any of those, or one character.
const TOKEN = /\x1b\[([0-?]{0,64})([ -/]{0,4})([@-~])|\x1b[\]P^_][^\x07\x1b]{0,4096}(?:\x07|\x1b\\)|(\x1b(?:\[[0-?]{0,64}[ -/]{0,4}|[\]P^_][^\x07\x1b]{0,4096}\x1b?|[ -/]{0,4})$)|\x1b([ -/]{0,4}[0-~])|(.)/gsu;
const COMBINING = /[\p{M}\u200d]/u;
const WIDE = /[\p{Emoji_Presentation}\u1100-\u115f\u2e80-\ua4cf\uac00-\ud7a3\uf900-\ufaff\uff01-\uff60]/u;

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

function colour(index) {
  if (index < 16) return BASIC[index % 8];
  const level = (place) => [0, 95, 135, 175, 215, 255][Math.floor((index - 16) / place) % 6];
  return `rgb(${index < 232 ? [36, 6, 1].map(level) : Array(3).fill(8 + 10 * (index - 232))})`;
}

function restyle(old, codes) {
  let pen = { ...old };
  while (codes.length) {
    const code = codes.shift();
    const attribute = { 1: "bold", 4: "underline", 7: "inverse", 22: "bold", 24: "underline", 27: "inverse" }[code];
    const side = { 3: "fore", 9: "fore", 4: "back", 10: "back" }[Math.floor(code / 10)];
    if (code === 0) pen = {};
    else if (attribute) pen[attribute] = code < 20 || undefined;
    else if (side && code % 10 === 8) pen[side] = codes.shift() === 5 ? colour(codes.shift()) : `rgb(${codes.splice(0, 3)})`;
    else if (side) pen[side] = BASIC[code % 10];
  }
  return pen;
}

export class Screen {
  static SCROLLBACK = 1000;
  lines = [];
  scrolledOff = [];
  x = 0;
  y = 0;
  pen = PLAIN;
  showsCursor = true;
  applicationKeys = false;
  bracketsPastes = false;
  #unfinished = "";
  #saved = { x: 0, y: 0, pen: PLAIN };
  #mainLines = null;

  constructor(cols, rows, answer) {
    this.answer = answer;
    this.resize(cols, rows);
  }

  resize(cols, rows) {
    this.scrolledOff.push(...this.lines.splice(0, Math.max(0, this.y + 1 - rows)));
    this.cols = cols;
    this.rows = rows;
    [this.top, this.bottom] = [0, rows - 1];
    this.lines = Array.from({ length: rows }, (_, y) => [...(this.lines[y] ?? []), ...this.#blanks(cols)].slice(0, cols));
    this.#move(this.x, this.y);
  }

  write(text) {
    const tokens = (this.#unfinished + text).matchAll(TOKEN);
    this.#unfinished = "";
    for (const [, parameters, between, final, unfinished, short, character] of tokens) {
      if (final && !between) this.#control(parameters, final);
      else if (unfinished) this.#unfinished = unfinished;
      else if (short) this.#escape(short);
      else if (character) this.#put(character);
    }
    this.scrolledOff = this.scrolledOff.slice(-Screen.SCROLLBACK);
  }

  #blanks(count) {
    return Array(count).fill({ text: " ", pen: this.pen.back ? { back: this.pen.back } : PLAIN });
  }

  #move(x, y) {
    [this.x, this.y] = [clamp(x, 0, this.cols - 1), clamp(y, 0, this.rows - 1)];
  }

  /** Moves the lines from `from` to the region's end up, or with a negative count down. */
  #scroll(count, from = this.top) {
    for (let left = Math.min(Math.abs(count), this.bottom + 1 - from); left > 0; left--) {
      this.lines.splice(count > 0 ? from : this.bottom, 1);
      this.lines.splice(count > 0 ? this.bottom : from, 0, this.#blanks(this.cols));
    }
  }

  #lineFeed() {
    if (this.y !== this.bottom) return this.#move(this.x, this.y + 1);
    if (this.top === 0 && !this.#mainLines) this.scrolledOff.push(this.lines[0]);
    this.#scroll(1);
  }

  #put(character) {
    if (character === "\r") this.x = 0;
    else if (character === "\n") this.#lineFeed();
    else if (character === "\b") this.#move(Math.min(this.x, this.cols - 1) - 1, this.y);
    else if (character === "\t") this.#move((this.x | 7) + 1, this.y);
    else if (character < " " || character === "\x7f") return;
    else if (!COMBINING.test(character)) this.#print(WIDE.test(character) ? [character, ""] : [character]);
    else if (this.lines[this.y][this.x - 1]?.text.length < 8) {
      const cell = this.lines[this.y][this.x - 1];
      this.lines[this.y][this.x - 1] = { ...cell, text: cell.text + character };
    }
  }

  #print(texts) {
    if (this.x + texts.length > this.cols) {
      this.x = 0;
      this.#lineFeed();
    }
    for (const text of texts) this.lines[this.y][this.x++] = { text, pen: this.pen };
  }

  #escape(code) {
    if (code === "7") this.#saved = { x: this.x, y: this.y, pen: this.pen };
    else if (code === "8") Object.assign(this, this.#saved).#move(this.x, this.y);
    else if (code === "D") this.#lineFeed();
    else if (code === "M" && this.y === this.top) this.#scroll(-1);
    else if (code === "M") this.#move(this.x, this.y - 1);
    else if (code === "c") Object.assign(this, { lines: [], x: 0, y: 0, pen: PLAIN, showsCursor: true }).resize(this.cols, this.rows);
  }

  #setMode(mode, on) {
    const flag = { 1: "applicationKeys", 25: "showsCursor", 2004: "bracketsPastes" }[mode];
    if (flag) this[flag] = on;
    if (mode !== 1049 || on === Boolean(this.#mainLines)) return;
    [this.lines, this.#mainLines] = on ? [[], this.lines] : [this.#mainLines, null];
    this.#escape(on ? "7" : "8");
    this.resize(this.cols, this.rows);
  }

  #control(parameters, final) {
    const codes = parameters.replace("?", "").split(/[;:]/).map(Number);
    if (parameters[0] === "?" && "hl".includes(final)) for (const mode of codes) this.#setMode(mode, final === "h");
    if (/^[<-?]/.test(parameters)) return;
    const [{ x, y, cols }, line, count] = [this, this.lines[this.y], clamp(codes[0], 1, 9999)];
    const erase = (cells, from, to) => cells.fill(this.#blanks(1)[0], from, to);
    const eraseInLine = () => erase(line, codes[0] === 0 ? x : 0, codes[0] === 1 ? x + 1 : cols);
    const isErased = (row) => [row > y, row < y, true][codes[0]];
    const actions = {
      A: () => this.#move(x, y - count),
      B: () => this.#move(x, y + count),
      C: () => this.#move(x + count, y),
      D: () => this.#move(x - count, y),
      G: () => this.#move(count - 1, y),
      d: () => this.#move(x, count - 1),
      H: () => this.#move((codes[1] || 1) - 1, count - 1),
      J: () => {
        if (codes[0] >= 3) return;
        eraseInLine();
        for (const cells of this.lines.filter((_, row) => isErased(row))) erase(cells, 0, cols);
      },
      K: eraseInLine,
      X: () => erase(line, x, x + count),
      L: () => this.#scroll(-count, y),
      M: () => this.#scroll(count, y),
      S: () => this.#scroll(count),
      T: () => this.#scroll(-count),
      P: () => (this.lines[y] = [...line.slice(0, x), ...line.slice(x + count), ...this.#blanks(cols)].slice(0, cols)),
      "@": () => (this.lines[y] = [...line.slice(0, x), ...this.#blanks(Math.min(count, cols)), ...line.slice(x)].slice(0, cols)),
      b: () => {
        for (const text of Array(Math.min(count, cols)).fill(line[x - 1]?.text ?? " ")) this.#print([text]);
      },
      m: () => (this.pen = restyle(this.pen, codes)),
      n: () => codes[0] === 6 && this.answer(`\x1b[${y + 1};${Math.min(x + 1, cols)}R`),
      r: () => {
        this.bottom = clamp(codes[1] || this.rows, 1, this.rows) - 1;
        this.top = Math.min(count - 1, this.bottom);
        this.#move(0, 0);
      },
    };
    actions[final === "f" ? "H" : final]?.();
  }
}
