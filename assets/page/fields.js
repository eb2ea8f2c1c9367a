// Keeps each `data-field` in step with the server. What the user has typed wins until the feed shows it saved,
// and lies in the browser's storage until it is.
import { all, newId, remember, stored } from "./browser.js";
import { request } from "./identity.js";

const SAVE_MS = 500;
const DESK = Object.freeze({ id: "" }); // the place of the fields that belong to no chat

export class Fields {
  #edits = [];
  #timer = 0;
  #isWriting = false;
  #storageKey = `unsaved-${newId()}`;

  constructor(tab) {
    this.tab = tab;
    document.addEventListener("input", ({ target }) => target.dataset.field && !this.#isWriting && this.#typed(target));
    document.addEventListener("focusout", ({ target }) => {
      if (!target.isBeingTyped) return;
      target.isBeingTyped = false;
      this.show();
    });
  }

  get isSaved() {
    return this.#edits.every((edit) => edit.fault || edit.isBlind);
  }

  // One of Gradio's boxes, in which the user may have typed already.
  claim(box, field) {
    box.isBlank = true;
    box.dataset.field = field;
    box.value ? this.#typed(box) : this.show();
  }

  #typed(box) {
    const { field, on, off } = box.dataset;
    // The server's spelling of a number, or its default for an empty box, must wait until the user has left it.
    box.isBeingTyped = /^(setting|option):/.test(field) && box === document.activeElement && box.type !== "checkbox";
    this.set(field, on ? (box.checked ? on : off.split(" ")[0]) : box.value, { seen: box.seen, isBlind: box.isBlank });
  }

  // A blind edit was typed before the box had shown what is kept for it.
  set(field, text, { place = this.#placeOf(field), seen = 0, isBlind = false } = {}) {
    const edit = { place, field, text, seen, isBlind };
    this.#edits = [...this.#edits.filter((old) => !isFor(old, place, field)), edit];
    this.#store();
    this.tab.draw();
    this.saveSoon();
    return edit;
  }

  saveSoon() {
    this.#timer ||= setTimeout(() => this.saveNow(), SAVE_MS);
  }

  // If the server has gone, the banner says so, and this is tried again when the feed is back.
  saveNow() {
    clearTimeout(this.#timer);
    this.#timer = 0;
    this.tab.inTurn(() => this.save()).catch((error) => error.status && this.tab.notices.fault(error.message));
  }

  async save() {
    const batch = this.#edits.filter((edit) => !edit.savedIn && !edit.isBlind);
    if (!batch.length) return;
    const edits = batch.map(({ place, field, text, seen }) => ({ chat: place.id, field, text: text?.toWellFormed() ?? null, seen }));
    const { revision, faults } = await (await request("keep", {}, { method: "POST", body: JSON.stringify({ edits }) })).json();
    batch.forEach((edit, index) => Object.assign(edit, { fault: faults[index], savedIn: faults[index] ? Infinity : revision }));
    for (const fault of Object.values(faults)) this.tab.notices.fault(fault);
    this.#store();
    this.tab.draw();
  }

  // Takes up what a tab left unsaved when it closed, if it was this user's.
  adopt(who) {
    for (const [key, value] of Object.entries(stored())) {
      if (!key.startsWith("specgui-unsaved-") || key.endsWith(this.#storageKey)) continue;
      const left = JSON.parse(value);
      if (left.who !== who) continue;
      remember(key.slice("specgui-".length), "");
      for (const edit of left.edits) if (edit.place.id === this.tab.place.id && !isOfDesk(edit.field)) edit.place = this.tab.place;
      this.#edits.unshift(...left.edits.filter((edit) => !this.#editOf(edit.field, edit.place)));
    }
    this.#store();
    this.saveSoon();
  }

  // For a chat whose text has yet to come.
  blank(box) {
    box.isBlank = true;
    this.#write(box, "");
  }

  show() {
    const { feed, trustsFeed } = this.tab;
    if (trustsFeed) this.#edits = this.#edits.filter((edit) => !(edit.savedIn <= feed.revision));
    for (const box of all("[data-field], [data-shows]")) {
      const field = box.dataset.field ?? box.dataset.shows, edit = this.#editOf(field);
      const kept = trustsFeed ? feed.value(field) : undefined;
      if (kept !== undefined) box.isBlank = false;
      if (kept !== undefined && edit?.isBlind) {
        Object.assign(edit, { isBlind: false, text: [kept, edit.text].filter(Boolean).join("\n"), seen: this.#seen });
        this.saveSoon();
      }
      const text = edit?.text ?? kept;
      if (text === undefined || box.isBeingTyped) continue;
      if (field === "notebook") box.seen = edit?.seen ?? this.#seen;
      this.#write(box, text);
    }
  }

  get #seen() {
    return Number(this.tab.feed.value("notebook-seen"));
  }

  #placeOf(field) {
    return isOfDesk(field) ? DESK : this.tab.place;
  }

  #editOf(field, place = this.#placeOf(field)) {
    return this.#edits.find((edit) => isFor(edit, place, field));
  }

  #store() {
    const edits = this.#edits.filter((edit) => !edit.savedIn);
    remember(this.#storageKey, edits.length && JSON.stringify({ who: this.tab.who, edits }));
  }

  #write(box, text) {
    if (box.dataset.off) return void (box.checked = !box.dataset.off.split(" ").includes(text));
    if (box.value === (text = text.replace(/\r\n?/g, "\n"))) return;
    if (box.tagName !== "TEXTAREA") return void (box.value = text);
    const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 30;
    if (box.value && text.startsWith(box.value)) box.setRangeText(text.slice(box.value.length), box.value.length, box.value.length);
    else box.value = text;
    this.#isWriting = true;
    box.dispatchEvent(new Event("input", { bubbles: true })); // for Gradio, which keeps a copy and sizes the box
    this.#isWriting = false;
    if (isAtEnd) box.scrollTop = box.scrollHeight;
  }
}

const isOfDesk = (field) => /^(notebook$|option:)/.test(field);
const isFor = (edit, place, field) => edit.field === field && edit.place.id === place.id;
