// Small things that every module needs of the browser.

export const one = (selector, root = document) => root.querySelector(selector);
export const all = (selector, root = document) => [...root.querySelectorAll(selector)];
export const meta = (name) => one(`meta[name=specgui-${name}]`).content;
export const address = (path) => `${window.gradio_config.root}/${path}`;
export const newId = () => [...crypto.getRandomValues(new Uint8Array(16))].map((byte) => byte.toString(16).padStart(2, "0")).join("");

export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Gradio makes a component when it is first shown.
export function whenThere(selector) {
  return new Promise((resolve) => {
    const look = () => {
      if (!one(selector)) return;
      observer.disconnect();
      resolve(one(selector));
    };
    const observer = new MutationObserver(look);
    observer.observe(document.body, { childList: true, subtree: true });
    look();
  });
}

// Storage can be forbidden, as in an embedded frame, or full.
export function stored() {
  try { return { ...localStorage }; } catch { return {}; }
}
export const recall = (key) => stored()[`specgui-${key}`] ?? "";
export function remember(key, value) {
  try { value ? localStorage.setItem(`specgui-${key}`, value) : localStorage.removeItem(`specgui-${key}`); } catch { /* see above */ }
}

export async function copy(text, button) {
  if (navigator.clipboard) await navigator.clipboard.writeText(text);
  else { // there is no clipboard API over plain HTTP
    const box = document.body.appendChild(make("textarea", { value: text }));
    box.select();
    document.execCommand("copy");
    box.remove();
    button.focus();
  }
  button.dataset.done = "";
  setTimeout(() => delete button.dataset.done, 1200);
}

export function chooseFiles(multiple) {
  return new Promise((resolve) => {
    const input = make("input", { type: "file", multiple, onchange: () => resolve([...input.files]) });
    input.click();
  });
}

export async function download(response) {
  const name = decodeURIComponent(response.headers.get("content-disposition").split("''")[1]);
  const href = URL.createObjectURL(await response.blob());
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}
