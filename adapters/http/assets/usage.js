// Hours by UTC day, as stacked bars and as a table.

import { colourOf } from "./colours.js";
import { byId, clipped, h, show, showOptions } from "./dom.js";
import { GPU, duration, hoursName, number, percent, sentence, sortedResources } from "./format.js";
import { absence, empty } from "./parts.js";
import { PERIODS, USAGE_KEYS, go, route } from "./route.js";

const DAY = 86_400_000;
const MOST_SERIES = 10;
const MOST_GAPS = 3;
const MOST_LABELS = 5;

const UTC = { month: "short", day: "numeric", timeZone: "UTC" };
const date = new Intl.DateTimeFormat("en", UTC);
const moment = new Intl.DateTimeFormat("en", { ...UTC, hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
const tenths = new Intl.NumberFormat("en", { minimumFractionDigits: 1, maximumFractionDigits: 1 });

const dayOf = (time) => Math.floor(time / DAY) * DAY;
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const periodOf = ({ since, until }) => [since, until].map(Date.parse);
const swatch = ({ colour }) => h("i.swatch", { style: { "--colour": `var(${colour})` } });

let drawn = [];

/** It stays the same all day, so that the feed does not ask again as the clock moves. */
export function usageQuestion(now) {
  const first = (back) => Date.UTC(new Date(now).getUTCFullYear(), new Date(now).getUTCMonth() - back);
  const lastMonth = route.period === "last-month";
  const days = parseInt(route.period);
  const since = days ? dayOf(now) - (days - 1) * DAY : first(lastMonth ? 1 : 0);
  const until = lastMonth ? new Date(first(0)).toISOString() : route.at;
  return { by: `day,${route.by}`, since: new Date(since).toISOString(), until };
}

export function showUsage(feed) {
  const { answer } = feed;
  const resources = sortedResources([...Object.keys(answer?.total.hours ?? {}), route.resource].filter(Boolean));
  const resource = route.resource || resources[0] || GPU;
  const named = (names, label) => names.map((name) => [name, label(name)]);
  showOptions(byId("usage-resource"), named(resources.length ? resources : [GPU], hoursName), resource);
  showOptions(
    byId("usage-by"),
    named(USAGE_KEYS, (key) => `By ${key === "model" ? "GPU model" : key}`),
    route.by,
  );
  showOptions(byId("usage-period"), [...PERIODS], route.period);

  // An answer can have many thousands of rows, and any feed's news redraws the page.
  const inputs = [answer, feed.error, feed.loading, resource, colourOf(answer?.items.at(-1)?.queue)];
  if (inputs.every((input, index) => input === drawn[index])) return;
  drawn = inputs;
  show(byId("usage-total"), answer && `${number(answer.total.hours[resource] ?? 0)} ${hoursName(resource)}`);
  show(byId("usage-report"), answer ? report(answer, resource) : absence(feed));
}

function report(answer, resource) {
  const [since, until] = periodOf(answer);
  const gaps = answer.lacks.map(periodOf);
  const days = [];
  for (let day = dayOf(since); day < until; day += DAY) {
    const lacking = gaps.some(([from, to]) => from < day + DAY && day < to);
    days.push({ key: new Date(day).toISOString().slice(0, 10), label: date.format(day), lacking });
  }
  const series = seriesOf(answer, resource);
  for (const day of days) day.hours = series.map(({ byDay }) => byDay.get(day.key) ?? 0);
  const title = `${sentence(hoursName(resource))} by UTC day and ${answer.by[1]}`;
  if (!series.length) return [lacks(answer), empty("No usage", `No ${hoursName(resource)} are recorded in this period.`)];
  return [lacks(answer), chart(days, series, title), legend(series, gaps.length > 0), table(days, series, title)];
}

/** The largest come first, and the smallest are taken together. */
function seriesOf({ items, by: [, key] }, resource) {
  const rows = items.filter((row) => !row.subtotal && Object.hasOwn(row.hours, resource));
  const one = (name, own, colour) => {
    const days = [...Map.groupBy(own, (row) => row.day)];
    const byDay = new Map(days.map(([day, each]) => [day, sum(each.map((row) => row.hours[resource]))]));
    return { name, rows: own, colour, byDay, total: sum([...byDay.values()]) };
  };
  const all = [...Map.groupBy(rows, (row) => row[key])].map(([name, own]) => one(name, own));
  all.sort((a, b) => b.total - a.total);
  const rest = all.length > MOST_SERIES ? all.splice(MOST_SERIES - 1) : [];
  const series = all.map((each, index) => ({
    ...each,
    name: each.name || `No ${key}`,
    colour: key === "queue" ? colourOf(each.name) : `--queue-${index}`,
  }));
  const others = rest.flatMap((each) => each.rows);
  return rest.length ? [...series, one(`${number(rest.length)} more`, others, "--branch")] : series;
}

function lacks({ missing, lacks }) {
  const when = lacks.slice(0, MOST_GAPS).map((gap) => periodOf(gap).map(moment.format).join(" to "));
  if (lacks.length > MOST_GAPS) when.push(`and ${number(lacks.length - MOST_GAPS)} more`);
  const text = `The totals may be too low for ${duration(missing * 1000)}, which was not watched or is not kept`;
  return missing > 0 && h("p.lacks", { role: "note" }, `${text}: ${when.join("; ")} (UTC).`);
}

function chart(days, series, title) {
  const highest = Math.max(...days.map((day) => sum(day.hours)));
  const power = 10 ** Math.floor(Math.log10(highest / 5));
  const step = power * [1, 2, 5, 10].find((each) => each * power * 5 >= highest);
  const steps = Math.ceil(highest / step);
  const line = (_, index) => h("div", { style: { bottom: percent(index, steps) } }, h("span", {}, number(index * step)));
  const every = Math.ceil(days.length / MOST_LABELS);
  const column = ({ key, label, hours, lacking }, index) => {
    const part = ({ name, colour }, at) => {
      const style = { "--colour": `var(${colour})`, height: percent(hours[at], steps * step) };
      return hours[at] > 0 && h("i", { style, title: `${label}, ${name}: ${number(hours[at])}` });
    };
    const named = (days.length - 1 - index) % every === 0;
    return h(lacking ? "div.lacking" : "div", { "data-key": key }, series.map(part), named && h("span", {}, label));
  };
  return h(
    "div.chart",
    { "data-key": "chart", role: "img", "aria-label": `${title}. The table has the figures.` },
    h("div.rules", {}, Array.from({ length: steps + 1 }, line)),
    h("div.days", {}, days.map(column)),
  );
}

function legend(series, lacking) {
  return h(
    "div.series",
    { "data-key": "legend", "aria-hidden": true },
    series.map((each) => h("span.labelled", {}, swatch(each), clipped(each.name))),
    lacking && h("span.labelled", {}, h("i.swatch.lacking"), "Incomplete"),
  );
}

function table(days, series, title) {
  const cell = (hours) => h(hours ? "td" : "td.faint", {}, tenths.format(hours));
  const row = (key, label, hours) =>
    h("tr", { "data-key": key }, h("th", { scope: "row" }, label), [sum(hours), ...hours].map(cell));
  const heads = ["Day", "Total", ...series.map(({ name }) => name)];
  const totals = series.map(({ total }) => total);
  const known = days.filter(({ hours, lacking }) => !lacking || sum(hours) > 0).reverse();
  return h(
    "div.hours",
    { "data-key": "table", role: "region", "aria-label": title, tabindex: 0 },
    h(
      "table",
      { "aria-label": title, style: { "--columns": heads.length } },
      h(
        "thead",
        {},
        h(
          "tr",
          {},
          heads.map((name) => h("th", { scope: "col" }, clipped(name))),
        ),
      ),
      h(
        "tbody",
        {},
        row("all", "Whole period", totals),
        known.map(({ key, label, hours, lacking }) => row(key, lacking ? `${label}, incomplete` : label, hours)),
      ),
    ),
  );
}

for (const key of ["resource", "by", "period"]) {
  byId(`usage-${key}`).addEventListener("change", ({ target }) => go({ [key]: target.value }));
}
