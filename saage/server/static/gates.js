// The cards of gates and questions. A card stands for one asking, and never moves under a person:
// new ones come after it, it stays as a receipt, and the page scrolls to make up for all else.
import "./comments.js";
import { refresh } from "./live.js";

const main = document.getElementById("main");
const RECEIPTS = { approve: ["Approved", "good"], reject: ["Rejected", "bad"], say: ["Answered", "good"] };
const ARRIVAL_MS = 500; // a click this soon was meant for what was there before
const TREMBLE_PX = 5;
const cardsIn = (part) => [...part.querySelectorAll(".gate[data-gate]")];
const keyOf = (card) => `${card.dataset.job} ${card.dataset.gate}`;
let known, held, pointer;
let unmet = new Map(); // cards that have come since the pointer moved, and where it rested

main.addEventListener("refreshing", ({ detail: page }) => {
  const cards = cardsIn(main), asked = new Map(cardsIn(page).map((card) => [keyOf(card), card]));
  const seen = cards.filter(isInView), still = seen.find((card) => card.matches(":hover")) ?? seen[0];
  held = still && { card: still, top: still.getBoundingClientRect().top };
  known = new Set(cards);
  const parents = cards.map(
    (card) => asked.get(keyOf(card))?.parentElement ?? page.getElementById(card.parentElement.id),
  );
  for (const card of cards) asked.get(keyOf(card))?.remove();
  const places = new Map();
  for (const [number, card] of cards.entries()) {
    if (page.getElementById(card.id)) card.id = `gate-${keyOf(card)}`; // its gate asks again
    const parent = parents[number];
    if (!parent) continue;
    update(card, asked.get(keyOf(card)));
    if (!places.has(parent)) {
      const index = [...card.parentElement.children].indexOf(card);
      places.set(parent, parent.querySelector(":scope > .gate") ?? parent.children[index] ?? null);
    }
    parent.insertBefore(card.cloneNode(), places.get(parent)); // of the same version, so it is left alone
  }
});

main.addEventListener("refreshed", () => {
  if (held?.card.isConnected) moveTo(held.card, held.top);
  else document.documentElement.style.minHeight = "";
  for (const card of cardsIn(main)) if (!known.has(card)) arrive(card);
});

function update(card, next) {
  const { dataset } = card;
  if (next && dataset.gone) {
    dataset.gone = ""; // the run never took its answer
    setReceipt(card, "", "");
  }
  if (next && !dataset.receipt) card.querySelector("time").textContent = next.querySelector("time").textContent;
  if (next || dataset.gone || (card.ariaBusy && !dataset.receipt)) return;
  dataset.gone = "true";
  if (!dataset.receipt) closeAsOthersLeftIt(card);
}

function isInView(card) {
  const { top, bottom } = card.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

/** By scrolling, with room made below or above where the page has none. */
function moveTo(card, top) {
  const off = () => card.getBoundingClientRect().top - top;
  if (Math.abs(off()) < 0.5) return;
  const first = cardsIn(card.parentElement)[0];
  first.style.marginTop = "";
  const pane = paneOf(card.parentElement);
  if (!pane) document.documentElement.style.minHeight = `${scrollY + off() + innerHeight}px`;
  (pane ?? window).scrollBy(0, off());
  // Twice, since the first margin may merge with the one above it.
  for (let margin = 0, tries = 2; tries-- && off() <= -0.5; ) first.style.marginTop = `${(margin -= off())}px`;
}

function paneOf(element) {
  if (element === document.body) return null;
  return /auto|scroll/.test(getComputedStyle(element).overflowY) ? element : paneOf(element.parentElement);
}

function arrive(card) {
  card.animate({ opacity: [0.3, 1], pointerEvents: ["none", "none"] }, ARRIVAL_MS);
  if (pointer) unmet.set(card, pointer);
}

addEventListener("pointermove", ({ clientX: x, clientY: y, pointerType }) => {
  pointer = pointerType === "touch" ? undefined : { x, y };
  unmet = new Map([...unmet].filter(([, at]) => Math.hypot(at.x - x, at.y - y) < TREMBLE_PX));
});

main.addEventListener("click", (event) => {
  const button = event.target.closest(".gate button");
  if (!button) return;
  const card = button.form;
  if (event.detail && event.pointerType !== "touch" && unmet.has(card)) {
    event.preventDefault();
    card.querySelector(".problem").textContent = "This card came up under the pointer. Move the pointer to answer it.";
  } else if (button.matches(".primary") && card.elements.gate) {
    askFirst(button, doubtOf(card, !event.isTrusted && document.activeElement === card.elements.note));
  }
});

function doubtOf(card, isFromNote) {
  if (localStorage.getItem(`comments ${keyOf(card)}`)) {
    return "You have comments on its changes. They go into the approval's note, and nobody is asked to act on them.";
  }
  return isFromNote && card.elements.note.value.trim() ? "Your note goes with the approval. To reject with it, go back and press Reject." : "";
}

function askFirst({ dataset }, why) {
  Object.assign(dataset, { ask: why && "Approve this gate?", why, yes: "Approve anyway" });
}

// Ctrl+Enter presses the button that has the focus or, in a field, its form's main button.
document.addEventListener("keydown", (event) => {
  const { key, ctrlKey, metaKey, target } = event;
  if (key !== "Enter" || !(ctrlKey || metaKey) || !target.form || event.defaultPrevented) return;
  event.preventDefault();
  if (event.repeat) return;
  (target.matches("button") ? target : target.form.querySelector("button.primary"))?.click();
});

main.addEventListener("sent", ({ target: card, detail }) => {
  if (card.matches(".gate")) close(card, ...RECEIPTS[detail.address.split("/").pop()]);
});

main.addEventListener("refused", ({ target: card }) => card.matches(".gate") && refresh());

async function closeAsOthersLeftIt(card) {
  const { job, gate } = card.dataset;
  close(card, "No longer asked", "plain");
  const answer = await fetch(`/jobs/${job}/receipt?${new URLSearchParams({ gate })}`).catch(() => {});
  const approved = answer?.ok ? (await answer.json()).approved : null;
  if (approved === null || !card.dataset.gone) return;
  const how = card.elements.gate ? (approved ? ": approved" : ": rejected") : "";
  card.querySelector(".receipt").textContent = `Answered elsewhere${how}`;
}

function close(card, text, tone) {
  if (card.contains(document.activeElement)) card.focus({ preventScroll: true });
  const time = card.querySelector("time");
  time.textContent = `at ${new Date(time.dataset.at * 1000).toLocaleTimeString([], { timeStyle: "short" })}`;
  setReceipt(card, text, tone);
}

/** All that is on the card keeps its place, and what was typed can still be copied. */
function setReceipt(card, text, tone) {
  const field = card.querySelector("textarea"), label = card.elements.gate ? "Note" : "Answer";
  Object.assign(card.dataset, { receipt: tone, version: text ? "receipt" : `gates-${card.dataset.job}` });
  Object.assign(field, { readOnly: !!text, ariaLabel: text ? "What you wrote" : label });
  for (const button of card.querySelectorAll("button")) button.disabled = !!text;
  card.querySelector(".receipt").textContent = text;
}
