// Starts the page's parts, and gives it its keys.
import "./forms.js";
import "./gates.js";
import { go, keepFresh } from "./live.js";
import { arrive, revealStep } from "./run.js";

const main = document.getElementById("main");
if (main.dataset.refresh) keepFresh();
arrive();

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='?']");
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    go(link.getAttribute("href")).then(() => reveal(link));
  }
});

function reveal(link) {
  if ("top" in link.dataset) scrollTo(0, 0);
  // Not for a tab, nor for a square that did not fail: those are stepped through in place.
  const isBrowsing = link.closest(".tabs, .jump") || link.matches(".cells a:not(.failed, .partial)");
  if (new URLSearchParams(link.search).has("step") && !isBrowsing) revealStep();
}

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (target.closest("input, textarea, select, dialog")) return;
  const side = { ArrowLeft: "previousElementSibling", ArrowRight: "nextElementSibling" }[key];
  if (side && target.matches(".cells a")) {
    target[side]?.focus();
    if (target[side]) go(target[side].getAttribute("href"));
  } else if (key === "j" || key === "k") {
    const stops = [...document.querySelectorAll("[data-walk]")];
    stops[Math.max(stops.indexOf(target) + (key === "j" ? 1 : -1), 0)]?.focus();
  } else if (key === "/") {
    document.querySelector("[data-search]")?.focus();
  } else if (key === "Escape") {
    document.getElementById("unselect")?.click();
  } else {
    return;
  }
  event.preventDefault();
});
