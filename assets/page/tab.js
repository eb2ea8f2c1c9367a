// What this tab shows, and the way of its actions to the server.
import { all, one } from "./browser.js";
import { draw } from "./drawing.js";
import { Feed } from "./feed.js";
import { Fields } from "./fields.js";
import { Identity, request } from "./identity.js";
import { Notices } from "./notices.js";

const PAGE = 20, LISTED = 50, ANSWER_MS = 60000;
const chatInAddress = () => new URLSearchParams(location.search).get("chat") ?? "";

export class Tab extends EventTarget {
  // The id is empty until the chat has begun. It is then filled in, also for the edits and actions that wait.
  place = { id: chatInAddress() };
  view = { shown: PAGE, lens: "", prompt: "", search: "", listed: LISTED, models: false };
  ownParts = new Map(); // each gives the items of a part that the server does not draw
  sending = 0;
  #acting = 0;
  #turn = Promise.resolve();
  #isHeld = false;

  constructor(wire) {
    super();
    this.wire = wire;
    this.notices = new Notices();
    this.identity = new Identity(() => this.feed.open());
    this.feed = new Feed(() => ({ ...this.view, chat: this.place.id, zone: -new Date().getTimezoneOffset() }));
    this.fields = new Fields(this);
    this.feed.addEventListener("change", (event) => this.#follow(event));
    this.feed.addEventListener("lost", () => this.draw());
    window.addEventListener("popstate", () => chatInAddress() !== this.place.id && this.#show(chatInAddress()));
    window.addEventListener("specgui-shown", () => this.draw());
  }

  get trustsFeed() {
    return this.feed.isCurrent && !this.#isHeld;
  }

  look(changes) {
    Object.assign(this.view, changes);
    this.feed.open();
  }

  // With no server, the old chat would stay on the screen while typing went to the new one.
  open(id) {
    if (this.feed.trouble) return this.notices.fault(this.feed.trouble);
    if (id === this.place.id) return;
    this.#setAddress(id, "pushState");
    this.#show(id);
  }

  // Edits and actions reach the server in the order that they were made.
  inTurn(step) {
    const done = this.#turn.then(step);
    this.#turn = done.catch(() => {});
    return done;
  }

  act(details, place = this.place) {
    this.notices.clearFaults();
    return this.notices.expect(this.#attempt(place, async () => {
      const answer = await this.inTurn(() => this.#perform(details, place));
      if (answer.ask && await this.notices.ask(answer.ask)) return this.inTurn(() => this.#perform({ ...details, confirmed: true }, place));
      return answer;
    }));
  }

  upload(kind, file, id, place = this.place) {
    return this.#attempt(place, async () => {
      await this.inTurn(async () => { await this.feed.reach(); await this.fields.save(); });
      const limit = Number(this.feed.value("largest-upload")); // a browser shows no refusal that comes while it sends
      if (file.size > limit) return { fault: `${file.name} is larger than the limit of ${limit / 2 ** 20} MB. Use a part of it.` };
      const query = { kind, id, name: file.name.slice(-255), chat: place.id };
      return (await request("upload", query, { method: "POST", body: file })).json();
    });
  }

  draw(isProgress = false) {
    const { feed } = this, focused = document.activeElement, whereFocused = !isProgress && locate(focused);
    if (this.trustsFeed) draw((name) => this.ownParts.get(name)?.() ?? feed.parts.get(name));
    if (isProgress) return;
    this.fields.show();
    const isBusy = Boolean(feed.value("busy") || this.sending), isWriting = Boolean(feed.value("notebook-busy"));
    const states = { busy: isBusy, writing: isWriting, offline: feed.trouble, "has-models": feed.value("has-models") };
    states.settled = feed.isCurrent && !this.#acting && this.fields.isSaved;
    for (const [name, is] of Object.entries(states)) document.body.toggleAttribute(`data-${name}`, Boolean(is));
    Object.assign(one("#send"), { disabled: isBusy });
    Object.assign(one("#stop"), { disabled: !isBusy });
    Object.assign(this.notices.banner, { hidden: !feed.trouble, textContent: feed.trouble && `${feed.trouble} Reconnecting…` });
    document.title = [feed.value("title"), "specgui"].filter(Boolean).join(" · ");
    if (focused !== document.body && (!focused.isConnected || focused.disabled)) whereFocused()?.focus({ preventScroll: true });
    this.dispatchEvent(new Event("drawn"));
  }

  // A failure becomes a `fault`. It `isUnsure` if the server may have acted all the same.
  async #attempt(place, steps) {
    this.#acting++;
    this.draw();
    const answer = await steps().catch((error) => ({ fault: error.message, isUnsure: error.isUnsure }));
    if (answer.fault) this.notices.fault(answer.fault);
    if (answer.note) this.notices.note(answer.note, answer.undo && (() => this.act({ action: "restore", id: answer.undo })));
    if (typeof answer.opened === "string" && place === this.place) this.open(answer.opened);
    if (answer.revision) await this.feed.reach(answer.revision).catch(() => {});
    this.#acting--;
    this.draw();
    return answer;
  }

  async #perform(details, place) {
    await this.feed.reach();
    await this.fields.save();
    // The first message takes what was prepared to a new conversation, which the old feed would show as a loss.
    const begins = details.action === "send" && !place.id;
    this.#isHeld = begins && place === this.place;
    try {
      const answer = await this.#call({ ...details, chat: place.id, lens: Boolean(this.view.lens) });
      if (!(begins && answer.opened)) return answer;
      place.id = answer.opened;
      if (place === this.place) {
        this.#setAddress(place.id, "pushState");
        this.feed.open();
      }
      return { ...answer, opened: null };
    } finally {
      this.#isHeld = false;
    }
  }

  #call(details) {
    const number = Math.random(), waiting = new AbortController(), options = { signal: waiting.signal };
    return new Promise((resolve, reject) => {
      const giveUp = () => reject(Object.assign(new Error("The server did not answer. Check whether that was done."), { isUnsure: true }));
      this.feed.addEventListener("lost", giveUp, options);
      AbortSignal.timeout(ANSWER_MS).addEventListener("abort", giveUp, options);
      this.wire.onAnswer = (answer) => answer.number === number && resolve(answer);
      this.wire.send({ ...details, number });
    }).finally(() => waiting.abort());
  }

  #follow({ isFirst, isProgress }) {
    const { feed } = this;
    if (isFirst) {
      if (this.who && feed.value("login") !== this.login) return location.reload(); // someone else has logged in
      const isNew = !this.who;
      Object.assign(this, { who: feed.value("who"), login: feed.value("login") });
      if (isNew) this.fields.adopt(this.who);
      const fault = this.identity.settle(this.who === "owner", this.login);
      if (fault) this.notices.fault(fault);
      if (!feed.isCurrent) return;
    }
    if (!this.fields.isSaved) this.fields.saveSoon();
    if (!feed.value("gone")) return this.draw(isProgress);
    const box = one("#message textarea"), typed = this.#acting ? "" : box.value;
    if (!this.#acting) this.notices.note("That chat has been deleted, or is not yours.");
    this.#setAddress("", "replaceState");
    this.#show("");
    if (typed) this.fields.set("message", typed, { isBlind: true });
  }

  #show(id) {
    this.place = { id };
    this.#isHeld = false;
    this.fields.blank(one("#message textarea"));
    this.look({ shown: PAGE, lens: "", prompt: "", models: false });
    this.draw();
    this.dispatchEvent(new Event("opened"));
  }

  #setAddress(id, how) {
    const url = new URL(location);
    id ? url.searchParams.set("chat", id) : url.searchParams.delete("chat");
    history[how](null, "", url);
  }
}

// Gives what finds a new home for the focus, if its element goes: its like in the same place, or else the message box.
function locate(focused) {
  const item = focused.closest("[data-part] > *"), holder = item?.parentElement, label = focused.ariaLabel;
  const index = item && [...holder.children].indexOf(item), isTouch = matchMedia("(hover: none)").matches;
  return () => {
    const there = holder?.isConnected ? holder.children[index] : null, buttons = there ? all("button:enabled", there) : [];
    const isStep = focused.closest(".branches") && buttons[0];
    return buttons.find((button) => label && button.ariaLabel === label) || isStep || (isTouch ? null : one("#message textarea"));
  };
}
