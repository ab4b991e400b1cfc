// The card round the map: its filter, its groups and its legend.

import { byId, h, show } from "./dom.js";
import { counted, number } from "./format.js";
import { showMap, showMarks } from "./map.js";
import { gpusUsed, purposeOf } from "./node.js";
import { absence, chip, empty, queueLabel } from "./parts.js";
import { subtree } from "./queues.js";
import { bindText, go, link, route } from "./route.js";

const MOST_IN_LEGEND = 24;
const byName = new Intl.Collator("en", { numeric: true }).compare;

let drawn = [];
let legend = { any: false, queues: [], cordoned: false, held: false, reserved: false };

export function showNodes(feed, queues) {
  const lit = route.queue ? subtree(queues, route.queue) : null;
  const inputs = [
    feed.answer,
    feed.error,
    route.match,
    route.group,
    queues.map(({ name }) => name).join(),
    lit && [...lit].join(),
  ];
  if (inputs.some((input, index) => input !== drawn[index])) draw(feed, lit);
  drawn = inputs;
  byId("grouping").value = route.group;
  showLegend(lit);
  showMarks();
}

function draw(feed, lit) {
  const all = feed.answer?.items ?? [];
  const words = route.match.toLowerCase().split(/\s+/).filter(Boolean);
  const nodes = (words.length ? all.filter((node) => matches(node, words)) : all).toSorted((a, b) =>
    byName(a.name, b.name),
  );
  const count = nodes.length < all.length ? `${number(nodes.length)} of ${number(all.length)}` : number(all.length);
  show(byId("node-count"), feed.answer && count);
  show(byId("node-notice"), !nodes.length && notice(feed));
  byId("map").hidden = !nodes.length;
  legend = {
    any: nodes.length > 0,
    queues: [...new Set(nodes.flatMap((node) => node.tenants.map((tenant) => tenant.queue)))].sort(byName),
    cordoned: nodes.some((node) => node.cordoned),
    held: nodes.some((node) => node.held),
    reserved: nodes.some((node) => node.reservations.length),
  };
  showMap(route.group === "model" ? byModel(nodes) : [{ nodes }], lit);
}

function notice(feed) {
  if (!feed.answer) return absence(feed);
  if (feed.answer.items.length)
    return empty("No node matches", "Try a name, a GPU model, a queue, “cordoned”, “held” or “reserved”.");
  return empty("No nodes", "They appear here as they join the cluster.");
}

function matches(node, words) {
  const tenants = node.tenants.map(({ queue, workload }) => `${queue} ${workload?.name ?? ""}`);
  const text = [node.name, node.gpuModel, node.cordoned ? "cordoned" : "", node.held ? "held" : "", ...tenants];
  const reserved = node.reservations.map((each) => `reserved ${each.name} ${purposeOf(each)}`);
  const lowered = [...text, ...reserved].join(" ").toLowerCase();
  return words.every((word) => lowered.includes(word));
}

function byModel(nodes) {
  const models = Map.groupBy(nodes, (node) => node.gpuModel || (node.gpus ? "GPUs of unknown model" : "No GPUs"));
  const groups = [...models].map(([title, members]) => {
    const sum = (count) => members.reduce((total, node) => total + count(node), 0);
    const gpus = sum((node) => node.gpus);
    const usage = gpus
      ? `${number(sum(gpusUsed))} of ${counted(gpus, "GPU")}`
      : `${number(sum((node) => node.used.cpu ?? 0))} of ${counted(
          sum((node) => node.allocatable.cpu ?? 0),
          "core",
        )}`;
    return { title, nodes: members, gpus, detail: `${counted(members.length, "node")} · ${usage}` };
  });
  return groups.sort((a, b) => b.gpus - a.gpus || byName(a.title, b.title));
}

function showLegend(lit) {
  const entry = (queue) => {
    if (!queue) return queueLabel(queue);
    const href = link({ queue: queue === route.queue ? "" : queue });
    const attributes = { href, "data-key": queue, "aria-current": queue === route.queue ? "true" : null };
    return h(lit && !lit.has(queue) ? "a.dimmed" : "a", attributes, queueLabel(queue));
  };
  const sign = (name, label) => h("span.labelled", {}, h(`i.swatch.${name}`), label);
  const listed = legend.queues.slice(0, MOST_IN_LEGEND);
  const more = legend.queues.length - listed.length;
  show(
    byId("legend"),
    !listed.includes(route.queue) && chip("queue", "Under"),
    listed.map(entry),
    more > 0 && h("span", {}, `${number(more)} more`),
    legend.any && sign("free", "Free"),
    legend.held && sign("held", "Held"),
    legend.reserved && sign("reserved", "Reserved, now or later"),
    legend.cordoned && sign("cordoned", "Cordoned"),
  );
}

bindText(byId("node-filter"), "match");
byId("grouping").addEventListener("change", ({ target }) => go({ group: target.value }));
