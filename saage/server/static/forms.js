// Sends a form with `data-post` to the JSON API. A field named `a.b` goes to {a: {b}}.
// The form gets the event `sending`, which may add to its body, and then `sent`. Unless that is
// cancelled, the page is refreshed or, with `data-then`, left for the page of the job in the answer.
// A refusal is shown beside the fields that it names, after the event `refused` unless that is cancelled.
import { UNREACHABLE, go, refresh } from "./live.js";

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.dataset.jump) {
    event.preventDefault();
    go(`?${new URLSearchParams({ step: `${form.dataset.jump}[${+form.elements.number.value}]` })}`);
  } else if (form.matches("#filters")) {
    event.preventDefault();
  } else if (form.dataset.post) {
    event.preventDefault();
    const wish = { ...form.dataset, ...event.submitter?.dataset };
    if (form.ariaBusy || (wish.ask && !(await confirmed(wish.ask, wish.why, wish.yes)))) return;
    form.ariaBusy = "true";
    clearProblems(form);
    try {
      const request = { address: wish.post, body: valuesOf(form) };
      form.dispatchEvent(new CustomEvent("sending", { bubbles: true, detail: request }));
      await send(form, request);
    } catch (error) {
      const detail = error instanceof TypeError ? UNREACHABLE : error.message;
      if (error.name !== "AbortError") showProblems(form, { detail });
    }
    form.ariaBusy = null;
  }
});

document.addEventListener("input", ({ target }) => {
  if (target.ariaInvalid) clearProblems(target.closest("label"));
  if (!target.form?.matches("#filters")) return;
  const query = new URLSearchParams(location.search);
  query.delete("page");
  query.set(target.name, target.value);
  go(`?${query}`, { replace: true });
});

addEventListener("popstate", () => {
  for (const field of document.querySelectorAll("#filters [name]")) {
    field.value = new URLSearchParams(location.search).get(field.name) ?? "";
  }
});

async function send(form, { address, body, signal }) {
  const headers = { "Content-Type": "application/json" };
  const response = await fetch(address, { method: "POST", headers, body: JSON.stringify(body), signal });
  if (!response.ok) {
    const unread = { detail: `The server answered ${response.status} ${response.statusText}.` };
    const refusal = { fields: {}, ...(await response.json().catch(() => unread)) };
    const refused = new CustomEvent("refused", { bubbles: true, cancelable: true, detail: { address, body, status: response.status, ...refusal } });
    if (!form.dispatchEvent(refused)) return;
    if (!refusal.fields.force || body.force) return showProblems(form, refusal);
    if (await confirmed("Continue anyway?", refusal.detail, "Continue")) await send(form, { address, body: { ...body, force: true } });
    return;
  }
  const answer = await response.json();
  const sent = new CustomEvent("sent", { bubbles: true, cancelable: true, detail: { address, body, answer } });
  if (!form.dispatchEvent(sent)) return;
  if (!form.dataset.then) return refresh();
  location.assign(form.dataset.then + answer.job_id);
  // No second launch while it loads. Back may bring this very page again.
  await new Promise((resolve) => {
    setTimeout(resolve, 5000);
    addEventListener("pageshow", resolve, { once: true });
  });
}

export function clearProblems(part) {
  for (const problem of part.querySelectorAll(".problem, .wrong")) problem.textContent = "";
  for (const field of part.querySelectorAll("[aria-invalid]")) field.ariaInvalid = null;
}

/** All of them go into the form's `.problem`, and each into the `.wrong` in its field's label. */
function showProblems(form, { detail, fields = {} }) {
  let rest = detail;
  for (const field of form.querySelectorAll("label:has(.wrong) [name]")) {
    if (!Object.hasOwn(fields, field.name)) continue;
    field.closest("label").querySelector(".wrong").textContent = fields[field.name];
    field.ariaInvalid = "true";
    rest = rest.replace(fields[field.name], "");
  }
  const own = form.querySelector(".problem");
  own.textContent = detail;
  own.classList.toggle("unseen", !rest.trim()); // a screen reader still reads them all out
  const first = form.querySelector("[aria-invalid]");
  first?.focus({ preventScroll: true });
  (first?.closest("label") ?? own).scrollIntoView({ block: first ? "center" : "nearest" });
}

/** Only what was changed or, with `data-whole`, all that is shown. Every value goes as text. */
function valuesOf(form) {
  const values = {};
  for (const field of form.querySelectorAll("[name]:enabled")) {
    const [, outer, inner] = field.name.match(/^([^.]*)\.?(.*)$/s);
    const isKnob = outer === "overrides";
    if (field.type !== "hidden" && !(isChanged(field) || "whole" in form.dataset)) continue;
    if (!isKnob && !field.value.trim() && field.closest(".options")) continue;
    if (inner) (values[outer] ??= {})[inner] = isKnob ? knobText(field) : field.value;
    else values[outer] = field.value;
  }
  return values;
}

export function isChanged(field) {
  if (field.options) return !field.selectedOptions[0]?.defaultSelected;
  return field.value !== field.defaultValue;
}

/** A cleared field that is not for text shows its default, and so that is what it sends. */
function knobText(field) {
  const { exact, fallback } = field.dataset;
  if (exact && !isChanged(field)) return JSON.parse(exact);
  return fallback && !field.value.trim() ? fallback : field.value;
}

export function confirmed(question, why, yes) {
  const dialog = document.getElementById("confirm");
  dialog.querySelector("h2").textContent = question;
  dialog.querySelector("p").textContent = why;
  dialog.querySelector(".primary").textContent = yes;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}
