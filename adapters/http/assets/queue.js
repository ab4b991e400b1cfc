// What is said of one queue beside its quota: who may submit, its budgets and its warnings.

import { clipped, h } from "./dom.js";
import { dateAndTime, hoursName, number, sentence } from "./format.js";
import { badge, facts, meter } from "./parts.js";

export const queueBadges = ({ warnings, budgets }) => [
  warnings.length > 0 && badge("Warning", "Waiting", warnings.join(". ")),
  budgets.some(({ used, hours }) => used >= hours) && badge("Spent", "Evicted", "Its budget is spent or promised"),
];

export function queueDetails(queues, name) {
  const byName = new Map(queues.map((queue) => [queue.name, queue]));
  const path = new Set();
  for (let queue = byName.get(name); queue && !path.has(queue); queue = byName.get(queue.parent)) path.add(queue);
  const [own] = path;
  if (!own) return null;
  // The budgets of the queues above it bind it too.
  const budgets = [...path].flatMap((queue) => queue.budgets.map((each) => balance(each, queue !== own && queue.name)));
  return facts([
    ["Queue", clipped(name)],
    ["Open to", own.submitters],
    ["Budget", budgets.length > 0 && budgets],
    ["Problem", sentence(own.problem)],
    ["Warnings", own.warnings.length > 0 && own.warnings.map((each) => h("div", {}, sentence(each)))],
  ]);
}

function balance({ resource, period, hours, used, renews }, above) {
  const whose = above ? `, in all of ${above}` : "";
  const figures = `${number(used)} of ${number(hours)} ${hoursName(resource)} a ${period.toLowerCase()}`;
  const renewal = h("span.muted", {}, ` · renews ${dateAndTime(Date.parse(renews))}`);
  return h("div", {}, `${figures} used or promised${whose}`, renewal, meter(used, hours));
}
