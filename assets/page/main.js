// Starts the page, and says what each of its buttons does in the browser. ui/actions.py has those for the server.
import { address, all, chooseFiles, copy, download, newId, one, recall, remember, whenThere } from "./browser.js";
import { Composer } from "./composer.js";
import { request } from "./identity.js";
import { followReplies, replayRace } from "./motion.js";
import { connectPickers } from "./pickers.js";
import { defineThumbnails, openPicture } from "./pictures.js";
import { Tab } from "./tab.js";

const BOXES = { "#message textarea": "message", "#system-prompt textarea": "system_prompt", "#notebook textarea": "notebook" };
const SEARCH_MS = 200;
const narrow = matchMedia("(max-width: 1150px)"); // open sidebars would leave the chat too little room

// `wire` sends an action through Gradio, and is given the answer. See ui/page.py.
export async function start(wire) {
  await Promise.all(["#message textarea", "#send", "#stop", "#search input", "#history"].map(whenThere));
  const tab = new Tab(wire), composer = new Composer(tab), setFollowing = followReplies();
  for (const [selector, field] of Object.entries(BOXES)) whenThere(selector).then((box) => tab.fields.claim(box, field));
  if (recall("theme")) document.body.classList.toggle("dark", recall("theme") === "dark");
  narrow.addEventListener("change", closeSidebars);
  closeSidebars();
  connectPickers(tab);
  defineThumbnails();
  connectControls(tab, localActions(tab, composer), setFollowing);
  for (const event of ["opened", "sending"]) tab.addEventListener(event, () => setFollowing(true));
  tab.addEventListener("drawn", () => {
    const verdict = one(".race .verdict");
    if (verdict && !verdict.replaying) replayRace(verdict);
  });
  tab.feed.open();
}

function localActions(tab, composer) {
  const { notices, view } = tab;
  const open = (id) => {
    tab.open(id);
    showChat();
  };
  const bringIn = (kind) => async () => {
    for (const file of await chooseFiles(false)) tab.upload(kind, file, newId());
    if (kind === "chats") showChat();
  };
  return {
    send: () => composer.send(),
    stop: () => tab.act({ action: "stop" }),
    attach: async () => composer.attach(await chooseFiles(true)),
    example: (button) => composer.send(button.textContent),
    "notebook-go": () => tab.act({ action: "notebook" }),
    "notebook-stop": () => tab.act({ action: "notebook-stop" }),
    "new-chat"() {
      if (tab.place.id) tab.act({ action: "hand-on" });
      open("");
    },
    open: (link) => open(link.dataset.id),
    async rename(button) {
      const text = await notices.ask("Rename this chat", one("a", button.closest(".entry")).title);
      if (text) tab.act({ action: "rename", id: button.dataset.id, text });
    },
    more: () => tab.look({ listed: view.listed + 200 }),
    earlier: () => tab.look({ shown: view.shown + 100 }),
    import: bringIn("chats"),
    async export(button) {
      const menu = Object.assign(button.closest("details"), { open: false });
      one("summary", menu).focus();
      await tab.inTurn(() => tab.fields.save()).then(() => request("export", { kind: button.dataset.id, chat: tab.place.id }))
        .then(download).catch((error) => notices.fault(error.message));
    },
    copy: (button) => copy(button.closest("article").dataset.raw, button),
    "copy-code": (button) => copy(one("code", button.closest(".code")).textContent, button),
    edit: (button) => composer.edit(button.closest("article")),
    "cancel-edit": (button) => composer.cancelEdit(button.closest(".editor")),
    lens: ({ dataset: { id } }) => tab.look({ lens: view.lens.includes(id) ? view.lens.replace(id, "") : view.lens + id }),
    prompt: ({ dataset: { id } }) => tab.look({ prompt: id === view.prompt ? "" : id }),
    picture: (button) => openPicture(button).catch((error) => notices.fault(error.message)),
    "replay-race": (button) => replayRace(button.closest(".verdict")),
    reset({ dataset: { id } }) {
      tab.fields.set(id, null);
      tab.fields.saveNow();
    },
    "preset-file": bringIn("preset"),
    async "save-preset"(button) {
      const text = await notices.ask("Save these settings and the system prompt as", button.dataset.id);
      if (text) tab.act({ action: "save-preset", text });
    },
    owner: async () => tab.identity.offer((await notices.ask("The owner's token, as printed when the server started", ""))?.replace(/.*#owner=/, "").trim()),
    "sign-out": () => location.assign(address("logout")),
    theme: () => remember("theme", document.body.classList.toggle("dark") ? "dark" : "light"),
  };
}

function connectControls(tab, local, setFollowing) {
  document.addEventListener("click", (event) => {
    for (const menu of all(".menu[open]")) if (!menu.contains(event.target)) menu.open = false;
    if (event.target.closest("#models-tab-button") && !tab.view.models) tab.look({ models: true });
    const button = event.target.closest("button, a[data-local]"), isForNewTab = event.ctrlKey || event.metaKey || event.shiftKey;
    const { action, id, local: name = button?.id } = button?.dataset ?? {};
    if (!(action || Object.hasOwn(local, name)) || button.href && isForNewTab) return;
    event.preventDefault();
    // What opens in place stays under the reader's eye. What writes at the end takes them there.
    if (["lens", "prompt", "earlier"].includes(name) || action === "race") setFollowing(isNearEnd(button));
    else if (["regenerate", "continue", "replay", "edit", "answer", "send", "allow", "deny"].includes(action)) setFollowing(true);
    if (action === "regenerate") focusMessage(); // or where it ends up would depend on the reply's speed
    action ? tab.act({ action, id }) : local[name](button);
  });
  document.addEventListener("change", ({ target }) => {
    if (!target.dataset.change) return;
    target.isBeingTyped = true; // or it would jump back while the server is asked
    tab.act({ action: target.dataset.change, text: target.value }).then(() => {
      target.isBeingTyped = false;
      tab.draw();
    });
  });
  document.addEventListener("submit", (event) => {
    if (!event.target.dataset.submit) return;
    event.preventDefault();
    tab.act({ action: event.target.dataset.submit, text: event.target.text.value });
  });
  let searching;
  one("#search input").addEventListener("input", ({ target }) => {
    clearTimeout(searching);
    searching = setTimeout(() => tab.look({ search: target.value.slice(0, 500) }), SEARCH_MS);
  });
}

const isNearEnd = (button) => button.closest("article") === all("#history article").pop() && button.dataset.local !== "lens";

function showChat() {
  closeSidebars();
  one("#views [role=tab]").click();
  focusMessage();
}

function focusMessage() {
  if (matchMedia("(hover: none)").matches) return; // a keyboard would cover the chat
  const focus = () => one("#message textarea").focus();
  one("#chat").offsetParent ? focus() : requestAnimationFrame(focus);
}

function closeSidebars() {
  if (narrow.matches) for (const toggle of all(".sidebar.open .toggle-button")) toggle.click();
}
