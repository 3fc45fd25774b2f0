// What a candidate would change, and what one key has done.

const VERB_TONES = { delete: "bad", create: "good", update: "info", skip: "plain" };
const LINE_CLASSES = { "+": "span.added", "-": "span.removed", "@": "span.muted" };

function changeRow(component, { verb, kind, namespace, name, controller, key, estimated, diff }) {
  const lines = () => diff.split(/(?<=\n)/).map((line) => h(LINE_CLASSES[line[0]] ?? "span", {}, line));
  return fold(`trouble.${VERB_TONES[verb]}`, ["change", component, verb, kind, namespace, name], {
    summary: [
      h("span.subject", {}, pill(VERB_TONES[verb], verb), h("b", {}, `${kind} ${namespace && `${namespace}/`}${name}`)),
      h("span.aside", {}, `by ${controller} on ${key}${estimated ? " · estimated" : ""}`),
    ],
    content: () => h("pre", {}, lines()),
  });
}

function heldRow({ name, held }) {
  if (!held) return null;
  const { keys, changed, deleted, denied, failed, inconclusive } = held.counts;
  const troubleRow = (kind) => ({ controller, key, message }) =>
    trouble([kind, controller, key], { tone: "warn", kind, subject: key, aside: controller, text: message });
  const totals = Object.entries({ deleted, changed, denied, failed, inconclusive }).filter(([, amount]) => amount > 0);
  return fold("keys.warn", ["held", name, held.revision], {
    opens: true,
    summary: [h("b", {}, "Held"), digest(held.revision), ` on ${count(keys, "key")}: `,
      totals.map(([what, amount]) => `${number(amount)} ${what}`).join(", ")],
    content: () => [
      held.changes.map((change) => changeRow(name, change)),
      held.denied.map(troubleRow("denied")),
      held.failed.map(troubleRow("failed")),
      held.inconclusive.map(troubleRow("inconclusive")),
      h("p.more", {}, "This is a sample. To release the revision:", h("code", {}, `host approve ${name} ${held.revision}`)),
    ],
  });
}

function shadowRunRow({ shadowRun: run }) {
  if (!run) return null;
  const progress = run.keys === null ? "waits for the leader's verdict" : `${number(run.keysDone)} of ${count(run.keys, "key")}`;
  return h("dl", { "data-key": "shadow" }, fact("In a shadow run", digest(run.revision)), fact("Progress", progress));
}

function accessLines({ listed, omitted }) {
  const lines = listed.map(({ verb, resource, object, note }) => `${verb} ${resource} ${object}${note ? ` (${note})` : ""}`);
  return omitted > 0 ? [...lines, `and ${number(omitted)} more`] : lines;
}

function nextSync(next) {
  if (!next) return "when something queues it";
  const when = {
    running: "it is being synced",
    queued: "it is in the queue",
    delayed: `in ${duration(next.inSeconds ?? null)}`,
    awaitingOwnWrites: "not before the caches show its writes",
  }[next.state];
  return next.cause ? `${when} (${next.cause})` : when;
}

/** The history of the key that the filter names. */
function historyOf(status, controller) {
  return status.query === view.query ? controller.keyHistory : undefined;
}

function historyRow(status, controller) {
  const history = historyOf(status, controller);
  if (!history) return null;
  const lines = (texts) => h("span.message", {}, texts.join("\n") || "–");
  const syncRow = ({ secondsAgo, seconds, revision, cause, outcome, message, writes }, position) => [
    position, ago(secondsAgo), duration(seconds), digest(revision), cause,
    pill({ done: "good", requeue: "warn" }[outcome] ?? "bad", outcome), lines([message, ...accessLines(writes)].filter(Boolean)),
  ];
  const headings = ["Synced", "Took", "Revision", "Cause", "Outcome", "Error and writes"];
  return h("div.history", { "data-key": `history ${controller.name}` },
    h("h4", {}, `${history.key} in ${controller.name}`),
    h("dl", {}, fact("Next sync", nextSync(history.next)), fact("The last sync read", lines(accessLines(history.reads)))),
    history.syncs.length > 0 && table(`Syncs of ${history.key}`, headings, history.syncs.map(syncRow)));
}
