// What the page does without the server: naming itself, copying, editing, scrolling, tips and the race's replay.
(() => {
  const one = (selector) => document.querySelector(selector);
  const narrow = matchMedia("(max-width: 1150px)"); // open sidebars would leave the chat too little room

  // Storage can be forbidden, as in an embedded frame. A tab's own memory wins over the browser's.
  function recall(key) {
    try { return sessionStorage.getItem(key) ?? localStorage.getItem(key); } catch { return null; }
  }
  function remember(key, value) {
    try { sessionStorage.setItem(key, value); localStorage.setItem(key, value); } catch { /* see above */ }
  }

  // Each request says which browser sends it. Cookies would do, but not in a Space's frame, and other sites send them.
  const browser = recall("specgui-browser") ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
  remember("specgui-browser", browser);
  // The token is not kept for each tab, so that signing out in one takes it from all.
  let owner = "", conversation = "";
  try { owner = localStorage.getItem("specgui-owner") ?? ""; } catch { /* see above */ }
  function keepToken(token) {
    owner = token;
    try { localStorage.setItem("specgui-owner", token); } catch { /* see above */ }
  }
  const offered = location.hash.match(/^#owner=(.+)/);
  if (offered) {
    keepToken(decodeURIComponent(offered[1]));
    history.replaceState(null, "", location.pathname + location.search);
  }
  const plainFetch = window.fetch;
  window.fetch = (resource, options = {}) => {
    if (resource instanceof Request || new URL(resource, location).origin !== location.origin) return plainFetch(resource, options);
    const headers = new Headers(options.headers);
    for (const [name, value] of Object.entries({ browser, owner, conversation })) headers.set(`x-specgui-${name}`, value.replace(/[^!-~]/g, ""));
    return plainFetch(resource, { ...options, headers });
  };

  // Who is typing. It changes with the login, and each time that anyone signs out.
  const author = () => `${window.gradio_config?.username} ${recall("specgui-signed-out")}`, arrived = author();
  function leaveIfSignedOut() {
    if (author() !== arrived) location.reload();
  }
  for (const event of ["storage", "pageshow"]) window.addEventListener(event, leaveIfSignedOut);

  // Gradio reloads the page by itself when a lost server comes back.
  window.addEventListener("pagehide", () => {
    const unsent = author() === arrived ? one("#message textarea")?.value : "";
    try { sessionStorage.setItem("specgui-unsent", `${arrived}\n${unsent ?? ""}`); } catch { /* see above */ }
  });
  function restoreUnsent() {
    const box = one("#message textarea"), kept = recall("specgui-unsent") ?? "";
    const unsent = kept.startsWith(`${arrived}\n`) && kept.slice(arrived.length + 1);
    if (!unsent || box.value) return;
    box.value = unsent;
    box.dispatchEvent(new Event("input", { bubbles: true }));
  }

  // The chat follows a growing reply only while the reader is at its end.
  let following = true, lastTop = 0;
  function follow() {
    const chat = one("#chat");
    if (chat && following) chat.scrollTop = lastTop = chat.scrollHeight - chat.clientHeight;
  }
  document.addEventListener("scroll", ({ target }) => {
    if (target.id !== "chat") return;
    if (target.scrollHeight - target.scrollTop - target.clientHeight < 30) following = true;
    else if (target.scrollTop < lastTop - 2) following = false;
    lastTop = target.scrollTop;
  }, true);

  async function copy(text, button) {
    if (navigator.clipboard) await navigator.clipboard.writeText(text);
    else { // there is no clipboard API over plain HTTP
      const box = Object.assign(document.body.appendChild(document.createElement("textarea")), { value: text });
      box.select();
      document.execCommand("copy");
      box.remove();
    }
    button.dataset.done = "";
    setTimeout(() => delete button.dataset.done, 1200);
  }

  function edit(article, send) {
    const form = document.createElement("form");
    form.className = "editor";
    form.innerHTML = '<textarea aria-label="Edit the message" rows="5"></textarea>' +
      '<div><button type="reset">Cancel</button><button type="submit">Save</button></div>';
    const box = form.firstChild;
    box.value = article.dataset.raw;
    form.onreset = () => form.remove();
    form.onsubmit = (event) => {
      event.preventDefault();
      following = true;
      send({ action: "edit", id: article.dataset.id, text: box.value });
    };
    article.append(form);
    box.focus();
  }

  function replayRace(card) {
    const parts = [...card.querySelectorAll("[data-at]")], started = performance.now();
    card.replaying = started;
    (function frame() {
      const now = (performance.now() - started) / 1000;
      for (const part of parts) part.classList.toggle("arrived", part.dataset.at <= now);
      for (const lane of card.querySelectorAll(".tokens")) {
        const latest = [...lane.querySelectorAll(".arrived")].pop();
        if (latest) lane.scrollTop = latest.offsetTop + latest.offsetHeight - lane.clientHeight + 12;
      }
      if (card.replaying === started && parts.some((part) => part.dataset.at > now)) requestAnimationFrame(frame);
    })();
  }

  const localActions = {
    copy: (button) => copy(button.closest("article").dataset.raw, button),
    "copy-code": (button) => copy(button.closest(".code").querySelector("code").textContent, button),
    edit: (button, send) => edit(button.closest("article"), send),
    "replay-race": (button) => replayRace(button.closest(".race")),
    owner() {
      const token = prompt("The owner's token, as printed when the server started");
      if (token === null) return;
      keepToken(token.trim());
      location.reload();
    },
    "sign-out": () => location.assign(`${window.gradio_config.root}/logout`),
    rename(button, send) {
      const row = button.closest("li"), text = prompt("Rename this chat", row.firstChild.textContent);
      if (text) send({ action: "rename", id: row.dataset.id, text });
    },
    delete(button, send) {
      const row = button.closest("li");
      if (confirm(`Delete "${row.firstChild.textContent}" for good?`)) send({ action: "delete", id: row.dataset.id });
    },
  };

  function closeSidebars() {
    for (const toggle of document.querySelectorAll(".sidebar.open .toggle-button")) toggle.click();
  }
  narrow.addEventListener("change", () => narrow.matches && closeSidebars());

  // See ui/feeds.py. If the feed fails, the server goes back to drawing through Gradio.
  function followFeed(name, draw) {
    const source = new EventSource(`${window.gradio_config.root}/page/feeds/${name}`);
    let html = "";
    source.onerror = () => source.close();
    source.onmessage = ({ data }) => {
      const [kept, rest] = JSON.parse(data);
      draw(html = html.slice(0, kept) + rest);
    };
  }

  function connect(element, watch, send) {
    const unfolded = new Map(); // a redraw would undo the reader's opening or closing of the thinking
    const unfold = () => unfolded.forEach((open, index) => element.querySelectorAll("details")[index]?.toggleAttribute("open", open));
    let followed;
    element.addEventListener("click", ({ target }) => {
      const summary = target.closest("summary"), button = target.closest("button");
      if (summary && element.closest("#live")) {
        unfolded.set([...element.querySelectorAll("summary")].indexOf(summary), !summary.parentElement.open);
      }
      if (button?.dataset.local) localActions[button.dataset.local](button, send);
      if (!button?.dataset.action) return;
      following = button.dataset.action !== "earlier";
      if (button.dataset.action === "open" && narrow.matches) closeSidebars();
      send({ ...button.dataset });
    });
    watch("value", () => {
      const open = element.querySelector("[data-conversation]"), race = element.querySelector(".race .verdict");
      if (open) remember("specgui-conversation", conversation = open.dataset.conversation);
      const seen = one("#status [data-changes]")?.dataset.changes;
      if (Number(open?.dataset.changes) > Number(seen)) document.dispatchEvent(new Event("specgui-stale"));
      if (race) replayRace(race.closest(".race"));
      if (!element.querySelector("article")) unfolded.clear();
      unfold();
      const feed = element.querySelector("[data-feed]")?.dataset.feed;
      if (feed && feed !== followed) followFeed(followed = feed, (html) => {
        const holder = element.querySelector(`[data-feed="${feed}"]`);
        if (holder) holder.innerHTML = html;
        unfold();
      });
    });
    new ResizeObserver(follow).observe(element);
  }

  document.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && event.target.closest("#message") && !event.shiftKey) following = true;
    if (event.key !== "Escape") return;
    const editor = event.target.closest(".editor");
    if (editor) editor.remove();
    else for (const stop of document.querySelectorAll("#stop, #notebook-stop")) stop.click();
  });
  document.addEventListener("click", ({ target }) => {
    if (target.closest("#send, #race")) following = true;
    if (target.closest("#new-chat") && narrow.matches) closeSidebars();
  });

  document.addEventListener("pointerover", ({ target }) => {
    const owner = target.closest?.("[data-tip]");
    const tip = one("#tip") ?? Object.assign(document.body.appendChild(document.createElement("div")), { id: "tip", role: "tooltip" });
    tip.hidden = !owner;
    if (!owner) return;
    tip.textContent = owner.dataset.tip;
    const box = owner.getClientRects()[0], fitsAbove = box.top > tip.offsetHeight + 12;
    tip.style.left = `${Math.max(8, Math.min(box.left, innerWidth - tip.offsetWidth - 8))}px`;
    tip.style.top = `${fitsAbove ? box.top - tip.offsetHeight - 6 : box.bottom + 6}px`;
  });

  window.specgui = {
    connect,
    // Another tab or visitor may have changed the model. It is checked when the user returns, or the chat is redrawn.
    followModel(element, watch, send) {
      const check = () => send({ seen: element.querySelector("[data-changes]")?.dataset.changes });
      window.addEventListener("focus", check);
      document.addEventListener("specgui-stale", check);
    },
    followOtherTabs(element, watch, send) {
      let acted = 0; // closing the dialog of a rename or a deletion also returns the focus
      connect(element, watch, (data) => { acted = Date.now(); send(data); });
      window.addEventListener("focus", () => {
        if (one("[data-conversation]") && Date.now() - acted > 1000) send({ action: "catch-up" });
      });
    },
    remembered() {
      restoreUnsent();
      const theme = recall("specgui-theme");
      if (theme) document.body.classList.toggle("dark", theme === "dark");
      if (narrow.matches) closeSidebars();
      return recall("specgui-conversation") ?? "";
    },
    toggleTheme: () => remember("specgui-theme", document.body.classList.toggle("dark") ? "dark" : "light"),
    download(name, text) {
      if (!name) return;
      const href = URL.createObjectURL(new Blob([text]));
      Object.assign(document.createElement("a"), { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60000);
    },
  };
})();
