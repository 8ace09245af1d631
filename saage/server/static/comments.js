// Comments on a diff's lines. They are kept in the browser, for one asking of a gate, and go into the
// note of its answer, from whichever page that is given.
const main = document.getElementById("main");
const asked = document.getElementById("asked");
const key = asked?.dataset.comments;
const QUOTED = 300;
const unsaved = new Map(); // what the browser would not store

function read(key) {
  return unsaved.get(key) ?? JSON.parse(localStorage.getItem(key) ?? "[]");
}

function write(key, comments) {
  unsaved.delete(key);
  try {
    if (comments.length) localStorage.setItem(key, JSON.stringify(comments));
    else localStorage.removeItem(key);
  } catch {
    unsaved.set(key, comments);
  }
}

const keyOf = (address, body) => `comments ${address.split("/")[3]} ${body.gate}`;
const place = ({ path, line, isRemoved }) => `${path}, ${isRemoved ? "removed " : ""}line ${line}`;
const isSame = (one, other) => place(one) === place(other) && one.quote === other.quote;

document.addEventListener("sending", ({ detail: { address, body } }) => {
  const comments = body.gate ? read(keyOf(address, body)) : [];
  if (!comments.length) return;
  const each = comments.map((one) => `${place(one)}:\n> ${one.quote}\n${one.text.trim()}`);
  body.note = [body.note?.trim(), "Comments on lines of the changes:", ...each].filter(Boolean).join("\n\n");
});

document.addEventListener("sent", ({ detail: { address, body } }) => {
  if (!body.gate) return;
  write(keyOf(address, body), []);
  if (key) redraw();
});

if (key) {
  redraw();
  main.addEventListener("refreshed", show);
  main.addEventListener("filled", show);
  addEventListener("storage", (event) => event.key === key && redraw());

  main.addEventListener("click", ({ target, pointerType }) => {
    const row = target.closest(".commenting .row");
    // A mouse selects the code, and comments from the numbers.
    if (row && !(pointerType === "mouse" && target !== row) && getSelection().isCollapsed) edit(row);
  });

  main.addEventListener("keydown", (event) => {
    const { key, target, ctrlKey, metaKey } = event;
    const lines = target.closest(".commenting .lines"), way = { ArrowDown: 1, ArrowUp: -1 }[key];
    if (target.matches(".comment textarea") && (key === "Escape" || (key === "Enter" && (ctrlKey || metaKey)))) {
      focus(target.parentNode.previousElementSibling);
    } else if (lines && way && target.matches(".lines, .row")) {
      const rows = [...lines.querySelectorAll(".row:is([data-old], [data-new]), .gap button")];
      focus(rows[rows.indexOf(target) + way] ?? target);
    } else if (lines && key === "Enter" && target.matches(".row")) {
      edit(target);
    } else {
      return;
    }
    event.preventDefault();
  });
}

function focus(row) {
  if (row.matches(".row")) row.tabIndex = -1;
  row.focus();
}

function anchorOf(row) {
  const text = row.textContent.slice(row.matches(".on") ? 0 : 1);
  return {
    path: row.closest(".file").querySelector("summary code").textContent,
    line: +(row.dataset.new ?? row.dataset.old),
    isRemoved: !row.dataset.new,
    quote: (text.length > QUOTED ? `${text.slice(0, QUOTED)}…` : text).toWellFormed(),
  };
}

function edit(row) {
  if (row.dataset.new ?? row.dataset.old) editorAt(row, "").focus();
}

/** What is typed is saved at once, so there is no draft to lose. */
function editorAt(row, text) {
  if (row.nextElementSibling?.matches(".comment")) return row.nextElementSibling.firstChild;
  const anchor = anchorOf(row);
  const field = make("textarea", { value: text, rows: 2, placeholder: "What should change here?", ariaLabel: `Comment on ${place(anchor)}` });
  const remove = make("button", { textContent: "Remove", onclick: () => ((field.value = ""), save(anchor, ""), focus(row), box.remove()) });
  const box = make("div", { className: "comment" }, field, remove);
  field.oninput = () => save(anchor, field.value);
  // Late, or the lines would move between a press on one of them and its release.
  field.onblur = () => setTimeout(() => field.value.trim() || box.contains(document.activeElement) || box.remove(), 300);
  row.after(box);
  return field;
}

function save(anchor, text) {
  const comments = read(key).filter((one) => !isSame(one, anchor));
  if (text.trim()) comments.push({ ...anchor, text });
  write(key, comments.sort((a, b) => a.path.localeCompare(b.path) || a.line - b.line));
  list();
}

function redraw() {
  for (const box of main.querySelectorAll(".comment")) box.remove();
  show();
}

function show() {
  const review = document.getElementById("review"), comments = read(key);
  const isOpen = "open" in asked.dataset;
  review.classList.toggle("commenting", isOpen);
  for (const lines of review.querySelectorAll(".lines:not([tabindex])")) {
    if (isOpen) Object.assign(lines, { tabIndex: 0, role: "group", ariaLabel: "Lines. Choose one with the up and down arrows, and press Enter to comment on it." });
  }
  for (const comment of comments) {
    const row = rowOf(comment);
    if (row) editorAt(row, comment.text);
  }
  list();
}

function rowOf(comment) {
  const rows = main.querySelectorAll(`#review .row[data-${comment.isRemoved ? "old" : "new"}="${comment.line}"]`);
  return [...rows].find((row) => isSame(anchorOf(row), comment));
}

/** All of them, also those whose lines are not on the page. */
function list() {
  const holder = document.getElementById("comments"), comments = read(key);
  const fate = !("open" in asked.dataset) ? "not sent" : unsaved.has(key) ? "not saved: answer before you leave" : "to be sent with your answer";
  const state = JSON.stringify([fate, comments]);
  if (holder.shown === state) return;
  holder.shown = state;
  holder.hidden = !comments.length;
  holder.firstChild.textContent = `${comments.length} comment${comments.length === 1 ? "" : "s"}, ${fate}`;
  holder.lastChild.replaceChildren(...comments.map((one) => make("li", {},
    make("code", { textContent: place(one) }),
    make("button", { textContent: "Remove", ariaLabel: `Remove the comment on ${place(one)}`, onclick: () => (save(one, ""), redraw(), holder.firstChild.focus()) }),
    make("p", { className: "said", textContent: one.text }),
  )));
}

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}
