// Makes a long list one stop for Tab, with the arrow keys to move in it.

const PAGE = 10;

/** Returns a function to call after each redraw. */
export function rove(container, selector) {
  const items = () => [...container.querySelectorAll(selector)];
  let current = null;

  function mark() {
    const all = items();
    const stop = all.includes(current) ? current : all[0];
    for (const item of all) item.tabIndex = item === stop ? 0 : -1;
  }

  container.addEventListener("focusin", ({ target }) => {
    current = target.closest(selector) ?? current;
    mark();
  });

  container.addEventListener("keydown", (event) => {
    const all = items();
    const index = all.indexOf(event.target);
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: PAGE, PageUp: -PAGE, Home: -Infinity, End: Infinity }[
      event.key
    ];
    if (index < 0 || !step) return;
    event.preventDefault();
    all[Math.max(0, Math.min(all.length - 1, index + step))].focus();
  });

  return mark;
}
