// Where each node's tile lies. Tiles are as large as lets them all be seen at once; the smallest ones scroll.

export const MOST_DEVICES = 64;
// A small cluster in a low window is better scrolled than shrunk.
const FEW_NODES = 150;
const SMALLEST_FOR_FEW = 8;
const MARGIN = 16;
const HEADING = 26;
const BETWEEN_GROUPS = 8;

// `cell` is a device's side and `seam` the gap between two; `gap` is that between tiles.
const SIZES = [
  { cell: 20, seam: 3, pad: 10, label: 20, gap: 10 },
  { cell: 15, seam: 2, pad: 8, label: 18, gap: 8 },
  { cell: 11, seam: 2, pad: 6, label: 16, gap: 6 },
  { cell: 9, seam: 1, pad: 5, label: 15, gap: 5 },
  { cell: 17, seam: 2, pad: 0, label: 0, gap: 10 },
  { cell: 14, seam: 2, pad: 0, label: 0, gap: 9 },
  { cell: 12, seam: 1, pad: 0, label: 0, gap: 7 },
  { cell: 10, seam: 1, pad: 0, label: 0, gap: 6 },
  { cell: 9, seam: 1, pad: 0, label: 0, gap: 6 },
  { cell: 8, seam: 1, pad: 0, label: 0, gap: 5 },
  { cell: 6, seam: 1, pad: 0, label: 0, gap: 4 },
  { cell: 4, seam: 1, pad: 0, label: 0, gap: 3 },
  { cell: 3, seam: 0, pad: 0, label: 0, gap: 2 },
];

/** Groups are `{title, nodes}`, and those without a title get no heading. */
export function layOut(groups, width, height) {
  const shapes = groups.map(({ nodes }) => nodes.reduce((most, node) => Math.max(most, node.gpus), 0));
  const few = groups.reduce((count, { nodes }) => count + nodes.length, 0) <= FEW_NODES;
  let size, blocks, bottom;
  for (size of SIZES) {
    bottom = MARGIN - BETWEEN_GROUPS - (groups[0]?.title ? 6 : 0);
    blocks = groups.map((group, index) => {
      const block = blockOf(group, Math.min(shapes[index], MOST_DEVICES), size, width - 2 * MARGIN);
      const top = bottom + BETWEEN_GROUPS + (group.title ? HEADING : 0);
      bottom = top + Math.ceil(group.nodes.length / block.perRow) * (block.height + size.gap) - size.gap;
      return { ...block, top };
    });
    if (bottom + MARGIN <= height || (few && size.cell <= SMALLEST_FOR_FEW)) break;
  }
  const tiles = groups.flatMap(({ nodes }, index) => {
    const { width, height, columns, perRow, top } = blocks[index];
    return nodes.map((node, place) => {
      const x = MARGIN + (place % perRow) * (width + size.gap);
      return { node, x, y: top + Math.floor(place / perRow) * (height + size.gap), width, height, columns };
    });
  });
  const headings = groups.map((group, index) => ({ group, y: blocks[index].top - HEADING }));
  return { size, tiles, headings: headings.filter(({ group }) => group.title), height: bottom + MARGIN };
}

function blockOf(group, devices, { cell, seam, pad, label, gap }, room) {
  const columns = label || devices > 16 ? 8 : 4;
  const rows = Math.max(1, Math.ceil(devices / columns));
  const width = columns * (cell + seam) - seam + 2 * pad;
  const height = rows * (cell + seam) - seam + 2 * pad + label;
  return { width, height, columns, perRow: Math.max(1, Math.floor((room + gap) / (width + gap))) };
}

export function tileAt({ tiles, size }, x, y) {
  const near = (at, start, length) => at >= start - size.gap / 2 && at < start + length + size.gap / 2;
  return tiles.find((tile) => near(y, tile.y, tile.height) && near(x, tile.x, tile.width));
}

/** The tile so many rows down from this one, or up if that is negative, or the furthest that there is. */
export function tileBelow({ tiles }, from, rows) {
  const tops = [...new Set(tiles.map((tile) => tile.y))];
  const top = tops[Math.max(0, Math.min(tops.length - 1, tops.indexOf(from.y) + rows))];
  const distance = (tile) => Math.abs(tile.x - from.x);
  return tiles.filter((tile) => tile.y === top).reduce((best, tile) => (distance(tile) < distance(best) ? tile : best));
}
