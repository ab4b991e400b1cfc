// The map of nodes. One canvas of the size of the viewport stays in view, however many nodes there are.
// To assistive technology it is a list box whose only option is the node under the keyboard's cursor.

import { byId, clipped, h, show } from "./dom.js";
import { layOut, tileAt, tileBelow } from "./map-layout.js";
import { paint } from "./map-paint.js";
import { nodeSummary, nodeTip } from "./node.js";
import { go, route } from "./route.js";

const [map, extent, canvas, tip] = ["map", "map-extent", "map-canvas", "tip"].map(byId);

let groups = [];
let lit = null;
let layout = layOut([], 0, 0);
// By name, so that it stays on its node when the nodes change.
let cursor = null;
let pointer = null;

const tileOf = (name) => layout.tiles.find((tile) => tile.node.name === name);
const cursorTile = () => tileOf(cursor) ?? tileOf(route.node) ?? layout.tiles[0];

export function showMap(newGroups, newLit) {
  [groups, lit] = [newGroups, newLit];
  arrange();
}

function arrange() {
  layout = layOut(groups, map.clientWidth, map.clientHeight);
  extent.style.height = `${layout.height}px`;
  const heading = ({ group, y }) =>
    h("div", { style: { top: `${y}px` } }, clipped(group.title), h("span.muted", {}, group.detail));
  show(byId("map-groups"), layout.headings.map(heading));
  repaint();
}

function repaint() {
  const height = Math.min(map.clientHeight, layout.height);
  paint(canvas, layout, { top: map.scrollTop, width: map.clientWidth, height }, lit);
  showMarks();
}

export function showMarks() {
  if (!map.clientWidth) pointer = null;
  const [current, selected, hovered] = [cursorTile(), tileOf(route.node), pointer && tileUnder(pointer)];
  const ring = (name, { x, y, width, height }, attributes) => {
    const style = { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px` };
    return h(`div.${name}`, { "data-key": name, style, ...attributes });
  };
  const index = layout.tiles.indexOf(current);
  // A screen reader speaks when the active descendant's id changes.
  const option = current && {
    id: `map-node-${index}`,
    role: "option",
    "aria-label": nodeSummary(current.node),
    "aria-selected": current === selected,
    "aria-posinset": index + 1,
    "aria-setsize": layout.tiles.length,
  };
  show(
    byId("map-marks"),
    hovered && ring("hovered", hovered),
    selected && ring("selected", selected),
    current && ring("cursor", current, option),
  );
  map.setAttribute("aria-activedescendant", option?.id ?? "");
  map.classList.toggle("pointing", Boolean(hovered));
  showTip(hovered || (map.matches(":focus-visible") && current));
}

function tileUnder({ clientX, clientY }) {
  const { left, top } = extent.getBoundingClientRect();
  return tileAt(layout, clientX - left, clientY - top);
}

function showTip(tile) {
  tip.hidden = !tile;
  if (!tile) return;
  show(tip, nodeTip(tile.node));
  const { left, top } = extent.getBoundingClientRect();
  const below = top + tile.y + tile.height + 8;
  tip.style.left = `${Math.max(8, Math.min(left + tile.x, innerWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${below + tip.offsetHeight < innerHeight ? below : top + tile.y - tip.offsetHeight - 8}px`;
}

function open(tile) {
  cursor = tile.node.name;
  go({ node: cursor, workload: "" });
}

map.addEventListener("keydown", (event) => {
  const from = cursorTile();
  const beside = (step) => layout.tiles[layout.tiles.indexOf(from) + step] ?? from;
  const move = {
    ArrowLeft: () => beside(-1),
    ArrowRight: () => beside(1),
    ArrowUp: () => tileBelow(layout, from, -1),
    ArrowDown: () => tileBelow(layout, from, 1),
    PageUp: () => tileBelow(layout, from, -10),
    PageDown: () => tileBelow(layout, from, 10),
    Home: () => layout.tiles[0],
    End: () => layout.tiles.at(-1),
  }[event.key];
  if (!from || event.altKey || !(move || event.key === "Enter" || event.key === " ")) return;
  event.preventDefault();
  if (!move) return open(from);
  [cursor, pointer] = [move().node.name, null];
  showMarks();
  map.querySelector(".cursor").scrollIntoView({ block: "nearest" });
});

map.addEventListener("click", (event) => {
  const tile = tileUnder(event);
  pointer = null;
  if (tile) open(tile);
});

for (const type of ["pointermove", "pointerleave"]) {
  map.addEventListener(type, (event) => {
    pointer = type === "pointermove" ? event : null;
    showMarks();
  });
}
for (const type of ["focus", "blur"]) map.addEventListener(type, showMarks);
map.addEventListener("scroll", repaint);
addEventListener("themechange", repaint);
new ResizeObserver(arrange).observe(map);
