// What is said of one node: aloud, under the pointer, and in the panel.

import { clipped, h } from "./dom.js";
import {
  GPU,
  amount,
  counted,
  dateAndTime,
  duration,
  number,
  quantities,
  quantity,
  resourceName,
  sortedResources,
} from "./format.js";
import { badge, meter, queueLabel, queueName, section, workloadLink } from "./parts.js";
import { link } from "./route.js";

const MOST_IN_TIP = 8;

const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const gpusOf = (tenant) => sum(tenant.devices.map(([, part]) => part));
export const gpusUsed = (node) => sum(node.tenants.map(gpusOf));

function usage(node) {
  if (node.gpus) return `${number(gpusUsed(node))} of ${counted(node.gpus, "GPU")}`;
  return `${number(node.used.cpu ?? 0)} of ${counted(node.allocatable.cpu ?? 0, "core")}`;
}

export const purposeOf = ({ queues }) => (queues.length ? `For ${queues.join(", ")}` : "Maintenance");

export const nodeBadges = (node) => [
  node.cordoned && badge("Cordoned"),
  node.held && badge("Held", "Waiting"),
  node.reservations.length > 0 && badge("Reserved", "Waiting"),
];

export function nodeSummary(node) {
  const queues = new Set(node.tenants.map((tenant) => queueName(tenant.queue)));
  const marks = [node.cordoned && "cordoned", node.held && "held", node.reservations.length && "reserved"];
  return [node.name, usage(node), ...marks, ...queues].filter(Boolean).join(", ");
}

export function nodeTip(node) {
  const queues = [...Map.groupBy(node.tenants, (tenant) => tenant.queue)];
  const line = ([queue, tenants]) => {
    const [gpus, cores] = [sum(tenants.map(gpusOf)), sum(tenants.map((tenant) => tenant.requests.cpu ?? 0))];
    return h(
      "div.line",
      {},
      queueLabel(queue),
      h("span.muted", {}, gpus ? quantity(GPU, gpus) : quantity("cpu", cores)),
    );
  };
  return [
    h("div.line", {}, h("strong.clip", {}, node.name), nodeBadges(node)),
    h("div.line.muted", {}, clipped(node.gpuModel || (node.gpus ? "GPUs" : "No GPUs")), h("span", {}, usage(node))),
    queues.slice(0, MOST_IN_TIP).map(line),
    queues.length > MOST_IN_TIP && h("div.muted", {}, `and ${queues.length - MOST_IN_TIP} more`),
  ];
}

export function nodeDetails(node, now) {
  const allocation = (resource) => {
    const used = resource === GPU ? Math.max(gpusUsed(node), node.used[GPU] ?? 0) : (node.used[resource] ?? 0);
    const figures = `${amount(resource, used)} of ${amount(resource, node.allocatable[resource])}`;
    const line = h("div.line", {}, clipped(resourceName(resource)), h("span.muted", {}, figures));
    return h("li", {}, line, meter(used, node.allocatable[resource]));
  };
  const reservations = node.reservations.map((each) => reservationItem(each, now));
  const everyWorkload = link({ view: "workloads", state: "Running", on: node.name, queue: "", search: "" });
  return [
    node.held && h("p.lead", {}, "Some of its room is kept for a workload that waits."),
    reservations.length > 0 && section("Reservations", h("ul.boxes", {}, reservations)),
    section("Allocated", h("ul.meters", {}, sortedResources(Object.keys(node.allocatable)).map(allocation))),
    section(
      "Workloads",
      node.tenants.length
        ? [
            h("ul.boxes", {}, node.tenants.map(tenantItem)),
            h("p", {}, h("a", { href: everyWorkload }, "Show in the list")),
          ]
        : h("p.muted", {}, "Nothing runs here."),
    ),
  ];
}

function reservationItem(reservation, now) {
  const [start, end] = [reservation.start, reservation.end].map(Date.parse);
  const when = now < start ? `In ${duration(start - now)}` : now < end ? "Now" : "Ended";
  return h(
    "li",
    { "data-key": reservation.name },
    h("div.line", {}, clipped(reservation.name), badge(when, when === "Now" ? "Waiting" : "")),
    h("p.muted", {}, `${purposeOf(reservation)} · ${dateAndTime(start)} to ${dateAndTime(end)}`),
  );
}

function tenantItem({ queue, workload, pods, requests, devices }) {
  const name = workload ? workloadLink(workload) : h("span.muted", {}, queue ? "In another namespace" : "Other pods");
  const device = ([index, part]) => (part < 1 ? `${index} (${Math.round(100 * part)}%)` : index);
  return h(
    "li",
    { "data-key": JSON.stringify(workload) },
    h("div.line", {}, name, queueLabel(queue)),
    h("p.muted", {}, [counted(pods, "pod"), quantities(requests)].filter(Boolean).join(" · ")),
    devices.length > 0 &&
      h("p.muted", {}, `${devices.length > 1 ? "Devices" : "Device"} ${devices.map(device).join(", ")}`),
  );
}
