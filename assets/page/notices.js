// What the page says to the user of this tab alone: faults, notes with their Undo, questions and tips.
import { all, make } from "./browser.js";

const NOTE_MS = 6000, UNDO_MS = 20000;
// Caps Lock gives "Z", and with Shift it is Redo.
const isUndoKey = ({ key, ctrlKey, metaKey, shiftKey }) => (ctrlKey || metaKey) && !shiftKey && key.toLowerCase() === "z";

export class Notices {
  #awaited = new Set();

  constructor() {
    this.area = make("div", { id: "alert" });
    this.banner = make("p", { id: "offline", role: "status", className: "toast fault", hidden: true });
    this.tip = make("div", { id: "tip", role: "tooltip", hidden: true });
    document.body.append(make("div", { id: "toasts" }, this.banner, this.area), this.tip);
    document.addEventListener("pointerover", ({ target }) => this.#showTip(target.closest?.("[data-tip]")));
    document.addEventListener("keydown", (event) => isUndoKey(event) && this.#undoLast(event));
  }

  // The feed may show a deletion before its answer brings the Undo, so Ctrl+Z waits for the action.
  expect(action) {
    this.#awaited.add(action);
    return action.finally(() => this.#awaited.delete(action));
  }

  // It stays until it is closed, or the user does something else.
  fault(text) {
    if (!this.area.textContent.includes(text)) this.#toast(text, { className: "toast fault", role: "alert" });
  }

  clearFaults() {
    for (const toast of all(".fault", this.area)) toast.remove();
  }

  note(text, undo) {
    const toast = this.#toast(text, { className: "toast", role: "status" });
    if (undo) toast.lastChild.before(make("button", { className: "undo", title: "Ctrl+Z", onclick: () => { toast.remove(); undo(); } }, "Undo"));
    setTimeout(() => toast.remove(), undo ? UNDO_MS : NOTE_MS + 50 * text.length);
  }

  // Gives the text typed, or true if there was no `text` to start from. Null if it is cancelled.
  ask(question, text) {
    const box = text !== undefined && make("input", { value: text, required: true, ariaLabel: question });
    const cancel = make("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
    const buttons = make("div", { className: "actions" }, cancel, make("button", { value: "yes" }, box ? "OK" : "Yes"));
    const dialog = make("dialog", { ariaLabel: question }, make("form", { method: "dialog" }, make("p", {}, question), box || "", buttons));
    document.body.appendChild(dialog).showModal();
    if (box) box.select();
    return new Promise((resolve) => dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue ? (box ? box.value : true) : null);
    });
  }

  async #undoLast(event) {
    const last = () => all(".undo", this.area).pop(), isTyping = event.target.matches("textarea, input") && event.target.value;
    if (isTyping || event.target.closest("dialog") || !(last() || this.#awaited.size)) return;
    event.preventDefault();
    await Promise.allSettled(this.#awaited);
    last()?.click();
  }

  #toast(text, properties) {
    const close = make("button", { ariaLabel: "Dismiss", onclick: () => toast.remove() }, "×");
    const toast = make("p", properties, make("span", {}, text), close);
    return this.area.appendChild(toast);
  }

  #showTip(owner) {
    const { tip } = this;
    tip.hidden = !owner;
    if (!owner) return;
    tip.textContent = owner.dataset.tip;
    const box = owner.getClientRects()[0], fitsAbove = box.top > tip.offsetHeight + 12;
    tip.style.left = `${Math.max(8, Math.min(box.left, innerWidth - tip.offsetWidth - 8))}px`;
    tip.style.top = `${fitsAbove ? box.top - tip.offsetHeight - 6 : box.bottom + 6}px`;
  }
}
