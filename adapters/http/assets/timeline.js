// A workload's life: a bar of the spans in which it waited and ran, and what happened to it, latest first.

import { h } from "./dom.js";
import { counted, duration, sentence, timeOfDay } from "./format.js";
import { link } from "./route.js";

const MOST_ENTRIES = 200;
const ALARMING = new Set(["Evicted", "Failed", "BindFailed"]);

export function timelineOf({ items }, now) {
  if (!items.length) return h("p.muted", {}, "The log has nothing about it.");
  const earlier = items.length - MOST_ENTRIES;
  return [
    bar(spansOf(items, now), now),
    h(
      "ol.entries",
      {},
      items
        .slice(-MOST_ENTRIES)
        .reverse()
        .map((item) => entry(item, now)),
    ),
    earlier > 0 &&
      h("p.muted", {}, `And ${counted(earlier, "earlier event")}, which `, h("code", {}, "moorage history"), " lists."),
  ];
}

function spansOf(items, now) {
  const spans = [];
  for (const { state, time } of items) {
    const last = spans.at(-1);
    if (!state || state === last?.state) continue;
    if (last) last.until = Date.parse(time);
    spans.push({ state, from: Date.parse(time), until: now });
  }
  return spans.filter(({ state, from, until }) => (state === "Waiting" || state === "Running") && until > from);
}

function bar(spans, now) {
  if (!spans.length) return null;
  const length = ({ from, until }) => until - from;
  const piece = (span) =>
    h("i", {
      "data-tone": span.state,
      title: `${span.state} for ${duration(length(span))}`,
      style: { "flex-grow": length(span) },
    });
  const total = (state, verb) => {
    const sum = spans.reduce((result, span) => result + (span.state === state ? length(span) : 0), 0);
    return sum > 0 && h("span.labelled", {}, h("i.swatch", { "data-tone": state }), `${verb} ${duration(sum)}`);
  };
  const period = `${timeOfDay(spans[0].from, now)} – ${spans.at(-1).until === now ? "now" : timeOfDay(spans.at(-1).until, now)}`;
  return [
    h("div.spans", { "aria-hidden": true }, spans.map(piece)),
    h("div.totals", {}, total("Waiting", "Waited"), total("Running", "Ran"), h("span.muted", {}, period)),
  ];
}

function entry({ seq, time, type, reason, message, state }, now) {
  // Rounded up, so that the moment includes what happened.
  const visit = {
    href: link({ at: new Date(Date.parse(time) + 1).toISOString() }),
    title: "Show the cluster at this time",
  };
  return h(
    "li",
    { "data-key": `${seq} ${type}`, "data-tone": ALARMING.has(type) ? "Evicted" : state },
    h(
      "div.line",
      {},
      h("span.clip", {}, h("strong", {}, type), reason && reason !== type && h("span.muted", {}, ` ${reason}`)),
      h("a.muted", visit, timeOfDay(Date.parse(time), now)),
    ),
    message && h("p.muted", { title: message }, sentence(message)),
  );
}
