// Builds elements, and brings the page in line with them in place, so that focus, scrolling and selections survive.

export const byId = (id) => document.getElementById(id);

// Control characters, and those that reorder or hide the text round them.
const UNPRINTABLE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff]/g;
const READ_BY_PEOPLE = new Set(["title", "aria-label", "aria-description"]);
const FOCUSABLE = "a[href], button, [tabindex]";

export function printable(text) {
  return String(text).replace(UNPRINTABLE, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** `h("a.chip", {href}, "text")`. Strings are always text, and `data-key` says which element this one updates. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (value === null || value === undefined) continue;
    if (name === "style") for (const property in value) element.style.setProperty(property, value[property]);
    else element.setAttribute(name, READ_BY_PEOPLE.has(name) ? printable(value) : value);
  }
  for (const child of nodesOf(children)) element.append(child);
  return element;
}

/** A name on one line, cut short where it must be. */
export const clipped = (text, classes = "") => h(`bdi.clip${classes}`, { title: text }, text);

export function show(parent, ...children) {
  const focused =
    parent !== document.activeElement && parent.contains(document.activeElement) && document.activeElement;
  const place = focused && [...parent.querySelectorAll(FOCUSABLE)].indexOf(focused);
  updateChildren(parent, nodesOf(children));
  if (focused && !focused.isConnected) {
    const others = parent.querySelectorAll(FOCUSABLE);
    const heir = others[Math.min(place, others.length - 1)] ?? parent.closest("section, aside, main");
    if (heir && !heir.matches(FOCUSABLE)) heir.tabIndex = -1;
    heir?.focus({ preventScroll: true });
  }
}

/** Fills a `select` from pairs of a value and a label. */
export function showOptions(select, options, chosen) {
  show(
    select,
    options.map(([value, label]) => h("option", { value, "data-key": value }, label)),
  );
  if (select.value !== chosen) select.value = chosen;
}

function nodesOf(children) {
  return children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : document.createTextNode(printable(child))));
}

function updateChildren(parent, wanted) {
  const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const present = Map.groupBy(parent.childNodes, identity);
  const nodes = wanted.map((node) => {
    const old = present.get(identity(node))?.shift();
    return old ? update(old, node) : node;
  });
  for (const node of [...present.values()].flat()) node.remove();
  // Moving an element takes its focus away, so the others move round it.
  let next = null;
  for (const node of nodes.reverse()) {
    const misplaced = node.parentNode !== parent || node.nextSibling !== next;
    if (misplaced && !node.contains(document.activeElement)) parent.insertBefore(node, next);
    next = node;
  }
}

function update(old, wanted) {
  if (old.isEqualNode(wanted)) return old;
  if (old instanceof Text) return Object.assign(old, { data: wanted.data });
  for (const name of old.getAttributeNames()) if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of wanted.attributes) {
    // The content security policy refuses the attribute, but not the property.
    if (name === "style") old.style.cssText = value;
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  updateChildren(old, [...wanted.childNodes]);
  return old;
}
