"use strict";
document.documentElement.classList.add("scripts");
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

// Series: a key that is hidden is hidden in every figure.
const hiddenKeys = new Set();
const isHidden = (keys) => keys.some((key) => hiddenKeys.has(key));
const alone = document.getElementById("alone");
const tipsOf = (svg) => (svg.tips ??= JSON.parse(svg.dataset.tips));
const shownMarks = (svg) => tipsOf(svg).flatMap(([keys, marks]) => (isHidden(keys) ? [] : marks));

function showSeries(pointedAt = alone?.value) {
  for (const svg of all("svg[data-tips]")) {
    const groups = all("[data-keys]", svg).map((group) => [group, group.dataset.keys.split(" ")]);
    const present = groups.some(([, keys]) => keys.includes(pointedAt) && !isHidden(keys));
    for (const [group, keys] of groups) {
      group.style.display = isHidden(keys) ? "none" : "";
      group.style.opacity = present && !keys.includes(pointedAt) ? 0.2 : "";
      group.classList.toggle("pointed", keys.includes("others") && keys.includes(pointedAt) && pointedAt !== "others");
    }
  }
  for (const part of all("[data-run]")) part.hidden = hiddenKeys.has(part.dataset.run);
}
function redrawFrontier() {
  const path = document.querySelector("#figure-pareto [data-keys='frontier'] path");
  if (!path) return;
  const valid = tipsOf(path.ownerSVGElement).flatMap(([keys, marks]) => (isHidden(keys) || keys.includes("invalid") ? [] : marks));
  const frontier = [];
  for (const [x, y] of valid.sort((one, other) => other[0] - one[0] || one[1] - other[1])) {
    if (!frontier.length || y < frontier.at(-1)[1]) frontier.push([x, y]);
  }
  path.setAttribute("d", frontier.length ? `M${frontier.flat().join(" ")}` : "");
}
function hiddenKeysChanged() {
  for (const button of all("button[data-key]")) button.setAttribute("aria-pressed", !hiddenKeys.has(button.dataset.key));
  redrawFrontier();
  showSeries();
}
for (const button of all("button[data-key]")) {
  const key = button.dataset.key;
  button.title = "Hide or show this in every figure";
  button.addEventListener("click", () => {
    hiddenKeys.delete(key) || hiddenKeys.add(key);
    hiddenKeysChanged();
  });
  button.addEventListener("pointerenter", (event) => event.pointerType === "mouse" && showSeries(key));
  button.addEventListener("pointerleave", () => showSeries());
}
alone?.addEventListener("change", () => {
  hiddenKeys.clear();
  for (const { value } of alone.options) if (alone.value && value && value !== alone.value) hiddenKeys.add(value);
  hiddenKeysChanged();
});

// Exact values: those of the nearest mark, so that a finger will do, and of all that lie under it.
const MOST_TIPS = 5;
const tip = document.getElementById("tip");
const ring = document.createElementNS(document.querySelector("svg")?.namespaceURI ?? null, "circle");
ring.setAttribute("r", 5.5);
ring.setAttribute("class", "ring");
function hideTip() {
  tip.hidden = true;
  ring.remove();
}
function showTip(svg, [x, y], texts) {
  ring.setAttribute("cx", x);
  ring.setAttribute("cy", y);
  svg.append(ring);
  const more = texts.length > MOST_TIPS ? [`and ${texts.length - MOST_TIPS} more: the arrow keys reach each`] : [];
  tip.replaceChildren(...[...texts.slice(0, MOST_TIPS), ...more].map((textContent) => Object.assign(document.createElement("p"), { textContent })));
  tip.hidden = false;
  const at = new DOMPoint(x, y).matrixTransform(svg.getScreenCTM());
  const above = at.y - tip.offsetHeight - 16;
  tip.style.left = `${Math.max(4, Math.min(at.x + 12, document.documentElement.clientWidth - tip.offsetWidth - 4))}px`;
  tip.style.top = `${above > 0 ? above : Math.max(0, Math.min(at.y + 20, innerHeight - tip.offsetHeight))}px`;
}
for (const svg of all("svg[data-tips]")) {
  const showNearest = (event) => {
    const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const distance = (mark) => Math.hypot(mark[0] - at.x, mark[1] - at.y);
    const [nearest, ...near] = shownMarks(svg).filter((mark) => distance(mark) <= 24).sort((one, other) => distance(one) - distance(other));
    if (!nearest) return hideTip();
    const under = near.filter(([x, y]) => Math.hypot(x - nearest[0], y - nearest[1]) <= 2.5);
    showTip(svg, nearest, [...new Set([nearest, ...under].map((mark) => mark[2]))]);
  };
  svg.addEventListener("pointermove", showNearest);
  svg.addEventListener("pointerdown", showNearest);
  svg.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && hideTip());

  let place = -1;
  svg.tabIndex = 0;
  svg.ariaLabel += ". The arrow keys read its values.";
  svg.addEventListener("blur", hideTip);
  svg.addEventListener("keydown", (event) => {
    if (event.key === "Escape") return hideTip();
    const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    const marks = shownMarks(svg).filter((mark, index, others) => mark[2] !== others[index - 1]?.[2]);
    if (!step || !marks.length) return;
    event.preventDefault();
    place = ((place < 0 && step < 0 ? 0 : place) + step + marks.length) % marks.length;
    showTip(svg, marks[place], [marks[place][2]]);
  });
}
addEventListener("scroll", hideTip, { passive: true });

for (const button of all("button.copy")) {
  button.addEventListener("click", async () => {
    const text = button.nextElementSibling;
    getSelection().selectAllChildren(text);
    // Without a clipboard, as on a page sent over plain HTTP, the text at least stays selected.
    button.textContent = await navigator.clipboard?.writeText(text.textContent).then(() => "Copied", () => null) ?? "Selected";
  });
  button.addEventListener("blur", () => (button.textContent = "Copy"));
}

// Tables sort by any column. Cells with no figure go last either way.
for (const header of all("thead th")) {
  const table = header.closest("table");
  if (table.tBodies[0].rows.length < 2 || !header.textContent) continue;
  const button = document.createElement("button");
  button.type = "button";
  button.append(...header.childNodes);
  header.append(button);
  header.addEventListener("click", () => {
    const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of all("th", table)) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const rows = [...table.tBodies[0].rows].sort((...pair) => {
      const [one, other] = pair.map((row) => row.cells[header.cellIndex]);
      const [first, second] = [one.dataset.value, other.dataset.value];
      if (first && second) return sign * (first - second);
      if (first || second) return first ? -1 : 1;
      return sign * one.textContent.trim().localeCompare(other.textContent.trim(), "en", { numeric: true });
    });
    table.tBodies[0].append(...rows);
  });
}

for (const button of all("button[data-tab]")) {
  button.addEventListener("click", () => {
    const tabbed = button.closest(".tabbed");
    for (const other of all("button[data-tab]", tabbed)) other.setAttribute("aria-pressed", other === button);
    all(".charts", tabbed).forEach((pane, index) => pane.classList.toggle("closed", index !== Number(button.dataset.tab)));
  });
}
for (const button of all("button.unfold")) {
  button.addEventListener("click", () => {
    button.previousElementSibling.classList.remove("folded");
    button.remove();
  });
}

// Paper has no way to open a section.
let openedForPrint = [];
addEventListener("beforeprint", () => {
  openedForPrint = all("details.printed:not([open])");
  for (const details of openedForPrint) details.open = true;
});
addEventListener("afterprint", () => openedForPrint.forEach((details) => (details.open = false)));
