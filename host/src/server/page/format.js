// Numbers, times and small parts, as the page writes them.

// Made once, since toLocaleString with options makes a formatter for each call.
const SMALL_NUMBERS = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });
const LARGE_NUMBERS = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

function number(value) {
  return (value < 100 ? SMALL_NUMBERS : LARGE_NUMBERS).format(value);
}

function count(amount, noun) {
  return `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

function duration(seconds) {
  if (seconds === null) return "–";
  const units = [[172800, 86400, "d"], [7200, 3600, "h"], [120, 60, "min"], [1, 1, "s"], [1e-3, 1e-3, "ms"]];
  const [, size, unit] = units.find(([from]) => seconds >= from) ?? (seconds > 0 ? [0, 1e-6, "µs"] : [0, 1, "s"]);
  return `${number(seconds / size)}\u00a0${unit}`;
}

function bytes(amount) {
  const [size, unit] = amount >= 2 ** 20 ? [2 ** 20, "MiB"] : [2 ** 10, "KiB"];
  return `${number(amount / size)}\u00a0${unit}`;
}

function secondsSince(status, time) {
  return Math.max(Math.round((Date.parse(status.time) - Date.parse(time)) / 100) / 10, 0);
}

const LEVEL_TONES = { ok: "good", warning: "warn", failing: "bad" };

const ago = (seconds) => (seconds < 1 ? "just now" : `${duration(seconds)} ago`);
const pill = (tone, text) => h(`span.pill.${tone ?? "plain"}`, {}, text);
const digest = (text) => (text ? h("code", { title: text }, text.slice(0, "sha256:".length + 12)) : "none");
const fact = (name, value) => h("div", { "data-key": name }, h("dt", {}, name), h("dd", {}, value));

/** Each row is its identity, and then its cells. */
function table(label, headings, rows) {
  const cell = (content, column) => h("td", { "data-heading": headings[column] }, content);
  return h("table", { "aria-label": label },
    h("thead", {}, h("tr", {}, headings.map((heading) => h("th", { scope: "col" }, heading)))),
    h("tbody", {}, rows.map(([key, ...cells]) => h("tr", { "data-key": key }, cells.map(cell)))));
}

function section(title, ...content) {
  return h("section", { "data-key": title }, h("h2", {}, title), content);
}
