// A chat's message box, whose draft outlasts a reload, and a page that follows the reply.
import "./forms.js"; // first, or an early Enter would reload the page and send nothing

const main = document.getElementById("main");
const box = main.querySelector("[data-draft]");
const key = `saage draft ${box.dataset.draft}`;
const hasKeyboard = !matchMedia("(pointer: coarse)").matches;
let sent = "", follows = true;

try {
  box.value ||= localStorage.getItem(key) ?? "";
} catch {} // storage may be switched off

function keep() {
  try {
    if (box.value) localStorage.setItem(key, box.value);
    else localStorage.removeItem(key);
  } catch {}
}

box.addEventListener("input", keep);
box.addEventListener("keydown", (event) => {
  const isPlain = !(event.shiftKey || event.ctrlKey || event.metaKey || event.altKey || event.isComposing);
  if (event.key !== "Enter" || !isPlain || !hasKeyboard) return;
  event.preventDefault();
  box.form.querySelector("button.primary").click();
});
box.form.addEventListener("submit", (event) => {
  if (box.value.trim()) return;
  event.preventDefault();
  event.stopPropagation();
  box.focus();
});
box.form.addEventListener("sending", () => (sent = box.value));
box.form.addEventListener("sent", () => {
  // What was typed while it was on its way is the next message.
  if (box.value.startsWith(sent)) box.value = box.value.slice(sent.length);
  keep();
  follows = true;
});

if (main.matches(".chat")) {
  const page = document.documentElement;
  // A second card must not move the first from under the pointer.
  const openCards = () => main.querySelectorAll(".gate:not([data-version=receipt])").length;
  const toEnd = () => follows && openCards() < 2 && scrollTo(0, page.scrollHeight);
  let top = 0;
  addEventListener("scroll", () => {
    const isAtEnd = page.scrollHeight - scrollY - innerHeight < 40;
    follows = isAtEnd || (follows && scrollY >= top);
    top = scrollY;
  });
  main.addEventListener("click", ({ target }) => (follows &&= !target.closest("summary, #earlier")));
  main.addEventListener("refreshed", toEnd);
  main.addEventListener("sent", ({ target }) => target.id === "stop" && box.focus());
  toEnd();
  if (hasKeyboard) box.focus({ preventScroll: true });
}
