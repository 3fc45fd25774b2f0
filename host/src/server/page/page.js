// Shows /status, and asks for it again while the page is visible.

const REFRESH_MS = 2000;
const TIMEOUT_MS = 5000;
/** A sync that has run for longer is listed among what needs attention. */
const SLOW_SECONDS = 10;

const OUTCOMES = { swapped: "swapped", refused: "refused", rolledBack: "rolled back" };
const TONES = { running: "good", failed: "bad", waiting: "warn", swapped: "info", refused: "bad", rolledBack: "warn" };

const pill = (tone, text) => h(`span.pill.${tone ?? "plain"}`, {}, text);
const digest = (text) => (text ? h("code", { title: text }, text.slice(0, "sha256:".length + 12)) : "none");
const fact = (name, value) => h("div", { "data-key": name }, h("dt", {}, name), h("dd", {}, value));
const secondsSince = (status, time) => Math.max(Math.round((Date.parse(status.time) - Date.parse(time)) / 100) / 10, 0);
const ago = (seconds) => (seconds < 1 ? "just now" : `${duration(seconds)} ago`);

function table(label, headings, rows) {
  return h("div.scroll", { role: "region", "aria-label": label },
    h("table", {},
      h("thead", {}, h("tr", {}, headings.map((heading) => h("th", { scope: "col" }, heading)))),
      h("tbody", {}, rows.map(([key, ...cells]) => h("tr", { "data-key": key }, cells.map((cell) => h("td", {}, cell)))))));
}

function section(title, ...content) {
  return h("section", { "data-key": title }, h("h2", {}, title), content);
}

/** One row of what needs attention. It opens on the whole of `text`. */
function trouble({ tone, kind, subject, owner, aside, text, facts }) {
  return h(`details.trouble.${tone}`, { "data-key": JSON.stringify([facts ? "key" : kind, owner, subject]) },
    h("summary", {},
      h("span.subject", {}, pill(tone, kind), h("b", {}, subject), owner && h("span.muted", {}, owner)),
      h("span.aside", {}, aside ?? ""),
      h("span.gist", {}, text.split("\n")[0])),
    h("pre", {}, text),
    facts && h("dl", {}, facts));
}

function nextRetry(seconds) {
  if (seconds === null) return "no retry";
  return seconds > 0 ? `retry in ${duration(seconds)}` : "retry due";
}

function failingKey(controller, failing) {
  return trouble({
    tone: failing.kind === "requeue" ? "warn" : "bad",
    kind: failing.kind,
    subject: failing.key,
    owner: controller.name,
    aside: `${count(failing.attempts, "attempt")} · ${nextRetry(failing.retryInSeconds)}`,
    text: failing.lastError ?? "Too many keys were failing to keep this one's error; it is in the log.",
    facts: [fact("Failing for", duration(failing.failingSeconds)), fact("Queued because", failing.cause)],
  });
}

/** What needs attention, as groups of `{ total, what, rows }`. */
function troubles(status) {
  const group = (noun, what, rows, total = rows.length) => ({ total, what: `${count(total, noun)} ${what}`, rows });
  const errorsOf = (kind, pairs) =>
    pairs.filter(([, text]) => text).map(([subject, text]) => trouble({ tone: "bad", kind, subject, text }));
  const perController = (rows) => status.controllers.flatMap(rows);

  const failing = perController((controller) => {
    const unlisted = controller.failingTotal - controller.failing.length;
    const more = h("p.more", { "data-key": controller.name }, `and ${count(unlisted, "more key")} of ${controller.name}`);
    return controller.failing.map((key) => failingKey(controller, key)).concat(unlisted > 0 ? more : []);
  });
  const slow = perController((controller) =>
    controller.inFlight.filter((sync) => sync.seconds >= SLOW_SECONDS).map((sync) =>
      trouble({
        tone: "warn",
        kind: "slow",
        subject: sync.key,
        owner: controller.name,
        aside: `running for ${duration(sync.seconds)}`,
        text: `Its sync has not returned. Queued because: ${sync.cause}.`,
      })));
  return [
    group("problem", "of the host", errorsOf("host", [["Leader election", status.electionError], ["Configuration", status.configError]])),
    group("component", "with an error", errorsOf("component", status.components.map((it) => [it.name, it.error]))),
    group("informer", "with a problem", errorsOf("informer", status.informers.map((it) => [it.name, it.problem]))),
    group("sync", "taking long", slow),
    group("key", "failing", failing, status.controllers.reduce((sum, it) => sum + it.failingTotal, 0)),
  ].filter(({ total }) => total > 0);
}

function controllerRow(controller, marks) {
  const syncs = controller.inFlight.map((sync) => [sync.key, sync.key, duration(sync.seconds), sync.cause]);
  return h("div.controller", { "data-key": controller.name },
    h("div.about", {},
      h("h4", {}, controller.name, controller.failingTotal > 0 && pill("bad", `${number(controller.failingTotal)} failing`)),
      h("dl", {},
        fact("Mean sync", duration(controller.meanSyncSeconds)),
        fact("Longest", duration(controller.longestSyncSeconds)),
        fact("Delayed", number(controller.delayed)),
        controller.awaitingOwnWrites > 0 && fact("Awaiting own writes", number(controller.awaitingOwnWrites))),
      h("details", {},
        h("summary", {}, `${syncs.length} of ${count(controller.workers, "worker")} busy`),
        syncs.length > 0
          ? table(`Syncs in flight of ${controller.name}`, ["Key", "For", "Cause"], syncs)
          : h("p.muted", {}, "No sync is in flight."))),
    plots(controller, marks));
}

function componentCard(status, component) {
  const changes = component.history.map((entry) => ({ ...entry, secondsAgo: secondsSince(status, entry.time) }));
  const marks = changes
    .filter(({ outcome }) => outcome !== "refused")
    .map((change) => ({ ...change, label: `${OUTCOMES[change.outcome]} ${ago(change.secondsAgo)}` }));
  const rows = changes.map(({ time, secondsAgo, outcome, from, to, message }) => [
    time,
    h("time", { datetime: time, title: time }, ago(secondsAgo)),
    pill(TONES[outcome], OUTCOMES[outcome]),
    digest(from),
    digest(to),
    h("span.message", {}, message),
  ]);
  return h("article", { "data-key": component.name },
    h("div.head", {},
      h("h3", {},
        component.name,
        pill(TONES[component.state], component.paused ? "paused" : component.state),
        component.probation && pill("info", "on probation")),
      h("dl", {},
        fact("Revision", digest(component.revision)),
        component.servingSince && fact("Since", ago(secondsSince(status, component.servingSince))),
        component.probationWaitsFor && fact("Probation waits for", component.probationWaitsFor.summary),
        fact("Memory", bytes(component.memoryBytes)),
        fact("Instances", number(component.instances)),
        fact("CPU", duration(component.cpuSeconds))),
      h("code.source", {}, component.source)),
    status.controllers.filter((it) => it.component === component.name).map((it) => controllerRow(it, marks)),
    rows.length > 0 && h("details.revisions", {},
      h("summary", {}, `${count(rows.length, "change")} of revision; the last was ${OUTCOMES[changes[0].outcome]} ${ago(changes[0].secondsAgo)}`),
      table(`Revisions of ${component.name}`, ["When", "Outcome", "From", "To", "Why"], rows)));
}

function informerTable(informers) {
  const state = ({ problem, synced }) => (problem ? pill("bad", "failing") : synced ? pill("good", "synced") : pill("warn", "listing"));
  const contact = (seconds) => (seconds === null ? "never" : ago(seconds));
  const rows = informers.map((it) => [it.name, h("code", {}, it.name), state(it), number(it.objects), contact(it.lastContactSeconds)]);
  return h("article", {}, table("Informers", ["Watch", "State", "Objects", "Last contact"], rows));
}

function announce(tone, text) {
  const verdict = document.getElementById("verdict");
  verdict.className = tone;
  update(verdict, [new Text(text)]);
  document.title = `${text} – Davit`;
}

function show(status) {
  const groups = troubles(status);
  const native = status.controllers.filter((it) => it.component === null);
  const legend = h("p.legend", {}, h("span.swapped", {}, "swap"), h("span.rolledBack", {}, "rollback"));
  update(document.querySelector("main"), [
    groups.length > 0 && section("Needs attention", h("article", {}, groups.map(({ rows }) => rows))),
    status.components.length > 0 && section("Components", legend, status.components.map((it) => componentCard(status, it))),
    native.length > 0 && section("Native controllers", h("article", {}, native.map((it) => controllerRow(it, [])))),
    status.informers.length > 0 && section("Informers", informerTable(status.informers)),
  ].filter(Boolean));
  update(document.getElementById("host"), [status.leader ? pill("good", "leader") : pill("plain", "standby"), new Text(status.identity)]);
  update(document.getElementById("updated"), [new Text(`as of ${new Date(status.time).toLocaleTimeString()}`)]);

  const inState = (state) => status.components.filter((it) => it.state === state).length;
  const states = ["running", "standby", "waiting"].filter(inState).map((state) => `${count(inState(state), "component")} ${state === "standby" ? "on standby" : state}`);
  if (groups.length > 0) announce("bad", groups.map(({ what }) => what).join(" · "));
  else announce(inState("waiting") ? "warn" : "good", ["Nothing is failing", ...states].join(" · "));
}

async function ask() {
  const response = await fetch("status", { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(`${response.status} ${(await response.text()).slice(0, 200).trim()}`);
  return response.json();
}

let paused = false;
let asking = false;
let timer;

async function refresh() {
  clearTimeout(timer);
  if (paused || asking) return;
  asking = true;
  try {
    const status = await ask();
    if (!paused) show(status);
    document.body.classList.remove("stale");
  } catch (error) {
    const why = error.name === "TimeoutError" ? `nothing within ${duration(TIMEOUT_MS / 1000)}` : error.message;
    announce("gone", `The host does not answer (${why}). This is the last that it said.`);
    document.body.classList.add("stale");
  }
  asking = false;
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

document.getElementById("pause").addEventListener("click", ({ target }) => {
  paused = !paused;
  target.textContent = paused ? "Resume" : "Pause";
  refresh();
});
document.addEventListener("visibilitychange", refresh);
refresh();
