// Home's launch forms. What a form shows is what runs, so nothing here changes a value unseen.
import { clearProblems, isChanged } from "./forms.js";

const section = document.getElementById("flows");
const list = section.querySelector(".flows");
const words = document.getElementById("words");
const fieldsOf = (form) => [...form.querySelectorAll("label [name]")];
const formOf = (flow) => document.getElementById(`flow-${flow}`)?.querySelector("form");
const doubt = (field, text) => (field.closest("label").querySelector(".doubt").textContent = text);
let asking, isUpdating;

// Values that were put in for the person. Unlike typed ones, the next filling takes them out again.

const isTyped = (field) => isChanged(field) && !field.dataset.filledBy;

function fill(field, text, by) {
  field.value = text;
  field.dataset.filledBy = by;
  field.classList.add("filled");
  clearProblems(field.closest("label"));
}

function unmark(field) {
  delete field.dataset.filledBy;
  field.classList.remove("filled");
  doubt(field, "");
}

function unfill(form, by) {
  for (const field of form.querySelectorAll(`[data-filled-by=${by}]`)) {
    field.value = field.options ? field.querySelector("[selected]")?.value : field.defaultValue;
    unmark(field);
  }
}

list.addEventListener("input", ({ target }) => {
  unmark(target);
  if (target.name === "provider") showScript(target.form);
});

// Plain words

words.addEventListener("sending", ({ detail }) => (detail.signal = (asking = new AbortController()).signal));
words.addEventListener("keydown", ({ key }) => key === "Escape" && asking?.abort());
words.querySelector(".cancel").addEventListener("click", () => {
  asking.abort(); // the server sees the connection close, and stops the model
  words.elements.text.focus();
});

words.addEventListener("sent", (event) => {
  event.preventDefault();
  const { flow, texts, doubts, note } = event.detail.answer;
  const form = formOf(flow);
  if (!form) return (words.querySelector(".problem").textContent = `The flow ${flow} has just changed. Try again.`);
  unfill(form, "words");
  for (const field of form.querySelectorAll("[name^='overrides.']")) {
    const name = field.name.slice("overrides.".length), typed = isTyped(field) && field.value;
    if (Object.hasOwn(texts, name)) {
      // A model often repeats a default that nobody asked for.
      if (typed && texts[name] === (field.defaultValue ?? field.querySelector("[selected]")?.value)) continue;
      fill(field, texts[name], "words");
      doubt(field, typed && typed !== field.value ? `Your words replaced: ${typed}` : "");
    } else if (isChanged(field) || !form.dataset.again) {
      doubt(field, "");
    }
    if (Object.hasOwn(doubts, name)) doubt(field, doubts[name]);
  }
  form.querySelector(".proposed").textContent = `Filled in from your words. Check it, then launch. ${note}`;
  reveal(form);
});

function reveal(form) {
  const holder = form.parentElement;
  holder.open = true;
  holder.querySelector("summary").focus(); // not the button: a second Enter must not launch it
  holder.scrollIntoView({ block: "nearest" });
}

// A flow's script

function showScript(form) {
  unfill(form, "script");
  const texts = JSON.parse(form.dataset.script ?? "{}");
  for (const field of fieldsOf(form).filter(({ name }) => Object.hasOwn(texts, name))) {
    if (form.elements.provider.value !== "scripted") doubt(field, "");
    if (form.elements.provider.value !== "scripted" || field.value === texts[field.name]) continue;
    const isOwn = isChanged(field) || form.dataset.again;
    if (!isOwn) fill(field, texts[field.name], "script");
    doubt(field, isOwn ? `The script was written for: ${texts[field.name]}` : "Set for the script.");
  }
}

list.addEventListener("refused", ({ target, detail }) => {
  const offer = target.querySelector(".offer");
  if (offer) offer.hidden = !detail.fields.provider;
});

list.addEventListener("click", ({ target }) => {
  if (target.matches(".news button")) return startOver(target.closest("details"));
  if (!target.matches(".offer button")) return;
  target.form.elements.provider.value = "scripted";
  target.form.elements.model.value = "";
  showScript(target.form);
  target.form.requestSubmit();
});

// Back. Browsers restore some fields and not others, so the forms turn that off and do it here.

function remember({ target }) {
  const form = target.closest("form");
  const values = fieldsOf(form).filter((field) => isChanged(field) || !field.dataset.exact).map((field) => [field.name, field.value]);
  history.replaceState({ ...history.state, launch: { flow: form.elements.flow.value, values } }, "");
}

function restore({ flow, values }) {
  const form = formOf(flow), shown = new Map(values);
  if (!form) return;
  for (const field of fieldsOf(form).filter(({ name }) => shown.has(name))) {
    const text = shown.get(field.name);
    field.value = text;
    if (field.options && field.selectedIndex < 0) field.add(new Option(text, text, false, true));
  }
  reveal(form);
}

list.addEventListener("change", remember);
list.addEventListener("sending", remember);
if (history.state?.launch && performance.getEntriesByType("navigation")[0].type === "back_forward") {
  restore(history.state.launch);
} else if (list.querySelector("[data-again]")) {
  reveal(list.querySelector("[data-again]"));
}

// Flows that change on disk

const isInUse = (row) => {
  const form = row.querySelector("form");
  return form && (row.open || form.dataset.again || fieldsOf(form).some(isChanged));
};

async function fetchSection() {
  const html = await (await fetch(location.href)).text();
  return new DOMParser().parseFromString(html, "text/html").getElementById("flows");
}

document.getElementById("main").addEventListener("refreshed", update);

async function update() {
  if (isUpdating || document.getElementById("flows-version").value === section.dataset.shows) return;
  isUpdating = true;
  try {
    const fresh = await fetchSection();
    if (fresh) keepingInPlace(list.querySelector("[open] form"), () => show(fresh));
  } catch {
    // The page says that the server is away, and this is tried again once it is back.
  }
  isUpdating = false;
}

/** The Launch button must not move under the pointer. */
function keepingInPlace(form, change) {
  const top = () => form?.querySelector(".primary").getBoundingClientRect().top ?? 0;
  const before = top();
  change();
  scrollBy(0, top() - before);
}

function show(fresh) {
  section.dataset.shows = fresh.dataset.shows;
  section.querySelector("#flows-help").replaceWith(fresh.querySelector("#flows-help"));
  words.hidden = fresh.querySelector("#words").hidden;
  const rows = new Map([...list.children].map((row) => [row.id, row]));
  let previous;
  for (const next of [...fresh.querySelector(".flows").children]) {
    let row = rows.get(next.id);
    rows.delete(next.id);
    if (!row) previous ? previous.after(next) : list.prepend(next);
    else if (row.dataset.shows !== next.dataset.shows) isInUse(row) ? amend(row, next) : replace(row, next);
    previous = next.parentElement === list ? next : row;
  }
  for (const row of rows.values()) {
    if (!isInUse(row)) row.remove();
    else {
      row.dataset.shows = "";
      tell(row, "This flow is gone, so it cannot be launched. Your values stay here in case it comes back.");
    }
  }
}

function replace(row, next) {
  const hadFocus = row.contains(document.activeElement), wasOpen = row.open;
  row.replaceWith(next);
  next.open = wasOpen;
  if (hadFocus) (next.querySelector("summary") ?? next).focus({ preventScroll: true });
}

/** Shows what has changed around a form that is in use, and leaves its values alone. */
function amend(row, next) {
  const form = row.querySelector("form"), theirs = next.querySelector("form");
  row.dataset.shows = next.dataset.shows;
  row.querySelector("summary").replaceChildren(...next.querySelector("summary").childNodes);
  row.querySelector(".news").replaceChildren(...next.querySelector(".news").childNodes);
  if (!theirs) return;
  clearProblems(form);
  form.dataset.script = theirs.dataset.script ?? "{}";
  const own = new Map(fieldsOf(form).map((field) => [field.name, field]));
  let differs = false;
  for (const field of fieldsOf(theirs)) {
    const old = own.get(field.name);
    own.delete(field.name);
    differs ||= old?.closest("label").dataset.is !== field.closest("label").dataset.is;
    if (!old) form.querySelector(".fields").append(field.closest("label"));
    else if (old.disabled) doubt(Object.assign(old, { disabled: false }), "");
  }
  for (const gone of own.values()) {
    differs = gone.disabled = true;
    doubt(gone, "The flow no longer has this knob, so it is left out.");
  }
  if (differs) tell(row, "This flow's knobs have changed. The values shown here are what will run.", "Use the new defaults");
}

function tell(row, text, action) {
  const line = Object.assign(document.createElement("p"), { textContent: text });
  if (action) line.append(Object.assign(document.createElement("button"), { textContent: action }));
  row.querySelector(".news").replaceChildren(line);
}

/** The flow's form as it is now, with only what the person typed carried over. */
async function startOver(row) {
  const form = row.querySelector("form"), next = (await fetchSection()).ownerDocument.getElementById(row.id);
  if (!next?.querySelector("form")) return;
  replace(row, next);
  restore({ flow: form.elements.flow.value, values: fieldsOf(form).filter(isChanged).map((field) => [field.name, field.value]) });
}
