// Thumbnails, and the picture that one opens. An <img> could not say who is asking, so each is fetched.
import { make } from "./browser.js";
import { request } from "./identity.js";

const fetchPicture = async (query) => URL.createObjectURL(await (await request("picture", query)).blob());

// The image is in a shadow tree, which redrawing a message leaves alone.
export function defineThumbnails() {
  const fetched = new Map(); // by digest
  customElements.define("picture-thumbnail", class extends HTMLElement {
    static observedAttributes = ["digest"];
    #image = this.attachShadow({ mode: "open" }).appendChild(make("img", { alt: "", style: "display: block; width: 100%; height: 100%; object-fit: cover" }));

    async attributeChangedCallback(name, old, digest) {
      this.#image.removeAttribute("src");
      if (!fetched.has(digest)) fetched.set(digest, fetchPicture({ digest, size: "thumbnail" }).catch(() => void fetched.delete(digest)));
      const source = await fetched.get(digest);
      if (source && this.getAttribute("digest") === digest) this.#image.src = source;
    }
  });
}

export async function openPicture({ dataset, title }) {
  const src = await fetchPicture({ digest: dataset.id });
  const close = make("button", { type: "button" }, "Close");
  const dialog = make("dialog", { className: "viewer", ariaLabel: title }, make("img", { src, alt: title }), make("div", { className: "actions" }, make("span", {}, title), close));
  dialog.onclick = ({ target }) => [dialog, close].includes(target) && dialog.close(); // the backdrop counts as the dialog
  dialog.onclose = () => {
    dialog.remove();
    URL.revokeObjectURL(src);
  };
  document.body.appendChild(dialog).showModal();
}
