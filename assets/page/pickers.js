// The model and draft selectors. Enter takes exactly what was typed, unless an arrow key has marked a choice.
// Leaving the box loads nothing.
import { all, one } from "./browser.js";

export function connectPickers(tab) {
  const on = (name, handle) => document.addEventListener(name, (event) => {
    const picker = event.target.closest?.(".picker"), box = picker && one("input", picker);
    if (box && !box.readOnly) handle(event, box, all("[role=option]", picker));
  });

  function mark(box, options, marked) {
    for (const option of options) option.ariaSelected = option === marked;
    marked ? box.setAttribute("aria-activedescendant", marked.id) : box.removeAttribute("aria-activedescendant");
    marked?.scrollIntoView({ block: "nearest" });
  }

  function unfold(box, options, words = "") {
    if (!tab.view.models) tab.look({ models: true });
    for (const option of options) option.hidden = !option.textContent.toLowerCase().includes(words.trim().toLowerCase());
    box.ariaExpanded = true;
    mark(box, options, null);
  }

  function close(box, options, chosen) {
    if (chosen !== undefined) tab.act({ action: box.dataset.shows, text: chosen });
    Object.assign(box, { ariaExpanded: false, isBeingTyped: false });
    mark(box, options, null);
    tab.draw();
  }

  on("mousedown", (event) => event.target.closest("[role=listbox]") && event.preventDefault()); // the box keeps the focus
  on("focusout", (event, box, options) => close(box, options));
  on("click", ({ target }, box, options) => {
    const option = target.closest("[role=option]");
    if (option) close(box, options, option.dataset.value);
    else if (target === box && box.ariaExpanded !== "true") {
      box.select();
      unfold(box, options);
    }
  });
  on("input", (event, box, options) => {
    box.isBeingTyped = true;
    unfold(box, options, box.value);
  });
  on("keydown", (event, box, options) => {
    const shown = options.filter((option) => !option.hidden), at = shown.findIndex((option) => option.ariaSelected === "true");
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.isComposing) return;
    if (event.key === "Enter") close(box, options, shown[at]?.dataset.value ?? box.value);
    else if (event.key === "Escape") close(box, options);
    else if (!step) return;
    else if (box.ariaExpanded !== "true") unfold(box, options);
    else mark(box, options, shown.at(at < 0 && step < 0 ? -1 : (at + step) % shown.length));
    event.preventDefault();
  });
}
