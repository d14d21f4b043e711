// Many blocks as a dense map, a pixel or a small square each.
import { clamp } from "./dom.js";
import { STATUSES } from "./rows.js";

export const GLYPHS = { free: "○", held: "●", cached: "◆", "in flight": "⇄" };
const HEIGHT = 128;
const RARITY = Uint8Array.of(0, 2, 1, 3); // its own inverse

/** How `count` blocks fill a map: cells of `size` pixels, each standing for `per` blocks. */
export function geometry(width, count) {
  const size = clamp(Math.floor(Math.sqrt((width * HEIGHT) / count)), 1, 16);
  const columns = Math.max(1, Math.floor(width / size));
  const per = size > 1 ? 1 : Math.ceil(count / (columns * HEIGHT * 1.5));
  return { size, columns, per, rows: Math.ceil(count / per / columns) };
}

/** Returns what paints codes on a canvas, for as long as its shape, zoom and theme stay the same. */
export function painter(canvas, { size, columns, per, rows }, zoom) {
  const style = getComputedStyle(canvas);
  const names = [...STATUSES, "paper", "select", "ink"];
  const colours = Object.fromEntries(
    names.map((name) => [name, style.getPropertyValue(`--kv-${name.replace(" ", "-")}`).trim()]),
  );
  const packed = Uint32Array.from(STATUSES, (status) => {
    const hex = colours[status];
    return Number.parseInt(`ff${hex.slice(5, 7)}${hex.slice(3, 5)}${hex.slice(1, 3)}`, 16);
  });
  const image = new ImageData(columns, rows);
  const pixels = new Uint32Array(image.data.buffer);
  const small = new OffscreenCanvas(columns, rows);
  const ratio = size > 1 ? Math.ceil(devicePixelRatio * zoom) : 1;
  Object.assign(canvas, { width: columns * size * ratio, height: rows * size * ratio });
  canvas.style.width = `${columns * size}px`;
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  Object.assign(pen, { imageSmoothingEnabled: false, lineWidth: 1.5 });
  Object.assign(pen, { font: `${size - 4}px sans-serif`, textAlign: "center", textBaseline: "middle" });
  const corner = (at) => [(at % columns) * size, Math.floor(at / columns) * size];

  return (array, { first, count }, outlined) => {
    const codes = array.subarray(first, first + count);
    pixels.fill(packed[0], 0, Math.ceil(count / per));
    // A pixel that stands for several blocks shows the rarest status among them.
    for (let at = 0, i = 0; i < codes.length; at += 1) {
      let code = 0;
      for (const stop = Math.min(i + per, codes.length); i < stop; i += 1)
        code = Math.max(code, RARITY[codes[i]]);
      pixels[at] = packed[RARITY[code]];
    }
    if (size === 1) pen.putImageData(image, 0, 0);
    else {
      small.getContext("2d").putImageData(image, 0, 0);
      pen.clearRect(0, 0, columns * size, rows * size);
      pen.drawImage(small, 0, 0, columns * size, rows * size);
    }
    if (size >= 5) {
      pen.fillStyle = colours.paper;
      for (let x = 1; x <= columns; x += 1) pen.fillRect(x * size - 1, 0, 1, rows * size);
      for (let y = 1; y <= rows; y += 1) pen.fillRect(0, y * size - 1, columns * size, 1);
      for (let at = 0; size >= 9 && at < codes.length; at += 1) {
        const [x, y] = corner(at);
        if (codes[at]) pen.fillText(GLYPHS[STATUSES[codes[at]]], x + size / 2 - 0.5, y + size / 2);
      }
    }
    for (const [blocks, colour, reach] of outlined) {
      pen.strokeStyle = colours[colour];
      for (const block of blocks) {
        if (block < first || block >= first + count) continue;
        const [x, y] = corner(Math.floor((block - first) / per));
        const side = Math.max(1, size - 1) + 2 * reach;
        pen.strokeRect(x - reach, y - reach, side, side);
      }
    }
  };
}
