// A JavaScript context: runs the cells that contexts.py sends, and answers on the descriptor that it names.
(() => {
  const [fs, util] = [require("fs"), require("util")];
  const session = new (require("inspector").Session)();
  const post = util.promisify(session.post).bind(session);
  const handOver = Symbol.for("forkd.value");
  let lastEnv = {};

  // A cell is no module, so its imports become calls.
  const withRequires = (code) =>
    code.replace(/^\s*import\s+(?:([\w$*{][^'"]*?)\s*from\s*)?(['"][^'"\n]+['"]);?/gm, (_, names = "", source) =>
      (names.match(/\{[^}]*\}|\*\s*as\s+[\w$]+|[\w$]+/g) ?? ["{}"])
        .map((name) => `var ${name.replace(/^\*\s*as/, "").replace(/\sas\s/g, ": ")} = require(${source});`)
        .join(" "),
    );

  async function valueOf({ objectId, value, unserializableValue, type }) {
    if (!objectId) return unserializableValue && type ? (0, eval)(unserializableValue) : value;
    const functionDeclaration = 'function (value) { globalThis[Symbol.for("forkd.value")] = value }';
    await post("Runtime.callFunctionOn", { objectId, functionDeclaration, arguments: [{ objectId }] });
    return globalThis[handOver];
  }

  async function run({ code, env }) {
    for (const name of Object.keys(lastEnv)) if (!(name in env)) delete process.env[name];
    for (const [name, value] of Object.entries(env)) if (lastEnv[name] !== value) process.env[name] = value;
    lastEnv = env;
    // The console's mode allows await at the top, and declaring a name again.
    const request = { expression: withRequires(code), replMode: true, awaitPromise: true, objectGroup: "cell" };
    const { result, exceptionDetails } = await post("Runtime.evaluate", request);
    const value = await valueOf(result);
    await post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
    if (exceptionDetails) throw value;
    return value === undefined ? {} : { text: util.inspect(value) };
  }

  const describe = (error) => ({ name: String(error?.name ?? "Error"), value: String(error?.message ?? error), traceback: String(error?.stack ?? error) });
  session.connect();
  process.on("uncaughtException", (error) => console.error(error));
  require("readline").createInterface({ input: process.stdin }).on("line", async (line) => {
    const reply = await run(JSON.parse(line)).catch((error) => ({ error: describe(error) }));
    process.stdout.write("", () => fs.writeFileSync(Number(process.argv[1]), `${JSON.stringify(reply)}\n`));
  });
})();
