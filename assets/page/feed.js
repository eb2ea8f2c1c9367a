// The tab's one line from the server. See ui/feed.py.
import { meta } from "./browser.js";
import { GONE, request } from "./identity.js";

const RETRY_MS = 1000, LONGEST_SILENCE_MS = 30000;

export class Feed extends EventTarget {
  parts = new Map();
  revision = 0;
  isCurrent = false; // whether the parts are those of the view that was last asked for
  trouble = "";
  #control = null;

  constructor(view) {
    super();
    this.view = view;
    // A browser has six connections to a server, so a hidden tab gives up its own when another takes one.
    this.others = new BroadcastChannel("specgui-feed");
    this.others.onmessage = () => document.hidden && this.#close();
    document.addEventListener("visibilitychange", () => document.hidden || this.#control || this.open());
  }

  value(name) {
    return this.parts.get(`=${name}`)?.join("");
  }

  // Whatever the old line still holds is dropped, so nothing meant for another chat can be drawn.
  open() {
    this.#close();
    this.#follow(this.#control = new AbortController());
    this.others.postMessage("opened");
  }

  // Until the parts hold that revision. Fails if the server is lost first.
  reach(revision = 0) {
    if (this.trouble || !this.#control) this.open();
    return new Promise((resolve, reject) => {
      const waiting = new AbortController(), options = { signal: waiting.signal };
      const check = () => (this.isCurrent && this.revision >= revision || !this.#control) && resolve(waiting.abort());
      this.addEventListener("change", check, options);
      this.addEventListener("closed", () => queueMicrotask(check), options);
      this.addEventListener("lost", () => { waiting.abort(); reject(new Error(this.trouble)); }, options);
      check();
    });
  }

  #close() {
    this.#control?.abort();
    this.#control = null;
    this.isCurrent = false;
    this.dispatchEvent(new Event("closed"));
  }

  async #follow(control) {
    let trouble = GONE, silence, rest = "";
    try {
      const response = await request("feed", this.view(), { signal: control.signal });
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let read; !(read = await reader.read()).done && this.#control === control;) {
        clearTimeout(silence);
        silence = setTimeout(() => control.abort(), LONGEST_SILENCE_MS);
        const events = (rest + read.value).split("\n\n");
        rest = events.pop();
        for (const event of events) if (this.#control === control) this.#take(JSON.parse(event.slice("data: ".length)));
      }
    } catch (error) {
      if (error.status === 401) return location.reload(); // which asks for the login or the key
      if (error.status) trouble = error.message;
    }
    clearTimeout(silence);
    if (this.#control !== control) return;
    Object.assign(this, { trouble, isCurrent: false });
    this.dispatchEvent(new Event("lost"));
    setTimeout(() => this.#control === control && this.open(), RETRY_MS);
  }

  #take({ build, revision, parts }) {
    if (build !== meta("build")) return location.reload();
    const isFirst = !this.isCurrent;
    if (isFirst) this.parts = new Map();
    for (const [name, change] of Object.entries(parts)) {
      if (change) this.parts.set(name, [...(this.parts.get(name) ?? []).slice(0, change[0]), ...change.slice(1)]);
      else this.parts.delete(name);
    }
    const isProgress = !isFirst && revision === this.revision && Object.keys(parts).every((name) => parts[name] && name[0] !== "=");
    Object.assign(this, { revision, isCurrent: true, trouble: "" });
    this.dispatchEvent(Object.assign(new Event("change"), { isFirst, isProgress }));
  }
}
