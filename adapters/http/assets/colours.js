// A queue keeps its colour for as long as the page is open. The colours themselves are in base.css.

import { h } from "./dom.js";
import { GPU } from "./format.js";

const COLOURS = 14;
const given = new Map();

/** The name of a CSS variable. Other schedulers' pods, and queues that do not exist, are grey. */
export const colourOf = (queue) => given.get(queue) ?? "--foreign";

/** The first colours differ most. They go by what seldom changes, so that they are the same on the next visit. */
export function reserveColours(queues) {
  const parents = new Set(queues.map((queue) => queue.parent));
  const leaves = queues.filter(({ name }) => !parents.has(name) && !given.has(name));
  const size = ({ quotas }) => Math.max(0, ...quotas.map((quota) => (quota.resource === GPU ? quota.guarantee : 0)));
  const idle = (queue) => leaves.length > COLOURS && !queue.running;
  for (const { name } of leaves.toSorted((a, b) => idle(a) - idle(b) || size(b) - size(a))) {
    given.set(name, `--queue-${given.size % COLOURS}`);
  }
}

export const swatch = (queue) => h("i.swatch", { style: { "--colour": `var(${colourOf(queue)})` } });

/** Returns a function from a variable's name to its colour in the present theme, since a canvas knows no variables. */
export function palette() {
  const style = getComputedStyle(document.documentElement);
  const known = new Map();
  return (name) => known.get(name) ?? known.set(name, style.getPropertyValue(name)).get(name);
}
