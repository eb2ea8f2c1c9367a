// The message box: sending, files, and the keys that work there and in an edit.
import { all, make, newId, one } from "./browser.js";

export class Composer {
  #uploads = new Map(); // by id, until the feed has the file
  #claimed = new Set(); // files whose message is on its way
  #editorToFocus = "";

  constructor(tab) {
    this.tab = tab;
    this.box = one("#message textarea");
    document.addEventListener("keydown", (event) => this.#press(event), true);
    document.addEventListener("paste", (event) => {
      // A word processor adds a picture of the text that was copied. A browser's "Copy image" adds HTML, but no text.
      const isText = ["text/html", "text/plain"].every((type) => event.clipboardData.types.includes(type));
      if (event.target === this.box && !isText) this.#takeFiles(event, event.clipboardData);
    });
    document.addEventListener("drop", (event) => this.#takeFiles(event, event.dataTransfer));
    for (const name of ["dragover", "dragleave", "drop"]) document.addEventListener(name, (event) => {
      const isOver = name === "dragover" && event.dataTransfer.types.includes("Files");
      if (isOver) event.preventDefault();
      one("#composer").classList.toggle("dropping", isOver);
    });
    tab.ownParts.set("uploads", () => this.#chips());
    tab.addEventListener("drawn", () => {
      const editor = this.#editorToFocus && one(`[data-field="edit:${this.#editorToFocus}"]`);
      if (!editor) return;
      this.#editorToFocus = "";
      editor.focus();
    });
  }

  // The message is first kept as a field, so that neither a reload nor a lost server can lose it.
  async send(example) {
    const { tab, box } = this, { place, fields } = tab, text = example ?? box.value, id = newId();
    const files = [...new Set(all("#files [data-file]").map((chip) => chip.dataset.file))].filter((file) => !this.#claimed.has(file));
    if (!text && !files.length) return;
    for (const file of files) this.#claimed.add(file);
    tab.sending++;
    tab.dispatchEvent(new Event("sending"));
    const queued = fields.set(`queued:${id}`, JSON.stringify({ text: text.toWellFormed(), files }));
    if (!example) fields.set("message", "", { isBlind: box.isBlank });
    fields.saveNow();
    const uploads = await Promise.all([...this.#uploads].map(async ([file, { done }]) => (await done).fault && files.includes(file)));
    const answer = uploads.some(Boolean) ? { fault: true } : await tab.act({ action: "send", id }, place);
    for (const file of files) this.#claimed.delete(file);
    tab.sending--;
    if ((answer.fault || queued.fault) && !answer.isUnsure && place === tab.place) {
      fields.set(`queued:${id}`, null);
      if (!example) fields.set("message", [text, box.value].filter(Boolean).join("\n"));
    }
    tab.draw();
  }

  attach(files) {
    this.tab.notices.clearFaults();
    for (const file of files) {
      const id = newId(), done = this.tab.upload("file", file, id);
      this.#uploads.set(id, { name: file.name, place: this.tab.place, done });
      done.then(() => {
        this.#uploads.delete(id);
        this.tab.draw();
      });
    }
    this.tab.draw();
  }

  edit(article) {
    this.#reopen(article.dataset.key, article.dataset.raw);
  }

  cancelEdit(editor) {
    const { tab } = this, { place } = tab, { key, raw } = editor.dataset, text = one("textarea", editor).value;
    tab.fields.set(`edit:${key}`, null);
    tab.fields.saveNow();
    if (text !== raw) tab.notices.note("The edit was discarded.", () => this.#reopen(key, text, place));
  }

  #reopen(key, text, place) {
    this.#editorToFocus = key;
    this.tab.fields.set(`edit:${key}`, text, { place });
    this.tab.fields.saveNow();
  }

  #chips() {
    const arrived = this.tab.feed.parts.get("files")?.join("") ?? "";
    return [...this.#uploads].filter(([id, { place }]) => place.id === this.tab.place.id && !arrived.includes(id)).map(([id, { name }]) => {
      const chip = make("span", { className: "chip reading", role: "status" }, `Reading ${name}`);
      chip.dataset.file = id;
      return chip.outerHTML;
    });
  }

  #takeFiles(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    this.attach([...files]);
  }

  #press(event) {
    if (event.isComposing || event.keyCode === 229) return; // the key is the input method's. Safari says so by the code alone
    const { key, target } = event, editor = target.closest(".editor");
    if (key === "Enter" && !event.shiftKey && (target === this.box || editor && target.matches("textarea"))) {
      editor ? one("[data-action=edit]", editor).click() : this.send();
    } else if (key === "ArrowUp" && target === this.box && !this.box.value && one("#history article.user")) {
      this.edit(all("#history article.user").pop());
    } else if (key === "Escape" && editor) {
      this.cancelEdit(editor);
    } else if (key === "Escape" && !target.closest("dialog, [aria-expanded=true][role=combobox]")) {
      all("#stop, #notebook-stop").find((stop) => stop.offsetParent)?.click();
    } else return;
    event.preventDefault();
  }
}
