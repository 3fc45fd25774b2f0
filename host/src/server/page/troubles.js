// The rows of what is wrong: the verdict's findings, and failing keys.

const MAX_FINDINGS = 10;

/** One row, which opens on the whole of `text`. */
function trouble(identity, { tone, kind, subject, aside, text, opens, more }) {
  return fold(`trouble.${tone}`, identity, {
    opens,
    summary: [
      h("span.subject", {}, pill(tone, kind), h("b", {}, subject)),
      aside && h("span.aside", {}, aside),
      h("span.gist", {}, text.slice(0, 300).split("\n")[0]),
    ],
    content: () => [h("pre", {}, text), more?.()],
  });
}

/** Failing keys have rows of their own, so their findings are left out. */
function findingsOf(status, component) {
  return status.verdict.findings.filter((finding) =>
    finding.component === component && finding.kind !== "keys" && finding.kind !== "requeued");
}

function findingRows(findings) {
  const rows = findings.slice(0, MAX_FINDINGS).map(({ level, kind, component, subject, message }) =>
    trouble(["finding", component, kind, subject], { tone: LEVEL_TONES[level], kind, subject, text: message }));
  const unlisted = findings.length - rows.length;
  return [rows, unlisted > 0 && h("p.more", {}, `and ${number(unlisted)} more; the filter finds them`)];
}

function nextRetry(seconds) {
  if (seconds === null) return "no retry";
  return seconds > 0 ? `retry in ${duration(seconds)}` : "retry due";
}

function failingKey(status, controller, failing) {
  const isAskedFor = view.filter.trim() === failing.key;
  const own = { controller: controller.name, filter: failing.key };
  const more = () => {
    const time = new Date(Date.parse(status.time) - failing.lastFailureSeconds * 1000).toISOString().slice(0, 19);
    const inLog = `Search its log for this key, near ${time}Z${failing.kind === "requeue" ? ", at debug level" : ""}.`;
    const canShowMore = !isAskedFor && failing.lastError !== null;
    return [
      failing.errorCut && h("p.more", {}, canShowMore
        ? ["This error is cut short.", link(own, "Show the rest")]
        : `The host had no room for all of this error. ${inLog}`),
      h("dl", {},
        fact("Failing for", duration(failing.failingSeconds)),
        fact("Last failed", ago(failing.lastFailureSeconds)),
        fact("Queued because", failing.cause),
        fact("Link", link(own, "This key alone"))),
    ];
  };
  return trouble(["key", controller.name, failing.key], {
    tone: failing.kind === "requeue" ? "warn" : "bad",
    kind: failing.kind,
    subject: failing.key,
    aside: `${count(failing.attempts, "attempt")} · ${nextRetry(failing.retryInSeconds)}`,
    text: failing.lastError ?? "(not stored)",
    opens: isAskedFor,
    more,
  });
}

/** The host filters and pages. Until it has answered for this view, its last answer is filtered here. */
function keysOf(status, controller) {
  if (status.query === view.query) return { keys: controller.failing, matched: controller.failingMatched, skip: view.skip };
  const keys = controller.failing.filter(({ key, kind, lastError }) => matches(controller.name, key, kind, lastError));
  const matched = view.words.length > 0 ? keys.length : controller.failingTotal;
  return { keys: keys.slice(0, view.limit), matched, skip: 0 };
}

function pageLinks(controller, { keys, matched, skip }) {
  if (keys.length === matched) return null;
  const page = (first, text) =>
    h("a", { "data-key": text, href: address({ controller: controller.name, filter: view.filter, skip: first }) }, text);
  if (view.isOverview) return h("p.more", {}, page(0, `See all ${count(matched, "key")}`));
  return h("p.more", {},
    keys.length > 0 ? `${number(skip + 1)} to ${number(skip + keys.length)} of ${number(matched)}` : "No further keys",
    skip > 0 && page(Math.max(Math.min(skip, matched) - view.limit, 0), "Previous"),
    skip + keys.length < matched && page(skip + keys.length, "Next"));
}

function failingKeys(status, controller, opens) {
  const listing = keysOf(status, controller);
  if (listing.matched === 0) return null;
  const { name, failingTotal, failingRequeued } = controller;
  const [tone, state] = failingTotal > failingRequeued ? ["bad", "failing"] : ["warn", "requeued"];
  const share = listing.matched < failingTotal ? `${number(listing.matched)} of ` : "";
  return fold(`keys.${tone}`, ["keys", name], {
    opens,
    summary: [h("b", {}, `${share}${count(failingTotal, "key")} ${state}`), ` in ${name}`],
    content: () => [listing.keys.map((key) => failingKey(status, controller, key)), pageLinks(controller, listing)],
  });
}
