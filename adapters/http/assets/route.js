// All that decides what is shown. It is kept in the URL's hash, so that a link shows the same to somebody else.

export const VIEWS = ["overview", "queues", "nodes", "workloads", "usage"];
export const STATES = ["Waiting", "Running", "Finished"];
export const USAGE_KEYS = ["queue", "user", "namespace", "pool", "model"];
export const PERIODS = new Map([
  ["7d", "Last 7 days"],
  ["30d", "Last 30 days"],
  ["90d", "Last 90 days"],
  ["month", "This month"],
  ["last-month", "Last month"],
]);

const DEFAULTS = {
  view: "overview",
  at: "",
  // Where a cluster has many namespaces, a user without rights in all must name one.
  namespace: "",
  resource: "",
  queue: "",
  state: "Waiting",
  search: "",
  // The node whose workloads are listed.
  on: "",
  match: "",
  group: "model",
  // What the usage chart is stacked by, and for how long.
  by: "queue",
  period: "30d",
  // What the panel shows: KIND/NAMESPACE/NAME, or a node.
  workload: "",
  node: "",
};
const VALID = {
  view: (value) => VIEWS.includes(value),
  state: (value) => STATES.includes(value),
  group: (value) => value === "none",
  by: (value) => USAGE_KEYS.includes(value),
  period: (value) => PERIODS.has(value),
  at: (value) => !Number.isNaN(Date.parse(value)),
  workload: (value) => /^[^/]+\/[^/]+\/./s.test(value),
};

export const route = read();

function read() {
  const given = new URLSearchParams(location.hash.slice(1));
  const valueOf = (key) => (given.has(key) && (VALID[key]?.(given.get(key)) ?? true) ? given.get(key) : DEFAULTS[key]);
  return Object.fromEntries(Object.keys(DEFAULTS).map((key) => [key, valueOf(key)]));
}

export function link(changes) {
  const chosen = Object.entries({ ...route, ...changes }).filter(([key, value]) => value !== DEFAULTS[key]);
  return `#${new URLSearchParams(chosen)}`.replaceAll("%2F", "/").replaceAll("%3A", ":");
}

/** Typing and dragging replace the entry in the browser's history, where other steps add one. */
export function go(changes, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", link(changes));
  changed();
}

function changed() {
  Object.assign(route, read());
  dispatchEvent(new Event("routechange"));
}

addEventListener("hashchange", changed);

export const keyOf = ({ kind, namespace, name }) => `${kind}/${namespace}/${name}`;

export function refOf(key) {
  const [kind, namespace, ...name] = key.split("/");
  return { kind, namespace, name: name.join("/") };
}

/** Makes a text field and a key of the route follow each other. */
export function bindText(input, key) {
  let typing = null;
  input.addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(() => {
      typing = null;
      go({ [key]: input.value }, { replace: true });
    }, 150);
  });
  addEventListener("routechange", () => {
    if (typing === null && input.value !== route[key]) input.value = route[key];
  });
  input.value = route[key];
}
