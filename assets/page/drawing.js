// Puts parts into their holders, and touches no node that has not changed. So selections, focus and typing last.
import { address, all, make, meta, one } from "./browser.js";

const NOTHING = Object.freeze([]);
// No links or styles from a formula, and no macro or size without bound.
const KATEX_OPTIONS = { trust: false, strict: "ignore", maxExpand: 1000, maxSize: 30 };

export function draw(itemsOf, root = document) {
  for (const holder of all("[data-part]", root)) {
    const items = itemsOf(holder.dataset.part) ?? NOTHING;
    if (holder.items === items || !holder.isConnected) continue;
    fill(holder, holder.items = items);
    draw(itemsOf, holder);
  }
}

function fill(holder, items) {
  let start = 0;
  while (start < items.length && holder.children[start]?.source === items[start]) start++;
  const spare = new Set([...holder.children].slice(start)), wanted = items.slice(start), stillWanted = new Set(wanted);
  const take = (suits) => {
    for (const old of spare) if (suits(old)) return spare.delete(old) && old;
  };
  const placed = wanted.map((source) => {
    const same = take((old) => old.source === source);
    if (same) return same;
    const fresh = make("template", { innerHTML: source }).content.firstElementChild;
    const like = take((old) => !stillWanted.has(old.source) && old.tagName === fresh.tagName && keyOf(old) === keyOf(fresh));
    if (like) morph(like, fresh);
    else drawMaths(fresh);
    return Object.assign(like ?? fresh, { source });
  });
  for (const old of spare) old.remove();
  placed.forEach((element, index) => {
    if (holder.children[start + index] !== element) holder.insertBefore(element, holder.children[start + index] ?? null);
  });
}

const keyOf = (element) => element.dataset.key ?? element.dataset.part ?? element.id;

function morph(old, fresh) {
  const wasHolder = "part" in old.dataset;
  // The reader opens and closes folds. The server does so only when one changes its kind.
  if (old.tagName === "DETAILS" && old.className === fresh.className) fresh.open = old.open;
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  if ("part" in fresh.dataset && wasHolder) return;
  if (wasHolder) Object.assign(old, { items: null }).replaceChildren();
  const children = [...fresh.childNodes];
  children.forEach((child, index) => {
    const there = old.childNodes[index];
    if (there?.nodeName !== child.nodeName || isFormula(there) || isFormula(child)) {
      if (isFormula(child) && there?.latex === child.textContent && there.classList.contains("display") === child.classList.contains("display")) return;
      drawMaths(child);
      there ? there.replaceWith(child) : old.append(child);
    } else if (child.nodeType !== Node.TEXT_NODE) morph(there, child);
    else if (!child.data.startsWith(there.data)) there.data = child.data;
    else if (child.length > there.length) there.appendData(child.data.slice(there.length));
  });
  while (old.childNodes.length > children.length) old.lastChild.remove();
}

const isFormula = (node) => node.classList?.contains("math");

async function drawMaths(node) {
  const formulas = isFormula(node) ? [node] : node.querySelectorAll ? all(".math", node) : [];
  if (!formulas.length) return;
  for (const formula of formulas) formula.latex = formula.textContent;
  const [script, style] = meta("katex").split(" ").map(address);
  if (!one("#katex-style")) document.head.append(make("link", { id: "katex-style", rel: "stylesheet", href: style }));
  const { default: katex } = await import(script);
  for (const formula of formulas) {
    try {
      formula.innerHTML = katex.renderToString(formula.latex, { ...KATEX_OPTIONS, displayMode: formula.classList.contains("display") });
      formula.classList.add("drawn");
      if (formula.scrollWidth > formula.clientWidth) formula.tabIndex = 0;
    } catch { /* its source stays */ }
  }
}
