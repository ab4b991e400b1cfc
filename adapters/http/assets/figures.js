// The headline figures.

import { byId, h, show } from "./dom.js";
import { GPU, amount, number, resourceName } from "./format.js";
import { meter } from "./parts.js";

export function showFigures({ answer }) {
  const figure = (label, ...value) => h("div", {}, h("dt", {}, label), h("dd", {}, answer ? value : h("b", {}, "–")));
  const count = (label, value, unit) => figure(label, h("b", {}, number(value ?? 0)), h("span.muted", {}, unit));
  const allocation = (resource) => {
    const [used, capacity] = [answer?.used[resource] ?? 0, answer?.capacity[resource] ?? 0];
    if (!capacity) return figure(resourceName(resource), h("b", {}, "–"), h("span.muted", {}, "none"));
    return figure(
      resourceName(resource),
      h("b", {}, `${Math.round((100 * used) / capacity)}%`),
      h("span.muted", {}, `${amount(resource, used)} of ${amount(resource, capacity)}`),
      meter(used, capacity),
    );
  };
  const workloads = (value) => (value === 1 ? "workload" : "workloads");
  show(
    byId("figures"),
    count("Waiting", answer?.waiting, workloads(answer?.waiting)),
    count("Running", answer?.running, workloads(answer?.running)),
    count("Nodes", answer?.nodes),
    [GPU, "cpu", "memory"].map(allocation),
  );
}
