// The page's main part. Each component is a card, and a card is a stack of independent rows.

/** Up to this many failing keys are shown unfolded. */
const MAX_UNFOLDED_KEYS = 20;
/** With more components than this, an index comes first. */
const MAX_UNINDEXED = 3;
const MAX_INFORMERS = 50;

const OUTCOMES = { swapped: "swapped", refused: "refused", rolledBack: "rolled back", held: "held" };
const TONES = { running: "good", failed: "bad", waiting: "warn", swapped: "info", refused: "bad", rolledBack: "warn", held: "warn" };

const outcomeName = (outcome) => OUTCOMES[outcome] ?? outcome;
const when = (status, time) => h("time", { datetime: time, title: time }, ago(secondsSince(status, time)));

function controllerRow(controller, marks) {
  const { name, inFlight } = controller;
  const syncRow = (sync) => [sync.key, sync.key, duration(sync.seconds), sync.cause];
  return h("div.controller", { "data-key": name },
    h("div.about", {},
      h("h4", {}, name),
      h("dl", {},
        fact("Mean sync", duration(controller.meanSyncSeconds)),
        fact("Longest", duration(controller.longestSyncSeconds)),
        fact("Delayed", number(controller.delayed)),
        controller.awaitingOwnWrites > 0 && fact("Awaiting own writes", number(controller.awaitingOwnWrites))),
      fold("workers", ["workers", name], {
        summary: `${inFlight.length} of ${count(controller.workers, "worker")} busy`,
        content: () => inFlight.length > 0
          ? table(`Syncs in flight of ${name}`, ["Key", "For", "Cause"], inFlight.map(syncRow))
          : h("p.muted", {}, "No sync is in flight."),
      })),
    plots(controller, marks));
}

function headRow(status, component) {
  const { name, verdict } = component;
  const state = component.paused ? "paused" : component.state;
  const isOk = verdict.level === "ok";
  return h("div.head", { "data-key": "head" },
    h("h3", {},
      link({ component: name }, name),
      // Green would hide what is wrong, here or in the host.
      pill(state === "running" && (!isOk || status.clusterError) ? "plain" : TONES[state], state),
      component.probation && pill("info", "on probation"),
      !isOk && pill(LEVEL_TONES[verdict.level], verdict.summary)),
    h("dl", {},
      fact("Revision", digest(component.revision)),
      component.servingSince && fact("Since", when(status, component.servingSince)),
      fact("Memory", bytes(component.memoryBytes)),
      fact("Instances", number(component.instances)),
      fact("CPU", duration(component.cpuSeconds))),
    h("code.source", {}, component.source));
}

function probationRow({ probationWaitsFor: waitsFor }) {
  if (!waitsFor) return null;
  const crashed = waitsFor.controllers.filter(({ crashes }) => crashes > 0);
  return h("dl.probation", { "data-key": "probation" },
    fact("Probation waits for", waitsFor.summary),
    crashed.length > 0 && fact("Crashes", crashed.map(({ name, crashes }) => `${crashes} in ${name}`).join(", ")));
}

function revisionsRow(status, { name, history, rollout }) {
  const [latest] = history;
  if (!latest && !rollout.lastGood && rollout.rolledBack.length === 0) return null;
  const why = (message) => h("span.message", {}, message);
  const revisionRow = ({ time, outcome, from, to, message }) =>
    [time, when(status, time), pill(TONES[outcome], outcomeName(outcome)), digest(from), digest(to), why(message)];
  const rollbackRow = ({ time, revision, message }) => [revision, when(status, time), digest(revision), why(message)];
  const summary = [
    latest ? `${count(history.length, "change")} of revision; the last was ${outcomeName(latest.outcome)} ${ago(secondsSince(status, latest.time))}` : "No change of revision",
    rollout.rolledBack.length > 0 && `${count(rollout.rolledBack.length, "revision")} rolled back`,
  ];
  return fold("revisions", ["revisions", name], {
    opens: view.component !== null,
    summary: summary.filter(Boolean).join(" · "),
    content: () => [
      h("dl", {}, fact("Last good", digest(rollout.lastGood)), fact("Previous", digest(rollout.previous))),
      latest && table(`Revisions of ${name}`, ["When", "Outcome", "From", "To", "Why"], history.map(revisionRow)),
      rollout.rolledBack.length > 0 &&
        table(`Rollbacks of ${name}`, ["Rolled back", "Revision", "Why"], rollout.rolledBack.map(rollbackRow)),
    ],
  });
}

function webhooksRow({ webhooks }) {
  if (!webhooks?.length) return null;
  return h("dl", { "data-key": "webhooks" }, fact("Webhooks", webhooks.map(({ name, type }) => `${name} (${type})`).join(", ")));
}

function shardsRow({ name, shards: { total, held, owners, unowned } }) {
  if (!owners) return null;
  const ownerRow = ({ identity, shards }) => [identity, identity, shards.join(", ")];
  return fold("shards", ["shards", name], {
    opens: view.component !== null,
    summary: `${number(held)} of ${count(total, "shard")} held here${unowned > 0 ? ` · ${number(unowned)} without an owner` : ""}`,
    content: () => table(`Shards of ${name}`, ["Replica", "Shards"], owners.map(ownerRow)),
  });
}

function componentCard(status, { component, controllers, findings }, unfolds) {
  const marks = component.history
    .filter(({ outcome }) => outcome === "swapped" || outcome === "rolledBack")
    .map(({ outcome, time }) => ({ outcome, secondsAgo: secondsSince(status, time) }))
    .map((mark) => ({ ...mark, label: `${outcomeName(mark.outcome)} ${ago(mark.secondsAgo)}` }));
  const matching = findings.filter(({ subject, message }) => matches(component.name, subject, message));
  return h(`article.${LEVEL_TONES[component.verdict.level]}`, { "data-key": component.name },
    headRow(status, component),
    findingRows([...new Set([...matching, ...findings])]),
    shadowRunRow(component),
    heldRow(component),
    probationRow(component),
    webhooksRow(component),
    shardsRow(component),
    controllers.map((controller) => historyRow(status, controller)),
    controllers.map((controller) => failingKeys(status, controller, unfolds)),
    controllers.map((controller) => controllerRow(controller, marks)),
    revisionsRow(status, component));
}

function indexLink({ component, controllers }) {
  const { level, summary } = component.verdict;
  const failing = controllers.reduce((sum, { failingTotal }) => sum + failingTotal, 0);
  const attributes = { "data-key": component.name, href: address({ component: component.name, filter: view.filter }), title: summary };
  return h(`a.pill.${level === "ok" ? "plain" : LEVEL_TONES[level]}`, attributes,
    component.name,
    level !== "ok" && h("span", {}, failing > 0 ? number(failing) : "!"));
}

function informersCard(informers) {
  const state = ({ problem, synced }) => (problem ? pill("bad", "failing") : synced ? pill("good", "synced") : pill("warn", "listing"));
  const hasMemory = informers.some(({ memoryBytes }) => memoryBytes !== undefined);
  const row = (informer) => [
    informer.name,
    h("code", {}, informer.name),
    state(informer),
    number(informer.objects),
    ...(hasMemory ? [bytes(informer.memoryBytes)] : []),
    informer.lastContactSeconds === null ? "never" : ago(informer.lastContactSeconds),
  ];
  const listed = informers.toSorted((a, b) => !a.problem - !b.problem).slice(0, MAX_INFORMERS);
  const unlisted = informers.length - listed.length;
  const headings = ["Watch", "State", "Objects", ...(hasMemory ? ["Memory"] : []), "Last contact"];
  return h("article.informers", {},
    h("div", {}, table("Informers", headings, listed.map(row))),
    unlisted > 0 && h("p.more", {}, `and ${number(unlisted)} more; the filter finds them`));
}

/** The components and native controllers that the view selects. */
function select(status) {
  const isInView = ({ name, component }) =>
    view.isOverview || name === view.controller || (view.controller === null && component === view.component);
  const hasMatch = (controller) => matches(controller.name) || keysOf(status, controller).matched > 0 || historyOf(status, controller);
  const byComponent = Map.groupBy(status.controllers.filter(isInView), ({ component }) => component);
  const cards = status.components.map((component) =>
    ({ component, controllers: byComponent.get(component.name) ?? [], findings: findingsOf(status, component.name) }));
  const isShown = ({ component: { name, source, revision, state }, controllers, findings }) => view.isOverview
    ? controllers.some(hasMatch) || matches(name, source, revision, state, findings.flatMap(({ subject, message }) => [subject, message]))
    : name === view.component || controllers.length > 0;
  const native = (byComponent.get(null) ?? []).filter((controller) => !view.isOverview || hasMatch(controller));
  return { cards: cards.filter(isShown), native };
}

function mainContent(status) {
  const { cards, native } = select(status);
  const controllers = [...cards.flatMap((card) => card.controllers), ...native];
  const listedKeys = controllers.reduce((sum, controller) => sum + keysOf(status, controller).keys.length, 0);
  const unfolds = !view.isOverview || listedKeys <= MAX_UNFOLDED_KEYS;
  // Informers can be many, so the filter applies to them. It hides nothing else that is wrong with the host.
  const ofHost = findingsOf(status, null).filter(({ kind, subject, message }) =>
    (kind !== "informer" && kind !== "unsynced") || matches(subject, message));
  const informers = view.isOverview ? status.informers.filter(({ name, problem }) => matches(name, problem)) : [];
  const isEmpty = cards.length + native.length + informers.length === 0;
  const absence = view.isOverview ? "Nothing matches the filter." : `This host has no ${view.controller ?? view.component}.`;
  return [
    !view.isOverview && h("nav", { "data-key": "back" }, link({}, "← All components")),
    ofHost.length > 0 && section("Host", h("article", {}, findingRows(ofHost))),
    cards.length > 0 && section("Components",
      h("p.legend", {}, h("span.swapped", {}, "swap"), h("span.rolledBack", {}, "rollback")),
      cards.length > MAX_UNINDEXED && h("nav", { "aria-label": "Components" }, cards.map(indexLink)),
      cards.map((card) => componentCard(status, card, unfolds))),
    native.length > 0 && section("Native controllers", native.map((controller) =>
      h("article", { "data-key": controller.name }, historyRow(status, controller), failingKeys(status, controller, unfolds), controllerRow(controller, [])))),
    informers.length > 0 && section("Informers", informersCard(informers)),
    isEmpty && (view.words.length > 0 || !view.isOverview) && h("section.muted", {}, absence),
  ].filter(Boolean);
}
