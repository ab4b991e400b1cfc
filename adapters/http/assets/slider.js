// The time slider. Its value is in seconds, and its right end is the live present.

import { byId, h, show } from "./dom.js";
import { dateAndTime, duration, percent } from "./format.js";
import { go, route } from "./route.js";

const STEPS = 100;
const SETTLE_MS = 120;

const slider = byId("slider");
let range = null;
let dragging = false;
let moving = null;

export function showSlider(overview) {
  if (overview) range = { oldest: Math.ceil(Date.parse(overview.oldest) / 1000), now: Date.parse(overview.now) };
  byId("live").setAttribute("aria-disabled", !route.at);
  show(byId("live"), route.at ? "Back to live" : "Live");
  // The ends stay where they are under a hand.
  if (!range || dragging || moving) return;
  Object.assign(slider, { min: range.oldest, max: Math.ceil(range.now / 1000) });
  slider.disabled = Number(slider.max) <= range.oldest;
  slider.value = route.at ? Date.parse(route.at) / 1000 : slider.max;
  show(byId("oldest"), dateAndTime(range.oldest * 1000));
  label(route.at);
}

function label(at) {
  const time = at ? Date.parse(at) : range.now;
  const age = at ? `${duration(range.now - time)} ago` : "now";
  show(byId("moment"), h("strong", {}, dateAndTime(time)), h("span.muted", {}, age));
  slider.setAttribute("aria-valuetext", at ? dateAndTime(time) : "Live");
  slider.style.setProperty("--filled", percent(slider.value - slider.min, slider.max - slider.min));
}

function moved() {
  const at = slider.value === slider.max ? "" : new Date(slider.value * 1000).toISOString().replace(".000", "");
  label(at);
  clearTimeout(moving);
  moving = setTimeout(() => {
    moving = null;
    go({ at }, { replace: Boolean(route.at) });
  }, SETTLE_MS);
}

/** Moves by hundredths of the log, since one second of a week would be no use. */
export function stepTime(steps) {
  if (slider.disabled) return;
  slider.value = Number(slider.value) + steps * Math.ceil((slider.max - slider.min) / STEPS);
  moved();
}

export function goLive() {
  clearTimeout(moving);
  moving = null;
  go({ at: "" }, { replace: !route.at });
}

slider.addEventListener("input", moved);
slider.addEventListener("keydown", (event) => {
  const steps = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1 }[event.key];
  // With Shift it moves by seconds, as it would by itself.
  if (!steps || event.shiftKey || event.altKey) return;
  event.preventDefault();
  stepTime(steps);
});
slider.addEventListener("pointerdown", () => (dragging = true));
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (dragging = false));
byId("live").addEventListener("click", goLive);
