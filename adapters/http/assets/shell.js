// What surrounds the views: their tabs, the state of the connection, faults, and signing in.

import { hasToken, setToken } from "./api.js";
import { byId, h, printable, show } from "./dom.js";
import { counted, sentence } from "./format.js";
import { VIEWS, go, link, refOf, route } from "./route.js";

const [form, token] = ["sign-in", "token"].map(byId);

export function showShell({ connection, namespaces, trouble }) {
  document.body.dataset.view = route.view;
  document.body.classList.toggle("past", Boolean(route.at));
  document.body.classList.toggle("refused", Boolean(trouble && !trouble.passing));
  const subject = route.workload ? refOf(route.workload).name : route.node || sentence(route.view);
  document.title = `${printable(subject)} · Moorage`;

  const tab = (view) =>
    h("a", { href: link({ view }), "aria-current": view === route.view ? "page" : null }, sentence(view));
  show(byId("views"), VIEWS.map(tab));
  const state = connection === "Live" && route.at ? "History" : connection;
  byId("connection").dataset.state = state;
  show(byId("connection"), state);
  const shown = namespaces?.length === 1 ? `namespace ${namespaces[0]}` : counted(namespaces?.length ?? 0, "namespace");
  show(byId("visibility"), namespaces && h("span", { title: namespaces.join(", ") }, `Details of ${shown}`));
  show(byId("trouble"), trouble && [h("p", {}, sentence(trouble.message)), remedy(trouble)]);
}

function remedy(trouble) {
  if (trouble.passing) return h("span.muted", {}, "Trying again");
  if (trouble.status === 403) {
    const field = h("input", { name: "namespace", placeholder: "Namespace", "aria-label": "Namespace", maxlength: 63 });
    return h("form.labelled", {}, field, h("button", {}, "Open"));
  }
  return route.at && h("a", { href: link({ at: "" }) }, "Back to live");
}

byId("trouble").addEventListener("submit", (event) => {
  event.preventDefault();
  go({ namespace: event.target.elements.namespace.value.trim() });
});

/** With a refusal, the form takes the place of everything else. */
export function showSignIn(refusal) {
  const appears = form.hidden && refusal;
  form.hidden = !refusal;
  document.body.classList.toggle("signed-out", Boolean(refusal));
  byId("sign-out").hidden = !hasToken();
  show(byId("refusal"), refusal && hasToken() && sentence(refusal.message));
  if (appears) token.focus();
}

export function onNewToken(restart) {
  const use = (given) => {
    setToken(given);
    token.value = "";
    restart();
  };
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    use(token.value.trim());
  });
  byId("sign-out").addEventListener("click", () => use(""));
}
