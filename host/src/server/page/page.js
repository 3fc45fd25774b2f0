// Asks for /status while the page is visible, and never lets an old answer pass for a current one.

const REFRESH_MS = 2000;
const TIMEOUT_MS = 5000;
/** The host is asked once typing has paused for this long. */
const TYPING_MS = 200;

const [main, filterBox] = [document.querySelector("main"), document.getElementById("filter")];

/** The host's latest answer, and when it came. */
let latest = null;
let answeredAt = 0;
/** The answer that the main part shows, which is an earlier one during a pause. */
let shown = null;
/** Why `latest` may no longer be true, or null. */
let doubt = null;
let paused = false;
let request = null;
let timer;

const setContent = (id, ...content) =>
  update(document.getElementById(id), h("p", {}, content).childNodes);

/** The top of the page, which follows the host during a pause too. */
function showHeader() {
  const verdict = doubt ?? latest?.verdict.summary ?? "Asking the host…";
  document.getElementById("verdict").className = doubt || !latest ? "gone" : LEVEL_TONES[latest.verdict.level];
  setContent("verdict", verdict);
  document.title = `${document.hidden ? "Not updating" : verdict} – Davit`;
  document.body.classList.toggle("stale", doubt !== null);
  const isBehind = paused || shown !== latest;
  document.body.classList.toggle("paused", isBehind);
  setContent("pause", paused ? "Resume" : "Pause");
  if (!latest) return;

  const { leader, identity, memory, sharding } = latest;
  const works = leader || (sharding && !sharding.otherLeader);
  const role = leader ? "leader" : works ? "replica" : "standby";
  const budget = memory?.budgetBytes ? ` of ${bytes(memory.budgetBytes)}` : "";
  setContent("host",
    doubt ? pill("plain", `was ${role}`) : pill(works && !latest.clusterError ? "good" : "plain", role),
    identity,
    sharding && h("span.muted", {}, count(sharding.replicas.length, "replica")),
    memory && h("span.muted", {}, `memory ${bytes(memory.usedBytes)}${budget}`));
  const time = (status) => new Date(status.time).toLocaleTimeString();
  setContent("updated", `as of ${time(latest)}`);
  setContent("notice", isBehind && !doubt && shown && `Paused. What follows is as of ${time(shown)}.`);
}

function showMain() {
  if (shown) update(main, mainContent(shown));
}

async function ask(query, signal) {
  const response = await fetch(`status?${query}`, { signal: AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]) });
  if (!response.ok) throw new Error(`${response.status} ${(await response.text()).slice(0, 200).trim()}`);
  return { ...(await response.json()), query };
}

async function refresh() {
  clearTimeout(timer);
  request?.abort();
  // The tab was hidden, or the computer slept.
  if (latest && Date.now() - answeredAt > REFRESH_MS + TIMEOUT_MS) doubt ??= "Asking the host… This is the last that it said.";
  showHeader();
  if (document.hidden) return;

  const { signal } = (request = new AbortController());
  try {
    latest = await ask(view.query, signal);
    answeredAt = Date.now();
    // A pause keeps its answer only as long as the view stays the same.
    if (!paused || shown?.query !== latest.query) {
      shown = latest;
      showMain();
    }
    doubt = null;
  } catch (error) {
    if (signal.aborted) return;
    const why = error.name === "TimeoutError" ? `nothing within ${duration(TIMEOUT_MS / 1000)}` : error.message;
    doubt = `The host does not answer (${why}).${latest ? " This is the last that it said." : ""}`;
  }
  timer = setTimeout(refresh, REFRESH_MS);
  showHeader();
}

function changeView(delayMs) {
  view = readView();
  folds.clear();
  if (filterBox.value !== view.filter) filterBox.value = view.filter;
  showMain();
  request?.abort();
  clearTimeout(timer);
  timer = setTimeout(refresh, delayMs);
}

filterBox.addEventListener("input", () => {
  history.replaceState(null, "", address({ component: view.component, controller: view.controller, filter: filterBox.value }));
  changeView(TYPING_MS);
});
addEventListener("hashchange", () => {
  changeView(0);
  // The link that was followed may be gone, and the keyboard must have somewhere to go on from.
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === filterBox || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  filterBox.focus();
});
document.getElementById("pause").addEventListener("click", () => {
  paused = !paused;
  refresh();
});
document.addEventListener("visibilitychange", refresh);
watchFolds(showMain);
filterBox.value = view.filter;
refresh();
