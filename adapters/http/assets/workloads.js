// The list of workloads. The server filters it, and sends only as many as have been asked to be shown.

import { byId, clipped, h, show, showOptions } from "./dom.js";
import { counted, duration, number, quantities } from "./format.js";
import { absence, badge, chip, empty, queueLabel } from "./parts.js";
import { STATES, bindText, go, keyOf, link, route } from "./route.js";
import { rove } from "./roving.js";

const STEP = 100;

const list = byId("workload-list");
const markStop = rove(list, "tbody a");
let most = STEP;
let filtered = "";

export function workloadsQuestion() {
  const filters = { state: route.state, queue: route.queue, node: route.on, search: route.search.trim() };
  if (JSON.stringify(filters) !== filtered) [filtered, most, list.scrollTop] = [JSON.stringify(filters), STEP, 0];
  return { ...filters, most };
}

export function showWorkloads(feed, queues, now) {
  const stateLink = (state) =>
    h("a", { href: link({ state }), "aria-current": state === route.state ? "true" : null }, state);
  show(byId("states"), STATES.map(stateLink));
  const names = new Set([...queues.map((queue) => queue.name), route.queue].filter(Boolean));
  showOptions(byId("queue-filter"), [["", "All queues"], ...[...names].map((name) => [name, name])], route.queue);
  show(byId("workload-filters"), chip("namespace", "In namespace"), chip("on", "On node"));

  const { answer } = feed;
  if (!answer) show(list, absence(feed));
  else show(list, answer.items.length ? table(answer.items, now) : nothing());
  show(byId("workload-count"), answer && counts(answer));
  markStop();
}

function nothing() {
  const state = route.state.toLowerCase();
  if (route.queue || route.on || route.search) {
    return empty(
      `No ${state} workload matches`,
      h("a", { href: link({ queue: "", on: "", search: "" }) }, "Clear the filters"),
    );
  }
  if (route.state === "Waiting")
    return empty("Nothing is waiting", "Workloads that cannot start appear here, with the reason.");
  return empty(`No ${state} workloads`);
}

function counts({ items, total, hidden }) {
  const all = counted(total, "workload");
  return [
    h("span", {}, items.length < total ? `${number(items.length)} of ${all}` : all),
    hidden > 0 && h("span", {}, `${number(hidden)} more in namespaces that you may not see`),
    items.length < total && h("button.quiet", {}, "Show more"),
  ];
}

function table(rows, now) {
  const has = {
    place: rows.some((row) => row.place),
    reason: rows.some((row) => row.reason && row.reason !== row.state),
  };
  const columns = [
    has.place && ["place", "Place"],
    ["name", "Workload"],
    ["queue", "Queue"],
    ["requests", "Requests"],
    ["pods", "Pods"],
    ["since", { Waiting: "Waited", Running: "Ran", Finished: "Age" }[route.state]],
    has.reason && ["reason", "Reason"],
  ].filter(Boolean);
  return h(
    has.reason ? "table.reasoned" : "table",
    { "aria-labelledby": "workloads-title" },
    h(
      "thead",
      {},
      h(
        "tr",
        {},
        columns.map(([name, label]) => h(`th.${name}`, { scope: "col" }, label)),
      ),
    ),
    h(
      "tbody",
      {},
      rows.map((row) => tableRow(row, has, now)),
    ),
  );
}

function tableRow(row, has, now) {
  const { workload, queue, state, place, requests, pods, placed, reason, message } = row;
  const since = state === "Finished" ? row.created : row.since;
  const key = keyOf(workload);
  const opener = { href: link({ workload: key, node: "" }), title: workload.name, tabindex: -1 };
  const name = [h("a.clip", opener, workload.name), clipped(`${workload.namespace} · ${workload.kind}`, ".muted")];
  return h(
    "tr",
    { "data-key": key, "aria-current": key === route.workload ? "true" : null },
    has.place && h("td.place.muted", { "data-key": "place" }, place && number(place)),
    h("td.name", {}, h("span.labelled", {}, name)),
    h("td.queue", {}, queue && queueLabel(queue)),
    h("td.requests.muted", {}, clipped(quantities(requests))),
    h("td.pods.muted", {}, placed && placed < pods ? `${number(placed)}/${number(pods)}` : number(pods)),
    h("td.since.muted", { title: since }, duration(now - Date.parse(since))),
    has.reason && h("td.reason", {}, h("span.labelled", {}, reason && badge(reason), clipped(message, ".muted"))),
  );
}

list.addEventListener("click", ({ target }) => {
  const opener = target.closest("tbody tr")?.querySelector("a");
  if (!opener || target.closest("a") || !getSelection().isCollapsed) return;
  opener.focus();
  opener.click();
});

byId("workload-count").addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  most += Math.min(most, 5 * STEP);
  go({}, { replace: true });
});

byId("search").addEventListener("keydown", (event) => {
  if (event.key !== "ArrowDown") return;
  event.preventDefault();
  list.querySelector("tbody a")?.focus();
});

bindText(byId("search"), "search");
byId("queue-filter").addEventListener("change", ({ target }) => go({ queue: target.value }));
