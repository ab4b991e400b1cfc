// The side panel, for one workload or one node.

import { byId, clipped, h, show } from "./dom.js";
import { explanationOf } from "./explanation.js";
import { sentence } from "./format.js";
import { nodeBadges, nodeDetails } from "./node.js";
import { absence, badge, empty, section } from "./parts.js";
import { link, refOf, route } from "./route.js";
import { timelineOf } from "./timeline.js";

const panel = byId("panel");
let shown = "";
let opener = null;

export function showPanel(feeds, now) {
  const subject = route.workload || route.node;
  const hadFocus = panel.contains(document.activeElement);
  panel.hidden = !subject;
  if (subject !== shown) {
    if (subject && !hadFocus) opener = document.activeElement;
    if (subject) panel.focus();
    else if (hadFocus) opener?.focus();
    panel.scrollTop = 0;
    shown = subject;
  }
  if (route.workload) show(panel, workloadPanel(refOf(route.workload), feeds, now));
  else show(panel, route.node && nodePanel(route.node, feeds.nodes, now));
}

function heading(context, name, badges) {
  const close = h(
    "a.icon",
    { href: link({ workload: "", node: "" }), "aria-label": "Close", title: "Close (Esc)" },
    "×",
  );
  return h(
    "header",
    {},
    h("div.line", {}, clipped(context, ".muted"), close),
    h("h2", { id: "panel-title", title: name }, name),
    h("div.labelled", {}, badges),
  );
}

function workloadPanel({ kind, namespace, name }, { explanation, history }, now) {
  const { answer } = explanation;
  const badges = answer && [
    badge(answer.state, answer.state),
    answer.reason && answer.reason !== answer.state && badge(answer.reason),
  ];
  // One fault need not be told twice.
  const failed = !answer && explanation.error && !history.answer;
  return [
    heading(`${sentence(kind)} in ${namespace}`, name, badges),
    answer ? explanationOf(answer, now) : absence(explanation),
    !failed && section("Timeline", history.answer ? timelineOf(history.answer, now) : absence(history)),
  ];
}

function nodePanel(name, feed, now) {
  const node = feed.answer?.items.find((each) => each.name === name);
  const context = node?.gpuModel ? `Node with ${node.gpuModel}` : "Node";
  if (node) return [heading(context, name, nodeBadges(node)), nodeDetails(node, now)];
  return [
    heading("Node", name),
    feed.answer ? empty("Not found", "The cluster has no such node at this time.") : absence(feed),
  ];
}
