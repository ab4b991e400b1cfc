// Small pieces that several views have.

import { swatch } from "./colours.js";
import { clipped, h } from "./dom.js";
import { percent, sentence } from "./format.js";
import { keyOf, link, route } from "./route.js";

export const queueName = (queue) => queue || "Other schedulers";
export const queueLabel = (queue) => h("span.labelled", {}, swatch(queue), clipped(queueName(queue)));
export const badge = (text, tone = "", title = text) => h("span.badge.clip", { "data-tone": tone, title }, text);
export const meter = (part, whole) => h("span.meter", {}, h("i", { style: { width: percent(part, whole) } }));

export function workloadLink(ref) {
  const href = link({ workload: keyOf(ref), node: "" });
  return h("a.clip", { href, title: `${ref.kind} ${ref.namespace}/${ref.name}` }, `${ref.namespace}/${ref.name}`);
}

/** Shows a filter of the route, and removes it when followed. */
export function chip(key, label) {
  const text = `${label} ${route[key]}`;
  const removal = { href: link({ [key]: "" }), "aria-label": `Remove the filter: ${text}` };
  return route[key] && h("a.chip", removal, clipped(text), "×");
}

export const empty = (title, detail) => h("div.empty", {}, h("strong", {}, title), h("p", {}, detail));

/** What stands in for an answer that is not there. */
export function absence(feed) {
  if (feed.error && !feed.loading) {
    const title = feed.error.status === 404 ? "Not found" : "This could not be loaded";
    return empty(title, sentence(feed.error.message));
  }
  return h("div.skeleton", { role: "progressbar", "aria-label": "Loading" }, h("i"), h("i"), h("i"));
}

export const section = (title, ...children) => h("section", { "data-key": title }, h("h3", {}, title), children);

/** Pairs of a term and its value. Those without a value are left out. */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value);
  return (
    known.length > 0 &&
    h(
      "dl.facts",
      {},
      known.map(([term, value]) => [h("dt", {}, term), h("dd", {}, value)]),
    )
  );
}
