// Fetches a diff's parts as they are wanted, and says what an undo or an apply did.
import { confirmed } from "./forms.js";
import { detail, refresh } from "./live.js";

const main = document.getElementById("main");
const nearing = new IntersectionObserver(
  (seen) => seen.forEach(({ isIntersecting, target }) => isIntersecting && fill(target)),
  { rootMargin: "800px" },
);
watch();
main.addEventListener("refreshed", watch);

function watch() {
  for (const gap of main.querySelectorAll(".gap[data-auto]")) nearing.observe(gap);
}

async function fill(gap) {
  if (gap.ariaBusy) return;
  gap.ariaBusy = "true";
  nearing.unobserve(gap);
  delete gap.dataset.auto; // if it fails, the reader tries again
  const line = +gap.elements.line?.value;
  try {
    const response = await fetch(gap.dataset.from + (line ? `&line=${line}` : ""));
    if (!response.ok) throw new Error(await detail(response));
    const part = Object.assign(document.createElement("template"), { innerHTML: await response.text() }).content;
    const rows = [...part.querySelectorAll(".row")], hadFocus = gap.contains(document.activeElement);
    gap.replaceWith(part);
    const row = rows.find(({ dataset }) => (dataset.new ?? dataset.old) >= line) ?? rows[0];
    if (row && (hadFocus || line)) Object.assign(row, { tabIndex: -1 }).focus({ preventScroll: true });
    if (line) row?.scrollIntoView({ block: "center" });
    watch();
    main.dispatchEvent(new Event("filled"));
  } catch (error) {
    gap.querySelector(".problem").textContent = error instanceof TypeError ? "The server cannot be reached." : error.message;
    gap.ariaBusy = null;
  }
}

main.addEventListener("click", ({ target }) => {
  if (target.id === "fold") {
    const open = target.textContent !== "Fold all";
    for (const file of main.querySelectorAll("#review .file")) file.open = open;
    target.textContent = open ? "Fold all" : "Unfold all";
  }
  const link = target.closest(".file-list a");
  if (link) document.getElementById(link.hash.slice(1)).open = true;
  // Folded by a heading that sticks, a long file would leave the reader somewhere else.
  const file = target.closest(".file[open] > summary")?.parentNode;
  if (file) requestAnimationFrame(() => file.scrollIntoView({ block: "nearest" }));
});

const asked = document.getElementById("asked");
if (asked) new ResizeObserver(() => document.documentElement.style.setProperty("--asked", `${asked.offsetHeight}px`)).observe(asked);

// What was meant when the button was pressed: the page may move on while the question is open.
const meant = new WeakMap();

main.addEventListener("submit", (event) => {
  const { target: form, submitter } = event;
  if (form.matches(".gap")) {
    event.preventDefault();
    fill(form);
  } else if (form.matches(".actions") && submitter && !form.ariaBusy) {
    meant.set(form, { step: form.dataset.step, redo: "redo" in submitter.dataset });
  } else if (submitter?.matches(".gate .primary") && document.getElementById("stale")?.textContent) {
    const why = `Files have changed since this page showed them. ${submitter.dataset.why ?? ""}`;
    Object.assign(submitter.dataset, { ask: "Approve changes that you have not seen?", why, yes: "Approve anyway" });
  }
});

main.addEventListener("sending", ({ target: form, detail: { address, body } }) => {
  if (!meant.has(form)) return;
  form.querySelector(".done").textContent = "";
  if (address.endsWith("/undo")) Object.assign(body, meant.get(form));
});

main.addEventListener("refused", async (event) => {
  const { target: form, detail: refusal } = event;
  if (!meant.has(form)) return;
  if (!refusal.fields.keep_conflicts) return refresh();
  event.preventDefault();
  if (!(await confirmed("Keep the files that conflict?", refusal.detail, "Keep them and continue"))) return;
  meant.get(form).keep_conflicts = true;
  form.requestSubmit();
});

main.addEventListener("sent", ({ target: form, detail: { address, answer } }) => {
  if (!meant.has(form)) return;
  const { files, workspace, notes } = answer;
  const did = address.endsWith("/apply") ? "Applied the changes to" : answer.is_redo ? "Restored the changes to" : "Undid the changes to";
  const count = `${files.length.toLocaleString("en")} file${files.length === 1 ? "" : "s"}`;
  const names = files.slice(0, 8).join(", ") + (files.length > 8 ? " and more" : "");
  const said = files.length ? `${did} ${count} in ${workspace}: ${names}` : `No file in ${workspace} needed to change.`;
  const done = form.querySelector(".done");
  done.textContent = [said, ...notes].join("\n");
  done.focus(); // not the button, which now does the opposite
});
