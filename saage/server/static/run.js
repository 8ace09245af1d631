// The run's page: its log, and what is selected and scrolled to.
import { followLog } from "./log.js";

const main = document.getElementById("main");
const isNarrow = () => matchMedia("(max-width: 56rem)").matches;

export function arrive() {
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
  if (new URLSearchParams(location.search).has("step")) revealStep();
  showLatestMessage();
}

/** On a phone the panel lies below the steps. */
export function revealStep() {
  if (isNarrow()) document.getElementById("panel").scrollIntoView();
}

let messages = 0;
function showLatestMessage() {
  const list = document.getElementById("messages");
  if (list && list.childElementCount !== messages) list.scrollTop = list.scrollHeight;
  messages = list?.childElementCount;
}

// A live agent's list of turns is replaced as it grows, and the choice among them must stay.
let turn;
main.addEventListener("change", ({ target }) => target.matches(".fork [name=step]") && (turn = target));

/** Following to a new attempt would replace the fork form, and what was typed in it. */
function stayWhileForking() {
  if (main.querySelector(".fork[open]")) main.querySelector("[data-version^=follows-]")?.remove();
}
main.addEventListener("toggle", stayWhileForking, true);

main.addEventListener("refreshed", () => {
  showLatestMessage();
  stayWhileForking();
  const turns = main.querySelector(".fork select[name=step]");
  if (turns && turn && [...turns.options].some(({ value }) => value === turn.value)) turns.value = turn.value;
  // The selection has followed its step to a new attempt, so the address does too.
  const step = document.getElementById("panel")?.dataset.moved, query = new URLSearchParams(location.search);
  if (!step) return;
  query.set("step", step);
  history.replaceState(null, "", `?${query}`);
});

document.addEventListener("sent", ({ target, detail }) => {
  if (target.id === "message" && target.elements.text.value === detail.body.text) target.elements.text.value = "";
});
