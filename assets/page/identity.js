// Each request says which browser sends it. Cookies would do, but not in a Space's frame, and other sites send them.
import { address, newId, recall, remember } from "./browser.js";

export const GONE = "The server cannot be reached. Nothing that you typed is lost; try again when it is back.";

export class Identity {
  constructor(onChange) {
    this.onChange = onChange;
    this.browser = recall("browser") || newId();
    remember("browser", this.browser);
    this.token = recall("owner");
    this.offered = this.#takeFromAddress();
    window.addEventListener("hashchange", () => this.offer(this.#takeFromAddress()));

    const signedOut = recall("signed-out");
    for (const event of ["storage", "pageshow"]) window.addEventListener(event, () => {
      if (recall("signed-out") !== signedOut) return location.reload();
      if (event === "storage" && recall("owner") && recall("owner") !== this.token) this.offer(recall("owner"));
    });

    const plainFetch = window.fetch; // Gradio's requests need the names too
    window.fetch = (resource, options = {}) => {
      if (resource instanceof Request || new URL(resource, location).origin !== location.origin) return plainFetch(resource, options);
      const headers = new Headers(options.headers), names = { browser: this.browser, owner: this.offered || this.token };
      for (const [name, value] of Object.entries(names)) headers.set(`x-specgui-${name}`, value.replace(/[^!-~]/g, ""));
      return plainFetch(resource, { ...options, headers });
    };
  }

  offer(token) {
    if (!token) return;
    this.offered = token;
    this.onChange();
  }

  // Once the server has said who we are. Gives what the user should be told, if anything.
  settle(isOwner, login) {
    const offered = this.offered;
    this.offered = "";
    if (isOwner && offered && !login) remember("owner", this.token = offered);
    if (isOwner || !(offered || this.token)) return "";
    if (login) return offered && "Your rights follow your login, so the token changes nothing. Sign out, and log in as the owner.";
    if (offered && this.token) this.onChange(); // the one that we had may still be right
    else remember("owner", this.token = "");
    return `${offered ? "That is not the owner's token" : "The owner's token has changed, so you are a visitor now"}. ` +
      "Open the address that the server printed when it started.";
  }

  #takeFromAddress() {
    const found = location.hash.match(/^#owner=(.+)/);
    if (found) history.replaceState(null, "", location.pathname + location.search);
    return found ? unescape(found[1]) : ""; // tokens are ASCII, and a stray % must not throw
  }
}

// To one of the page's own routes. An error has the server's words, and its `status` if it answered at all.
export async function request(route, query, options = {}) {
  const response = await fetch(address(`page/${route}?${new URLSearchParams(query)}`), options).catch(() => null);
  if (response?.ok) return response;
  const said = await response?.json().catch(() => null);
  throw Object.assign(new Error(said?.error?.message ?? GONE), { status: said?.error && response.status });
}
