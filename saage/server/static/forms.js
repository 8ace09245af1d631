// Sends a form with `data-post` to the JSON API. A field named `a.b` goes to {a: {b}}.
// The form gets the event `sending`, which may add to its body, and then `sent`. Unless that is
// cancelled, the page is refreshed or, with `data-then`, left for the page of the job in the answer.
import { detail, go, refresh } from "./live.js";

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
    const problem = form.querySelector(".problem");
    problem.textContent = "";
    try {
      const request = { address: wish.post, body: valuesOf(form) };
      form.dispatchEvent(new CustomEvent("sending", { bubbles: true, detail: request }));
      await send(form, request.address, request.body);
    } catch (error) {
      problem.textContent = error instanceof TypeError ? "The server cannot be reached." : error.message;
    }
    form.ariaBusy = null;
  }
});

document.addEventListener("input", ({ target }) => {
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

async function send(form, address, body) {
  const headers = { "Content-Type": "application/json" };
  const response = await fetch(address, { method: "POST", headers, body: JSON.stringify(body) });
  if (!response.ok) {
    const why = await detail(response);
    const canForce = response.status === 409 && why.includes("--force") && !body.force;
    if (!canForce) throw new Error(why);
    if (await confirmed("Go on anyway?", why, "Go on")) await send(form, address, { ...body, force: true });
    return;
  }
  const answer = await response.json();
  if (address === "/api/parse") return propose(answer);
  const sent = new CustomEvent("sent", { bubbles: true, cancelable: true, detail: { address, body, answer } });
  if (!form.dispatchEvent(sent)) return;
  if (!form.dataset.then) return refresh();
  location.assign(form.dataset.then + answer.job_id);
  await new Promise((resolve) => setTimeout(resolve, 5000)); // no second launch while it loads
}

/** Only what was changed, so that a default stays the flow's own. */
function valuesOf(form) {
  const values = {};
  for (const field of form.querySelectorAll("[name]")) {
    if (field.type !== "hidden" && !isChanged(field)) continue;
    const [, outer, inner] = field.name.match(/^([^.]*)\.?(.*)$/s);
    if (inner) (values[outer] ??= {})[inner] = valueOf(field);
    else values[outer] = field.value;
  }
  return values;
}

function isChanged(field) {
  return field.options ? !field.selectedOptions[0]?.defaultSelected : field.value !== field.defaultValue;
}

/** The server reads text as a knob's type. A knob with no type takes JSON, or else the text. */
function valueOf({ value, dataset }) {
  if (dataset.type !== "") return value === "" && dataset.type !== "string" ? null : value;
  try {
    const read = JSON.parse(value);
    return typeof read === "number" && String(read) !== value.trim() ? value : read; // 3.10 stays
  } catch {
    return value;
  }
}

/** Fills in the flow's form. Nothing starts until the person launches it. */
function propose({ flow, overrides, note }) {
  const holder = document.getElementById(`flow-${flow}`);
  const form = holder?.querySelector("form");
  if (!form) throw new Error(`The flow ${flow} is new to this page. Reload it.`);
  form.reset();
  for (const field of form.querySelectorAll("[name^='overrides.']")) {
    const name = field.name.slice("overrides.".length), isSet = Object.hasOwn(overrides, name);
    field.classList.toggle("filled", isSet);
    if (isSet) field.value = typeof overrides[name] === "string" ? overrides[name] : JSON.stringify(overrides[name]);
  }
  form.querySelector(".proposed").textContent = `Filled in from your words. Check it, then launch. ${note}`;
  holder.open = true;
  holder.querySelector("summary").focus(); // not the button: a second Enter must not launch it
  holder.scrollIntoView({ block: "nearest" });
}

function confirmed(question, why, yes) {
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
