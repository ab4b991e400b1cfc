// Not a module, so that it runs before the first paint.
{
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const systemTheme = () => (system.matches ? "dark" : "light");
  let chosen = null;
  try {
    chosen = localStorage.getItem("moorage.theme");
  } catch {
    // Storage is blocked, so a choice lasts until the page is loaded again.
  }

  const apply = () => {
    root.dataset.theme = chosen ?? systemTheme();
    dispatchEvent(new Event("themechange"));
  };

  // Switching to the system's theme forgets the choice, so that the page follows the system again.
  const toggle = () => {
    const other = root.dataset.theme === "dark" ? "light" : "dark";
    chosen = other === systemTheme() ? null : other;
    apply();
    try {
      if (chosen) localStorage.setItem("moorage.theme", chosen);
      else localStorage.removeItem("moorage.theme");
    } catch {
      // As above.
    }
  };

  apply();
  system.addEventListener("change", apply);
  addEventListener("DOMContentLoaded", () => document.getElementById("theme").addEventListener("click", toggle));
}
