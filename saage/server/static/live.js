// Keeps the page up to date: fetches it again, and changes only what differs.
const main = document.getElementById("main");
const trouble = document.getElementById("trouble");
const SHORTEST_GAP = 120;
const THEIRS = "input:not([type=hidden]), textarea, select, .problem, .wrong";
export const UNREACHABLE = "The server cannot be reached.";
let focused = []; // the element that had the focus last, and those around it
let timer, fetching, isWanted = false, shown = "", finishedAt = 0, took = 0;

const callbacks = {
  // What a person has typed, opened or been told stays, for as long as its form does.
  beforeNodeMorphed: (old, next) =>
    !(old.dataset?.version && old.dataset.version === next.dataset?.version) &&
    !(old.matches?.(THEIRS) && next.matches?.(THEIRS)),
  beforeAttributeUpdated: (name, element) =>
    name !== "open" && name !== "aria-busy" && !(name === "tabindex" && element === focused[0]),
};

export async function refresh() {
  clearTimeout(timer);
  fetching?.abort(); // an older answer must never replace a newer one
  const own = (fetching = new AbortController());
  const began = performance.now();
  isWanted = false;
  try {
    const have = [...main.querySelectorAll("[data-version]")].map((part) => part.dataset.version);
    const headers = { "Saage-Have": [...new Set(have)].join(" ") };
    const response = await fetch(location.href, { headers, signal: own.signal });
    for (const problem of document.querySelectorAll(".problem")) {
      if (problem.textContent === UNREACHABLE) problem.textContent = "";
    }
    if (response.ok) show(await response.text());
    say(response.ok ? "" : response.status === 401 ? "Signed out: reload" : await detail(response));
  } catch {
    if (own.signal.aborted) return;
    say("Reconnecting…");
  }
  fetching = undefined;
  finishedAt = performance.now();
  took = finishedAt - began;
  // A hidden tab goes on slowly, so that its title tells when a gate opens.
  timer = setTimeout(refresh, document.hidden ? 15000 : Math.max(main.dataset.refresh, 2 * took));
  if (isWanted) refreshSoon();
}

/** Something happened. However often that is, the server gets time to rest. */
export function refreshSoon() {
  isWanted = true;
  if (fetching) return;
  clearTimeout(timer);
  timer = setTimeout(refresh, finishedAt + Math.max(SHORTEST_GAP, 3 * took) - performance.now());
}

export function go(address, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", address);
  return refresh();
}

export function keepFresh() {
  timer = setTimeout(refresh, main.dataset.refresh);
  addEventListener("popstate", refresh);
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
}

export async function detail(response) {
  const body = await response.json().catch(() => ({}));
  return body.detail ?? `The server answered ${response.status} ${response.statusText}.`;
}

/** `refreshing` may edit the new page before it is shown. */
function show(html) {
  if (html === shown) return;
  shown = main.querySelector("[aria-busy]") ? "" : html; // a busy form was left as it is
  const page = new DOMParser().parseFromString(html, "text/html");
  document.title = page.title;
  main.dispatchEvent(new CustomEvent("refreshing", { detail: page }));
  Idiomorph.morph(main, page.getElementById("main"), { callbacks });
  keepFocus();
  main.dispatchEvent(new Event("refreshed"));
}

main.addEventListener("focusin", (event) => (focused = event.composedPath().filter((one) => one instanceof Element)));

/** When the focused control is gone, what held it takes over. Never a button, which Enter would press. */
function keepFocus() {
  const [last] = focused;
  if (!last || ![document.body, last].includes(document.activeElement)) return;
  if (last.isConnected && !last.disabled) return;
  const holder = focused.slice(1).find((one) => one.isConnected && one.checkVisibility());
  if (holder.tabIndex < 0) holder.tabIndex = -1;
  holder.focus({ preventScroll: true });
}

function say(text) {
  trouble.hidden = !text;
  trouble.textContent = text;
}
