// Starts the page's parts, and gives it its keys.
import "./forms.js";
import "./gates.js";
import { followLog } from "./log.js";
import { go, keepFresh } from "./live.js";

const main = document.getElementById("main");
if (main.dataset.refresh) keepFresh();
arrive();

function arrive() {
  // A long run's page comes before its steps do.
  if (main.querySelector("[data-version=reading]")) main.addEventListener("refreshed", arrive, { once: true });
  const log = document.getElementById("log");
  if (!log) return;
  followLog(log, main);
  // Only now: from here on, where the steps are scrolled to is the reader's business.
  const step =
    main.querySelector(".node[aria-current]") ??
    main.querySelector("#graph li:is(.running, .waiting, .failed):not(.group)");
  const pane = step?.closest(".pane");
  if (pane) pane.scrollTop = step.getBoundingClientRect().bottom - pane.getBoundingClientRect().bottom + 24;
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='?']");
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    go(link.getAttribute("href")).then(() => reveal(link));
  }
});

function reveal(link) {
  if ("top" in link.dataset) scrollTo(0, 0);
  // On a phone the panel lies below the steps.
  if (link.matches(".node") && matchMedia("(max-width: 56rem)").matches) {
    document.getElementById("panel").scrollIntoView();
  }
}

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (target.closest("input, textarea, select, dialog")) return;
  const side = { ArrowLeft: "previousElementSibling", ArrowRight: "nextElementSibling" }[key];
  if (side && target.matches(".cells a")) {
    target[side]?.focus();
    target[side]?.click();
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
