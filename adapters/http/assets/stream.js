// Follows the event stream while the tab is visible. It uses fetch, since an EventSource cannot send a token.

import { request } from "./api.js";

// The server writes every second.
const SILENCE_MS = 30_000;
const FIRST_RETRY_MS = 500;
const LAST_RETRY_MS = 15_000;

export class Stream {
  /** Connecting, Live, Reconnecting or Paused. */
  state = "Connecting";
  #onNews;
  #onChange;
  #connection = null;
  #retry = null;
  #failures = 0;

  constructor({ onNews, onChange }) {
    this.#onNews = onNews;
    this.#onChange = onChange;
  }

  start(namespace) {
    this.stop();
    this.#become("Connecting");
    this.#follow(namespace);
  }

  stop() {
    clearTimeout(this.#retry);
    this.#connection?.abort();
    this.#connection = null;
    this.#become("Paused");
  }

  #become(state) {
    if (state === this.state) return;
    this.state = state;
    this.#onChange();
  }

  async #follow(namespace) {
    const connection = (this.#connection = new AbortController());
    let watchdog;
    const heard = () => {
      clearTimeout(watchdog);
      watchdog = setTimeout(() => connection.abort(), SILENCE_MS);
    };
    try {
      heard();
      // From the present, without a cursor: the views ask for whole answers, so what was missed is of no use.
      const response = await request("events", { watch: "true", namespace }, connection.signal);
      for await (const message of messages(response)) {
        heard();
        this.#failures = 0;
        this.#become("Live");
        const cursor = /^id: (.*)$/m.exec(message)?.[1];
        if (cursor) this.#onNews(cursor);
      }
    } catch {
      // The views' own requests meet the same fault, and say what it is.
    }
    clearTimeout(watchdog);
    if (connection !== this.#connection) return;
    this.#become("Reconnecting");
    const pause = Math.min(FIRST_RETRY_MS * 2 ** this.#failures++, LAST_RETRY_MS);
    this.#retry = setTimeout(() => this.#follow(namespace), pause);
  }
}

async function* messages(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const parts = (rest + read.value).split("\n\n");
    rest = parts.pop();
    yield* parts;
  }
}
