"use strict";
document.documentElement.classList.add("scripts");
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

// Series: a key that is hidden is hidden in every figure.
const hiddenKeys = new Set();
const isHidden = (keys) => keys.some((key) => hiddenKeys.has(key));
function showSeries(pointedAt) {
  for (const svg of all("svg[data-tips]")) {
    const groups = all("[data-keys]", svg).map((group) => [group, group.dataset.keys.split(" ")]);
    const present = groups.some(([, keys]) => keys.includes(pointedAt) && !isHidden(keys));
    for (const [group, keys] of groups) {
      group.style.display = isHidden(keys) ? "none" : "";
      group.style.opacity = present && !keys.includes(pointedAt) ? 0.2 : "";
    }
  }
}
for (const button of all("button[data-key]")) {
  const key = button.dataset.key;
  button.title = "Hide or show this in every figure";
  button.addEventListener("click", () => {
    hiddenKeys.delete(key) || hiddenKeys.add(key);
    for (const twin of all(`button[data-key="${key}"]`)) twin.setAttribute("aria-pressed", !hiddenKeys.has(key));
    showSeries();
  });
  button.addEventListener("pointerenter", (event) => event.pointerType === "mouse" && showSeries(key));
  button.addEventListener("pointerleave", () => showSeries());
}

// Exact values: those of the nearest mark, so that a finger will do.
const tip = document.getElementById("tip");
const ring = document.createElementNS(document.querySelector("svg")?.namespaceURI ?? null, "circle");
ring.setAttribute("r", 5.5);
ring.setAttribute("class", "ring");
function hideTip() {
  tip.hidden = true;
  ring.remove();
}
for (const svg of all("svg[data-tips]")) {
  let tips;
  const showNearest = (event) => {
    tips ??= JSON.parse(svg.dataset.tips);
    const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    let nearest, reach = 24;
    for (const mark of tips.flatMap(([keys, marks]) => (isHidden(keys) ? [] : marks))) {
      const distance = Math.hypot(mark[0] - at.x, mark[1] - at.y);
      if (distance <= reach) [nearest, reach] = [mark, distance];
    }
    if (!nearest) return hideTip();
    ring.setAttribute("cx", nearest[0]);
    ring.setAttribute("cy", nearest[1]);
    svg.append(ring);
    tip.textContent = nearest[2];
    tip.hidden = false;
    const above = event.clientY - tip.offsetHeight - 16;
    tip.style.left = `${Math.max(4, Math.min(event.clientX + 12, document.documentElement.clientWidth - tip.offsetWidth - 4))}px`;
    tip.style.top = `${above > 0 ? above : event.clientY + 20}px`;
  };
  svg.addEventListener("pointermove", showNearest);
  svg.addEventListener("pointerdown", showNearest);
  svg.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && hideTip());
}
addEventListener("scroll", hideTip, { passive: true });

// Tables sort by any column. Cells with no figure go last either way.
for (const header of all("thead th")) {
  const table = header.closest("table");
  if (table.tBodies[0].rows.length < 2) continue;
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
document.getElementById("intervals")?.addEventListener("change", (event) => {
  document.body.classList.toggle("intervals", event.target.checked);
});

// Paper has no way to open a section.
let openedForPrint = [];
addEventListener("beforeprint", () => {
  openedForPrint = all("details.printed:not([open])");
  for (const details of openedForPrint) details.open = true;
});
addEventListener("afterprint", () => openedForPrint.forEach((details) => (details.open = false)));
