// Builds elements, and brings the page up to date without replacing those that are already there.
// Text only ever becomes text nodes and attribute values: nothing here parses markup.

const SVG_TAGS = new Set(["svg", "path", "line", "title"]);

/** `tag` may end in classes, as in "p.note". A `data-key` gives an element its identity across updates. */
function h(tag, attributes, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = SVG_TAGS.has(name)
    ? document.createElementNS("http://www.w3.org/2000/svg", name)
    : document.createElement(name);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const [attribute, value] of Object.entries(attributes)) element.setAttribute(attribute, value);
  element.append(...children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false));
  return element;
}

/** The nodes by identity: a key, or else a place among the siblings of the same tag. */
function identify(nodes) {
  const seen = new Map();
  return new Map(
    [...nodes].map((node) => {
      const name = `${node.nodeName} ${node.dataset?.key ?? ""}`;
      seen.set(name, (seen.get(name) ?? 0) + 1);
      return [`${seen.get(name)} ${name}`, node];
    }),
  );
}

let hasSelection = false;
document.addEventListener("selectionchange", () => (hasSelection = !getSelection().isCollapsed));

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

/**
 * Makes `parent` hold what `children` hold. An error that is selected stays until it is let go, so
 * that it can be copied, and is marked as outdated. All other text always changes.
 */
function update(parent, children) {
  const present = identify(parent.childNodes);
  const wanted = identify(children);
  for (const [identity, node] of present) if (!wanted.has(identity)) node.remove();

  let next = parent.firstChild;
  for (const [identity, model] of wanted) {
    const node = present.get(identity) ?? model;
    // A node that is moved loses the focus, so the others are moved around it.
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);

    if (node === model) continue;
    if (node.nodeType === Node.TEXT_NODE) {
      if (node.data !== model.data) node.data = model.data;
      continue;
    }
    if (node.isEqualNode(model)) continue;
    // Asking for the selection lays the page out, so it comes last.
    if (node.nodeName === "PRE" && node.textContent !== model.textContent && hasSelection && isSelected(node)) {
      node.classList.add("outdated");
      continue;
    }
    // Otherwise a fold that the reader has only just opened would be closed again.
    if (node.dataset.open !== model.dataset.open) node.open = model.open;
    for (const name of new Set([...node.getAttributeNames(), ...model.getAttributeNames()])) {
      if (name === "open") continue;
      if (!model.hasAttribute(name)) node.removeAttribute(name);
      else if (node.getAttribute(name) !== model.getAttribute(name)) node.setAttribute(name, model.getAttribute(name));
    }
    update(node, model.childNodes);
  }
}
