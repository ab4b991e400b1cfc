// Paints the tiles that are in view.

import { colourOf, palette } from "./colours.js";
import { printable } from "./dom.js";
import { MOST_DEVICES } from "./map-layout.js";

const DIMMED = 0.16;
const ROUNDED_FROM = 8;

/** `lit` is the set of queues to stand out, or null for all. */
export function paint(canvas, { tiles, size }, { top, width, height }, lit) {
  const scale = devicePixelRatio;
  Object.assign(canvas, { width: Math.round(width * scale), height: Math.round(height * scale) });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = canvas.getContext("2d");
  pen.setTransform(scale, 0, 0, scale, 0, -Math.round(top * scale));
  pen.font = `500 ${size.cell > 11 ? 11.5 : 10.5}px ${getComputedStyle(canvas).fontFamily}`;
  pen.textBaseline = "top";
  const brush = { pen, size, lit, colour: palette() };
  for (const tile of tiles) {
    if (tile.y + tile.height < top || tile.y > top + height) continue;
    if (size.label) paintCard(brush, tile);
    if (!tile.node.gpus) paintCores(brush, tile);
    else if (size.cell < ROUNDED_FROM) paintSmallDevices(brush, tile);
    else paintDevices(brush, tile);
    paintMarks(brush, tile);
  }
}

function paintCard({ pen, size, colour }, { node, x, y, width, height }) {
  pen.beginPath();
  pen.roundRect(x + 0.5, y + 0.5, width - 1, height - 1, 6);
  pen.strokeStyle = colour("--line");
  pen.stroke();
  pen.fillStyle = colour(node.cordoned ? "--faint" : "--muted");
  const room = width - 2 * size.pad - (node.held ? 10 : 0);
  pen.fillText(fitted(pen, printable(node.name), room), x + size.pad, y + size.pad, room);
}

/** Names differ at their ends, so it is the start that goes. */
function fitted(pen, text, room) {
  if (pen.measureText(text).width <= room) return text;
  const kept = [...text].slice(-40);
  while (kept.length && pen.measureText(`…${kept.join("")}`).width > room) kept.shift();
  return `…${kept.join("")}`;
}

function paintDevices(brush, { node, x, y, columns }) {
  const { cell, seam, pad, label } = brush.size;
  const devices = Array.from({ length: Math.min(node.gpus, MOST_DEVICES) }, () => []);
  for (const { queue, devices: parts } of node.tenants)
    for (const [index, part] of parts) devices[index]?.push([queue, part]);
  devices.forEach((parts, index) => {
    const left = x + pad + (index % columns) * (cell + seam);
    const top = y + pad + label + Math.floor(index / columns) * (cell + seam);
    paintBox(brush, [left, top, cell, cell], parts, (from, part) => [
      left,
      top + cell * (1 - from - part),
      cell,
      cell * part,
    ]);
  });
}

/** There can be 40,000 in view, so it sets each colour once a tenant, and clips nothing. */
function paintSmallDevices({ pen, size: { cell, seam }, lit, colour }, { node, x, y, columns }) {
  const filled = new Array(Math.min(node.gpus, MOST_DEVICES)).fill(0);
  const fill = (index, from, part) => {
    const top = y + Math.floor(index / columns) * (cell + seam);
    pen.fillRect(x + (index % columns) * (cell + seam), top + cell * (1 - from - part), cell, cell * part);
  };
  pen.fillStyle = colour("--free");
  filled.forEach((_, index) => fill(index, 0, 1));
  for (const { queue, devices } of node.tenants) {
    pen.globalAlpha = !lit || lit.has(queue) ? 1 : DIMMED;
    pen.fillStyle = colour(colourOf(queue));
    for (const [index, part] of devices) {
      if (index >= filled.length) continue;
      fill(index, filled[index], Math.min(part, 1 - filled[index]));
      filled[index] = Math.min(1, filled[index] + part);
    }
  }
  pen.globalAlpha = 1;
}

/** A node without GPUs is one bar, of its cores. */
function paintCores(brush, { node, x, y, width }) {
  const { cell, pad, label } = brush.size;
  const [left, top, length] = [x + pad, y + pad + label, width - 2 * pad];
  const parts = node.tenants.map(({ queue, requests }) => [
    queue,
    (requests.cpu ?? 0) / (node.allocatable.cpu || Infinity),
  ]);
  paintBox(brush, [left, top, length, cell], parts, (from, part) => [left + length * from, top, length * part, cell]);
}

function paintBox({ pen, size, lit, colour }, box, parts, slice) {
  // Clipping is slow, and small corners would not show.
  const rounded = size.cell >= ROUNDED_FROM;
  if (rounded) {
    pen.save();
    pen.beginPath();
    pen.roundRect(...box, size.cell / 5);
    pen.clip();
  }
  pen.fillStyle = colour("--free");
  pen.fillRect(...box);
  let from = 0;
  // One slice for a queue, since two that touch show a seam.
  for (const [queue, own] of Map.groupBy(parts, ([queue]) => queue)) {
    const part = Math.min(
      own.reduce((sum, [, each]) => sum + each, 0),
      1 - from,
    );
    pen.globalAlpha = !lit || lit.has(queue) ? 1 : DIMMED;
    pen.fillStyle = colour(colourOf(queue));
    pen.fillRect(...slice(from, part));
    from += part;
  }
  pen.globalAlpha = 1;
  if (rounded) pen.restore();
}

function paintMarks({ pen, size, colour }, { node, x, y, width, height }) {
  if (node.cordoned) {
    const [left, top, across, down] = [
      x + size.pad,
      y + size.pad + size.label,
      width - 2 * size.pad,
      height - 2 * size.pad - size.label,
    ];
    pen.save();
    pen.beginPath();
    pen.rect(left, top, across, down);
    pen.clip();
    pen.beginPath();
    for (let offset = -down; offset < across; offset += 5) {
      pen.moveTo(left + offset, top + down);
      pen.lineTo(left + offset + down, top);
    }
    pen.strokeStyle = colour("--faint");
    pen.stroke();
    pen.restore();
  }
  if (node.reservations.length) {
    pen.beginPath();
    if (size.label) pen.roundRect(x + 0.5, y + 0.5, width - 1, height - 1, 6);
    else pen.rect(x - 0.5, y - 0.5, width + 1, height + 1);
    pen.strokeStyle = colour("--waiting");
    pen.setLineDash([3, 2]);
    pen.stroke();
    pen.setLineDash([]);
  }
  if (node.held) {
    pen.beginPath();
    if (size.label) pen.arc(x + width - size.pad - 3, y + size.pad + 5, 2.75, 0, 2 * Math.PI);
    else pen.arc(x + width - 1, y + 1, Math.min(2.75, size.cell / 2), 0, 2 * Math.PI);
    pen.fillStyle = colour("--surface");
    pen.fill();
    pen.strokeStyle = colour("--text");
    pen.stroke();
  }
}
