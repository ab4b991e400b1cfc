// Why a workload waits, when it will start, and what would start it now.

import { clipped, h } from "./dom.js";
import { amount, counted, duration, number, quantity, sentence, timeOfDay } from "./format.js";
import { badge, facts, meter, queueLabel, section, workloadLink } from "./parts.js";

export function explanationOf(answer, now) {
  const { message, queue, place, waitingInQueue, shortages, objections, eviction } = answer;
  const [headline, ...details] = message.split("\n");
  return [
    h("div.cause", {}, h("p.lead", {}, sentence(headline)), details.length > 0 && h("p.muted", {}, details.join(" "))),
    facts([
      ["Queue", queue && queueLabel(queue)],
      ["Place", place && `${number(place)} of ${number(waitingInQueue)} waiting`],
      ["Expected start", expectedStart(answer, now)],
    ]),
    suggestions(answer),
    shortages.length > 0 && section("Limits in the way", h("ul.boxes", {}, shortages.map(shortageItem))),
    objections.length > 0 && section("Why no node takes it", objectionList(objections, answer.nodes)),
    eviction && section("Last eviction", evictionFacts(eviction, now)),
  ];
}

function expectedStart({ expectedStart, outlook }, now) {
  if (!expectedStart && !outlook) return null;
  const time = Date.parse(expectedStart);
  const when = time > now ? `In ${duration(time - now)}, at ${timeOfDay(time, now)}` : "Now";
  return [expectedStart ? when : "Unknown", h("p.muted", {}, sentence(outlook))];
}

function suggestions({ suggestions, complete }) {
  if (!suggestions.length && complete) return null;
  const item = ({ message, evicts }) =>
    h("li", {}, h("p", {}, sentence(message)), evicts > 0 && badge(`Evicts ${counted(evicts, "pod")}`, "Evicted"));
  return section(
    "What would start it now",
    suggestions.length > 0 && h("ul.boxes.suggestions", {}, suggestions.map(item)),
    h(
      "p.muted",
      {},
      suggestions.length > 1 && "Each is enough alone. ",
      suggestions.length > 0 && "Verified by running the planner. ",
      !complete && "The search ran out of time, so there may be other ways.",
    ),
  );
}

function shortageItem({ queue, resource, pool, limit, left, needed, shortBy }) {
  const figure = (term, value) => h("div", {}, h("dt", {}, term), h("dd", {}, amount(resource, value)));
  return h(
    "li",
    {},
    h("div.line", {}, clipped(queue || "The cluster"), badge(`${quantity(resource, shortBy)} short`, "Waiting")),
    pool && h("p.muted", {}, `In pool ${pool}`),
    h("dl.figures", {}, figure("Limit", limit), figure("Left", left), figure("Needed", needed)),
  );
}

function objectionList(objections, all) {
  const item = ({ plugin, reason, nodes }) => {
    const count = h("span.muted", {}, `${number(nodes)} of ${counted(all, "node")}`);
    const text = h("p", {}, sentence(reason.replace(/^node\(s\) /, "")));
    return h("li", { title: `Filter: ${plugin}` }, h("div.line", {}, text, count), meter(nodes, all));
  };
  return h("ul.meters", {}, objections.toSorted((a, b) => b.nodes - a.nodes).map(item));
}

function evictionFacts({ time, pods, rule, by, byQueue, message }, now) {
  return [
    facts([
      ["When", `${duration(now - Date.parse(time))} ago, ${counted(pods, "pod")}`],
      ["Rule", rule],
      ["Room went to", by && workloadLink(by)],
      ["Of queue", byQueue && queueLabel(byQueue)],
    ]),
    h("p.muted", {}, sentence(message)),
  ];
}
