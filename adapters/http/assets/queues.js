// The queue tree, with each queue's use of one resource against what it is promised.

import { colourOf, swatch } from "./colours.js";
import { byId, clipped, h, show, showOptions } from "./dom.js";
import { amount, number, percent, resourceName, sortedResources } from "./format.js";
import { absence, badge, empty } from "./parts.js";
import { queueBadges, queueDetails } from "./queue.js";
import { go, route } from "./route.js";
import { rove } from "./roving.js";

const COLUMNS = ["Queue", "Usage", "Used", "Pending", "Guarantee", "Share", "Limit", "Running", "Waiting"];

const tree = byId("queue-tree");
const markStop = rove(tree, "tbody tr");
const collapsed = new Set();
let redraw = () => {};

export function showQueues(feed, capacity) {
  redraw = () => showQueues(feed, capacity);
  const queues = feed.answer?.items ?? [];
  const quoted = queues.flatMap((queue) => queue.quotas.map((quota) => quota.resource));
  const resources = sortedResources([...quoted, route.resource].filter(Boolean));
  const resource = route.resource || resources[0];
  showOptions(
    byId("resource"),
    resources.map((name) => [name, resourceName(name)]),
    resource,
  );
  byId("resource").hidden = !resources.length;

  if (!feed.answer) show(tree, absence(feed));
  else if (!queues.length) show(tree, empty("No queues", "They appear here as they are created."));
  else show(tree, table(queues, resource, capacity[resource] ?? Infinity));
  markStop();
  show(byId("queue-details"), queueDetails(queues, route.queue));
}

/** The names of a queue and of all below it. */
export function subtree(queues, root) {
  const names = new Set([root]);
  for (const queue of queues) if (names.has(queue.parent)) names.add(queue.name);
  return names;
}

function table(queues, resource, capacity) {
  const names = new Set(queues.map((queue) => queue.name));
  const children = Map.groupBy(queues, (queue) => (names.has(queue.parent) ? queue.parent : null));
  const rowsOf = (queue, level) => {
    const below = children.get(queue.name) ?? [];
    const { whole, pools } = quotasOf(queue, resource);
    const open = below.length + pools.length ? !collapsed.has(queue.name) : null;
    const colour = below.length ? "--branch" : colourOf(queue.name);
    const scale = { resource, capacity, colour };
    return [
      queueRow(queue, { level, open, leaf: !below.length }, figures(whole, scale)),
      open && pools.map((quota) => poolRow(queue, quota.pool, level + 1, figures(quota, scale))),
      open && below.map((child) => rowsOf(child, level + 1)),
    ];
  };
  return h(
    "table",
    { role: "treegrid", "aria-labelledby": "queues-title" },
    h(
      "thead",
      {},
      h(
        "tr",
        {},
        COLUMNS.map((name) => h(`th.${name.toLowerCase()}`, { scope: "col" }, name)),
      ),
    ),
    h(
      "tbody",
      {},
      children.get(null)?.map((root) => rowsOf(root, 1)),
    ),
  );
}

/** Its quota in the whole cluster, and in the pools that deserve a row of their own. */
function quotasOf(queue, resource) {
  const quotas = queue.quotas.filter((quota) => quota.resource === resource);
  const pools = quotas.filter((quota) => quota.pool);
  const whole = quotas.find((quota) => !quota.pool) ?? total(pools);
  const [only] = pools;
  const alike = pools.length === 1 && only.used === whole.used && only.guarantee === whole.guarantee;
  if (alike && (whole.limit ?? only.limit) === only.limit) return { whole: { ...whole, limit: only.limit }, pools: [] };
  return { whole, pools };
}

function total(quotas) {
  const sum = (field) => quotas.reduce((result, quota) => result + quota[field], 0);
  const limit = quotas.length && quotas.every((quota) => quota.limit !== null) ? sum("limit") : null;
  return { used: sum("used"), pending: sum("pending"), guarantee: sum("guarantee"), share: sum("share"), limit };
}

function row(queue, key, level, attributes, ...cells) {
  const common = { "data-key": key, "data-queue": queue.name, "aria-level": level, tabindex: -1 };
  return h("tr", { ...common, style: { "--level": Math.min(level, 8) - 1 }, ...attributes }, cells);
}

function queueRow(queue, { level, open, leaf }, cells) {
  const state = queue.problem ? "Problem" : !["", "Open"].includes(queue.state) && queue.state;
  const name = h(
    "span.labelled",
    {},
    h("i.twisty"),
    leaf && swatch(queue.name),
    clipped(queue.name),
    state && badge(state, "Waiting", queue.problem || state),
    queueBadges(queue),
  );
  const counts = ["running", "waiting"].map((field) => cell(field, queue[field], number));
  const attributes = { "aria-expanded": open, "aria-selected": queue.name === route.queue };
  attributes["aria-description"] = [queue.problem, ...queue.warnings].filter(Boolean).join(". ") || null;
  return row(queue, queue.name, level, attributes, h("td.queue", {}, name), cells, counts);
}

function poolRow(queue, pool, level, cells) {
  const name = h("span.labelled.muted", {}, h("i.twisty"), clipped(`pool ${pool}`));
  return row(
    queue,
    `${queue.name} ${pool}`,
    level,
    {},
    h("td.queue", {}, name),
    cells,
    h("td.running"),
    h("td.waiting"),
  );
}

function cell(field, value, write) {
  return h(`td.${field}${value ? "" : ".faint"}`, {}, value === null ? "–" : write(value));
}

function figures(quota, scale) {
  const fields = ["used", "pending", "guarantee", "share", "limit"];
  const write = (value) => amount(scale.resource, value);
  const title = fields.map((field) => `${field} ${quota[field] === null ? "none" : write(quota[field])}`).join(", ");
  return [h("td.usage", { title }, bar(quota, scale)), fields.map((field) => cell(field, quota[field], write))];
}

function bar({ used, pending, guarantee, share, limit }, { capacity, colour }) {
  // Each row has a scale of its own. What is pending may run off its end, and so may a limit that can never be met.
  const end = 1.15 * Math.max(used, guarantee, share, limit <= capacity ? limit : 0) || pending;
  const span = (name, from, to) =>
    to > from &&
    h(`i.${name}`, { "data-key": name, style: { left: percent(from, end), right: percent(end - to, end) } });
  const mark = (name, at) => at <= end && h(`i.${name}`, { "data-key": name, style: { left: percent(at, end) } });
  return h(
    "span.bar",
    { style: { "--colour": `var(${colour})` } },
    span("used", 0, Math.min(used, guarantee || used)),
    span("borrowed", guarantee || used, used),
    span("pending", used, used + pending),
    limit !== null && mark("limit", limit),
    guarantee > 0 && mark("guarantee", guarantee),
    share > 0 && mark("share", share),
  );
}

function setOpen(row, open) {
  collapsed[open ? "delete" : "add"](row.dataset.queue);
  redraw();
}

function select(row) {
  go({ queue: row.dataset.queue === route.queue ? "" : row.dataset.queue });
  // Its details take room from the tree.
  row.scrollIntoView({ block: "nearest" });
}

function parentOf(row) {
  let above = row;
  while (above && Number(above.ariaLevel) >= Number(row.ariaLevel)) above = above.previousElementSibling;
  return above;
}

tree.addEventListener("click", ({ target }) => {
  const row = target.closest("tbody tr");
  if (row?.ariaExpanded && target.matches(".twisty")) setOpen(row, row.ariaExpanded === "false");
  else if (row) select(row);
});

tree.addEventListener("keydown", (event) => {
  const row = event.target.closest("tbody tr");
  const action = {
    ArrowLeft: () => (row.ariaExpanded === "true" ? setOpen(row, false) : parentOf(row)?.focus()),
    ArrowRight: () => (row.ariaExpanded === "false" ? setOpen(row, true) : row.ariaExpanded && row.nextSibling.focus()),
    Enter: () => select(row),
    " ": () => select(row),
  }[event.key];
  if (!row || !action || event.altKey) return;
  event.preventDefault();
  action();
});

byId("resource").addEventListener("change", ({ target }) => go({ resource: target.value }));
