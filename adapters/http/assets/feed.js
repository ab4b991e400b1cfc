// Keeps the answer to one question fresh, with one request at a time.

const LEAST_REST_MS = 1000;
const MOST_REST_MS = 60_000;
// It rests so many times as long as the quicker of its last two answers took. One slow answer may be a cold start.
const REST_FACTOR = 4;

export class Feed {
  answer = null;
  error = null;
  #load;
  #onChange;
  #question = null;
  // The question that `answer` or `error` is for, as JSON.
  #settled = null;
  #running = null;
  #timer = null;
  #restsUntil = 0;
  #took = 0;
  #failures = 0;
  #stale = false;
  #cursor = null;

  constructor(load, onChange) {
    this.#load = load;
    this.#onChange = onChange;
  }

  /** What it has, if anything, is about an earlier question. */
  get loading() {
    return this.#question !== null && this.#settled !== JSON.stringify(this.#question);
  }

  /** Null stops it. */
  want(question) {
    if (JSON.stringify(question) === JSON.stringify(this.#question)) return;
    this.#question = question;
    this.#running?.abort();
    this.#restsUntil = 0;
    this.touch();
  }

  forget() {
    this.answer = this.error = this.#settled = null;
  }

  /** Asks again when it has rested, unless its answer is already of this cursor. */
  touch(cursor = null) {
    if (cursor && !this.#running && !this.error && cursor === this.answer?.asOf?.cursor) return;
    // News shows that the server is back.
    if (cursor && this.error?.status === 0) this.#restsUntil = 0;
    this.#cursor = cursor;
    this.#stale = true;
    this.#schedule();
  }

  #schedule() {
    clearTimeout(this.#timer);
    if (this.#running || !this.#stale || !this.#question) return;
    this.#timer = setTimeout(() => this.#fetch(), this.#restsUntil - performance.now());
  }

  async #fetch() {
    const { signal } = (this.#running = new AbortController());
    const started = performance.now();
    this.#stale = false;
    const [answer, error] = await this.#load(this.#question, signal).then(
      (answer) => [answer, null],
      (error) => [null, error],
    );
    this.#running = null;
    if (!signal.aborted) this.#settle(answer, error, performance.now() - started);
    this.#schedule();
  }

  #settle(answer, error, took) {
    // Through a passing fault, the last answer to the same question is better than none.
    if (!error?.passing || this.loading) this.answer = answer;
    this.error = error;
    this.#settled = JSON.stringify(this.#question);
    this.#failures = error ? this.#failures + 1 : 0;
    if (error?.passing) this.#stale = true;
    else if (answer?.asOf && answer.asOf.cursor === this.#cursor) this.#stale = false;
    const rest = Math.max(LEAST_REST_MS * 1.5 ** Math.min(this.#failures, 6), Math.min(took, this.#took) * REST_FACTOR);
    this.#took = took;
    this.#restsUntil = performance.now() + Math.min(rest, MOST_REST_MS);
    this.#onChange();
  }
}
