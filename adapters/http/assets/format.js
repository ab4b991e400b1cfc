// Numbers, amounts and times as people read them.

export const GPU = "nvidia.com/gpu";

const NAMES = new Map([
  [GPU, "GPUs"],
  ["cpu", "CPU"],
  ["memory", "Memory"],
  ["pods", "Pods"],
]);
const HOURS = new Map([
  [GPU, "GPU-hours"],
  ["cpu", "CPU-hours"],
  ["memory", "GiB-hours"],
]);
const BYTES = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const PERIODS = [
  ["d", 86400],
  ["h", 3600],
  ["m", 60],
  ["s", 1],
];

const precise = new Intl.NumberFormat("en", { maximumFractionDigits: 3 });
const rough = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const CLOCK = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const clock = new Intl.DateTimeFormat("en", CLOCK);
const calendar = new Intl.DateTimeFormat("en", { month: "short", day: "numeric", ...CLOCK });

export const number = (value) => (Math.abs(value) < 10 ? precise : rough).format(value);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (part, whole) => `${whole > 0 ? Math.max(0, Math.min(100, (100 * part) / whole)) : 0}%`;
// A name such as `lab/train` keeps its case.
export const sentence = (text) => text.replace(/^[a-z](?=[a-z]*(?:[ (,:]|$))/, (first) => first.toUpperCase());
export const resourceName = (resource) => NAMES.get(resource) ?? resource;
export const hoursName = (resource) => HOURS.get(resource) ?? `hours of ${resource}`;

/** GPUs, cores and memory come first. */
export function sortedResources(resources) {
  const all = new Set(resources);
  return [...new Set([...[...NAMES.keys()].filter((name) => all.has(name)), ...[...all].sort()])];
}

export function amount(resource, value) {
  if (!value || !/^(memory|ephemeral-storage|hugepages-.*)$/.test(resource)) return number(value);
  const power = Math.max(0, Math.min(BYTES.length - 1, Math.floor(Math.log2(Math.abs(value)) / 10)));
  const scaled = value / 1024 ** power;
  return `${rough.format(scaled < 100 ? scaled : Math.round(scaled))} ${BYTES[power]}`;
}

export function quantity(resource, value) {
  if (resource === GPU) return value <= 1 ? `${number(value)} GPU` : counted(value, "GPU");
  if (resource === "memory") return amount(resource, value);
  return `${amount(resource, value)} ${resourceName(resource)}`;
}

export function quantities(resources) {
  return sortedResources(Object.keys(resources))
    .map((name) => quantity(name, resources[name]))
    .join(" · ");
}

/** Its two largest units. */
export function duration(milliseconds) {
  const seconds = Math.max(0, Math.round(milliseconds / 1000));
  const index = PERIODS.findIndex(([, length]) => seconds >= length);
  if (index < 0 || index === PERIODS.length - 1) return `${seconds}s`;
  const [[unit, length], [smallUnit, smallLength]] = PERIODS.slice(index);
  const rest = Math.floor((seconds % length) / smallLength);
  return `${Math.floor(seconds / length)}${unit}${rest ? ` ${rest}${smallUnit}` : ""}`;
}

export const dateAndTime = (time) => calendar.format(time);

/** In the viewer's zone, with the date unless it is that of `now`. */
export function timeOfDay(time, now) {
  return (new Date(time).toDateString() === new Date(now).toDateString() ? clock : calendar).format(time);
}
