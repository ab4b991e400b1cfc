// One way through: the route decides the questions, feeds keep their answers fresh, and any change redraws the views.

import { ask, askAll } from "./api.js";
import { reserveColours } from "./colours.js";
import { byId } from "./dom.js";
import { Feed } from "./feed.js";
import { showFigures } from "./figures.js";
import "./keys.js";
import { showNodes } from "./nodes.js";
import { showPanel } from "./panel.js";
import { showQueues } from "./queues.js";
import { refOf, route } from "./route.js";
import { onNewToken, showShell, showSignIn } from "./shell.js";
import { showSlider } from "./slider.js";
import { Stream } from "./stream.js";
import { showUsage, usageQuestion } from "./usage.js";
import { showWorkloads, workloadsQuestion } from "./workloads.js";

// The present moves on without events too, and only the overview says what it is.
const CLOCK_MS = 5000;
// Hours grow with time and not with events, and a day's bar grows slowly.
const TOTALS_MS = 60_000;

const feed = (resource, how) => new Feed((question, signal) => how(resource, question, signal), update);
const feeds = {
  overview: feed("overview", ask),
  queues: feed("queues", askAll),
  history: feed("history", askAll),
  explanation: feed("explanation", ask),
  workloads: feed("workloads", askAll),
  nodes: feed("nodes", askAll),
  totals: feed("totals", ask),
};
const stream = new Stream({ onNews, onChange: () => queueMicrotask(draw) });
// The namespace that the stream was opened for, or null.
let following = null;
let explained = "";

const visible = (view) => route.view === view || route.view === "overview";
const refusal = () => Object.values(feeds).find(({ error }) => error?.status === 401)?.error;

function onNews(cursor) {
  if (!route.at) for (const each of Object.values(feeds)) if (each !== feeds.totals) each.touch(cursor);
}

function questions() {
  const common = { at: route.at, namespace: route.namespace };
  const workload = route.workload ? { ...common, ...refOf(route.workload) } : null;
  const present = route.at || feeds.overview.answer?.now;
  const usage = route.view === "usage" && present && usageQuestion(Date.parse(present));
  return {
    overview: common,
    queues: common,
    history: workload,
    explanation: workload,
    workloads: visible("workloads") ? { ...common, ...workloadsQuestion() } : null,
    nodes: visible("nodes") || route.node ? common : null,
    totals: usage ? { namespace: route.namespace, ...usage } : null,
  };
}

function update() {
  if (explained !== route.workload) for (const each of [feeds.explanation, feeds.history]) each.forget();
  explained = route.workload;
  const active = !document.hidden && !refusal();
  const wanted = questions();
  for (const name in feeds) feeds[name].want(active ? wanted[name] : null);
  if (!active) stream.stop();
  else if (following !== route.namespace) stream.start(route.namespace);
  following = active ? route.namespace : null;
  draw();
}

function draw() {
  const overview = feeds.overview.answer;
  const queues = feeds.queues.answer?.items ?? [];
  // Each answer knows a moment, and the latest of them is the nearest to the present.
  const times = [overview?.now, ...Object.values(feeds).map(({ answer }) => answer?.asOf?.time)].filter(Boolean);
  const now = route.at ? Date.parse(route.at) : Math.max(...times.map(Date.parse));
  const asked = Object.entries(questions())
    .filter(([, question]) => question)
    .map(([name]) => feeds[name]);
  const trouble = feeds.overview.error ?? asked.find(({ answer, error }) => answer && error)?.error;

  reserveColours(queues);
  showSignIn(refusal());
  showShell({ connection: refusal() ? "Signed out" : stream.state, namespaces: overview?.namespaces, trouble });
  showSlider(overview);
  showFigures(feeds.overview);
  showPanel(feeds, now);
  if (visible("queues")) showQueues(feeds.queues, overview?.capacity ?? {});
  if (visible("nodes")) showNodes(feeds.nodes, queues);
  if (visible("workloads")) showWorkloads(feeds.workloads, queues, now);
  if (route.view === "usage") showUsage(feeds.totals);
  const cards = { figures: "overview", queues: "queues", nodes: "nodes", workloads: "workloads", panel: "explanation" };
  for (const id in cards) byId(id).ariaBusy = feeds[cards[id]].loading;
  byId("usage").ariaBusy = feeds.totals.loading;
}

onNewToken(() => {
  following = null;
  for (const each of Object.values(feeds)) {
    each.want(null);
    each.forget();
  }
  update();
});
addEventListener("routechange", update);
document.addEventListener("visibilitychange", update);
setInterval(() => feeds.overview.touch(), CLOCK_MS);
setInterval(() => feeds.totals.touch(), TOTALS_MS);
update();
