// Shortcuts that work anywhere but in a text field.

import { byId } from "./dom.js";
import { VIEWS, go, route } from "./route.js";
import { goLive, stepTime } from "./slider.js";

const shortcuts = byId("shortcuts");

const ACTIONS = {
  ...Object.fromEntries(VIEWS.map((view, index) => [index + 1, () => go({ view })])),
  "/": search,
  "?": () => shortcuts.showModal(),
  "[": () => stepTime(-1),
  "]": () => stepTime(1),
  l: goLive,
  t: () => byId("theme").click(),
  escape: stepOut,
};

function search() {
  if (["queues", "usage"].includes(route.view)) go({ view: "workloads" });
  const field = byId(route.view === "nodes" ? "node-filter" : "search");
  field.focus();
  field.select();
}

function stepOut() {
  if (route.workload || route.node) go({ workload: "", node: "" });
  else if (route.queue || route.on || route.search || route.match) go({ queue: "", on: "", search: "", match: "" });
}

addEventListener("keydown", (event) => {
  const action = ACTIONS[event.key?.toLowerCase()];
  const field = event.target.closest?.("input:not([type=range]), select");
  // Many keyboards need AltGr for the brackets.
  const chord = (event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph");
  if (!action || chord || shortcuts.open) return;
  if (field) {
    if (action === stepOut && !field.value) field.blur();
    return;
  }
  event.preventDefault();
  action();
});

byId("help").addEventListener("click", ACTIONS["?"]);
byId("close-shortcuts").addEventListener("click", () => shortcuts.close());
