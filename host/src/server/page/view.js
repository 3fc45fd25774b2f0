// What the reader has chosen to see. The address holds all of it but the folds, so it can be shared.

/** How many failing keys a controller lists among all components, and on a page of its own. */
const KEYS_IN_OVERVIEW = 10;
const KEYS_PER_PAGE = 50;

function readView() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const [component, controller] = [parameters.get("component"), parameters.get("controller")];
  const filter = parameters.get("filter") ?? "";
  const skip = controller === null ? 0 : Math.max(Number.parseInt(parameters.get("skip")) || 0, 0);
  const isOverview = component === null && controller === null;
  const limit = isOverview ? KEYS_IN_OVERVIEW : KEYS_PER_PAGE;
  // The host refuses a longer filter.
  const words = filter.slice(0, 512).split(/\s+/).filter(Boolean).slice(0, 32);
  // A single word may be a key, whose history is then shown. The host refuses what cannot be one.
  const key = words.length === 1 && /^[!-.0-~]{1,253}(\/[!-~]+)?$/.test(words[0]) && { key: words[0] };
  const query = new URLSearchParams({ filter: words.join(" "), skip, limit, ...key }).toString();
  return { component, controller, filter, skip, limit, isOverview, query, words: words.map((word) => word.toLowerCase()) };
}

let view = readView();

function address(parameters) {
  return `#${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value))}`;
}

const link = (parameters, ...content) => h("a", { href: address(parameters) }, content);

/** Whether each word of the filter is in one of `texts`. */
function matches(...texts) {
  if (view.words.length === 0) return true;
  const text = texts.flat().join("\n").toLowerCase();
  return view.words.every((word) => text.includes(word));
}

/** Whether each fold is open, by identity. A fold that is not here has never been opened. */
const folds = new Map();

/** `content` is called only while the fold is open, so a closed fold costs next to nothing. */
function fold(tag, identity, { opens = false, summary, content }) {
  const key = JSON.stringify(identity);
  if (opens && !folds.has(key)) folds.set(key, true);
  const isOpen = folds.get(key) ?? false;
  return h(`details.${tag}`, { "data-key": key, "data-open": isOpen, ...(isOpen && { open: "" }) },
    h("summary", {}, summary),
    isOpen && content());
}

function watchFolds(onChange) {
  document.addEventListener("toggle", ({ target }) => {
    if (String(target.open) === target.dataset.open) return;
    folds.set(target.dataset.key, target.open);
    onChange();
  }, { capture: true });

  // Selecting a summary's text, by dragging or by a double click, leaves its fold as it was.
  let wasOpen;
  document.addEventListener("click", (event) => {
    const summary = event.target.closest("summary");
    // The keyboard makes clicks with a `detail` of 0.
    if (!summary || event.detail === 0) return;
    if (event.detail === 1) wasOpen = summary.parentNode.open;
    if (event.detail > 1 || isSelected(summary)) {
      event.preventDefault();
      summary.parentNode.open = wasOpen;
    }
  });
}
