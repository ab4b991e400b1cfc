// Requests to the read-only API.

const BASE = "apis/insight.moorage.dev/v1/";
const MOST_ITEMS = 1000;
const STILL_READING = 202;
const TOKEN = "moorage.token";

export class Refusal extends Error {
  /** The status is 0 if no answer came. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  get passing() {
    return this.status === 0 || this.status === STILL_READING || this.status === 429 || this.status >= 500;
  }
}

let token = "";
try {
  token = sessionStorage.getItem(TOKEN) ?? "";
} catch {
  // Storage is blocked, so a token lasts until the page is loaded again.
}

export const hasToken = () => token !== "";

export function setToken(given) {
  token = given;
  try {
    if (token) sessionStorage.setItem(TOKEN, token);
    else sessionStorage.removeItem(TOKEN);
  } catch {
    // As above.
  }
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

function unreachable() {
  throw new Refusal(0, "the server cannot be reached");
}

export async function request(resource, parameters, signal) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value !== ""));
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(`${BASE}${resource}?${query}`, { headers, signal }).catch(unreachable);
  if (response.status === 200) return response;
  // A proxy's refusal may be no Status.
  const status = await response.json().catch(() => null);
  throw new Refusal(response.status, status?.message || `the server answered ${response.status}`);
}

/** An abort ends the retries but not a request, since the server would work on it all the same. */
export async function ask(resource, parameters, signal) {
  for (;;) {
    signal.throwIfAborted();
    try {
      return await (await request(resource, parameters)).json().catch(unreachable);
    } catch (error) {
      if (error.status !== STILL_READING) throw error;
    }
    await sleep(250);
  }
}

/** Gives the pages of a list as one, with at most `most` items. */
export async function askAll(resource, { most = Infinity, ...parameters }, signal) {
  const items = [];
  let page = { continue: "" };
  do {
    const limit = Math.min(MOST_ITEMS, most - items.length);
    page = await ask(resource, { ...parameters, limit, continue: page.continue }, signal);
    items.push(...page.items);
  } while (page.continue && items.length < most);
  return { ...page, items };
}
