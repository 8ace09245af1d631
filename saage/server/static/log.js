// Shows a run's log as it streams. All of it goes into the page as text.
import { refreshSoon } from "./live.js";

const MOST_ROWS = 3000, MOST_CHARS = 500_000, ROW_CHARS = 20_000;

export function followLog(log, main) {
  let source, place = "", linesAtOpening, hasEnded = false;
  const unfinished = new Map(); // by source and step: the text of a line that has no end yet
  let step, chars = 0, isFollowing = true, isDrawDue = false, scrolledTo = 0;

  function open() {
    // A browser allows six connections to a server, so a hidden tab gives its own back.
    if (document.hidden) return close();
    const mayHaveMore = main.dataset.status === "running" || main.dataset.lines !== linesAtOpening;
    if ((source && source.readyState !== EventSource.CLOSED) || (hasEnded && !mayHaveMore)) return;
    [linesAtOpening, hasEnded] = [main.dataset.lines, false];
    source = new EventSource(`${log.dataset.stream}&after=${place}`);
    source.onmessage = (event) => {
      place = event.lastEventId;
      JSON.parse(event.data).forEach(add);
      drawSoon();
      refreshSoon();
    };
    source.addEventListener("end", () => {
      hasEnded = true;
      close();
      refreshSoon();
    });
  }

  function close() {
    source?.close();
  }

  function add(entry) {
    const key = `${entry.source} ${entry.step}`, line = unfinished.get(key);
    let text = entry.text;
    chars += text.length;
    if (entry.source === "command") for (const name of ["stdout", "stderr"]) unfinished.delete(`${name} ${entry.step}`);
    // A progress bar stays where it began, whatever has been printed below it since.
    if (line?.isConnected && (entry.redraws || line.length < ROW_CHARS && line.parentNode === log.lastChild)) {
      const end = text.indexOf("\n") + 1 || text.length;
      if (entry.redraws) chars -= line.length;
      line.data = (entry.redraws ? "" : line.data) + text.slice(0, end);
      if (!text.includes("\n")) return;
      text = text.slice(end);
    }
    unfinished.delete(key);
    if (!text) return;
    const end = text.lastIndexOf("\n") + 1, rest = new Text(text.slice(end));
    rowFor(entry).append(text.slice(0, end), rest);
    if (rest.data) unfinished.set(key, rest);
  }

  function rowFor(entry) {
    const last = log.lastElementChild, isSameStep = entry.step === step;
    step = entry.step;
    if (entry.source === "saage") return row(`saage ${entry.tone ?? ""}`);
    if (!isSameStep) chars += (row("saage faint").textContent = `  ${step}:`).length;
    return isSameStep && last?.className === entry.source && last.textContent.length < ROW_CHARS ? last : row(entry.source);
  }

  function row(className) {
    return log.appendChild(Object.assign(document.createElement("div"), { className }));
  }

  function drawSoon() {
    if (isDrawDue) return;
    isDrawDue = true;
    requestAnimationFrame(() => {
      isDrawDue = false;
      const room = isFollowing ? 1 : 5; // what someone is reading stays for longer
      let extra = log.childElementCount - MOST_ROWS * room;
      while (log.childElementCount > 1 && (extra-- > 0 || chars > MOST_CHARS * room)) {
        chars -= log.firstElementChild.textContent.length;
        log.firstElementChild.remove();
      }
      if (isFollowing) log.scrollTop = log.scrollHeight;
      scrolledTo = log.scrollTop;
    });
  }

  log.addEventListener("scroll", () => {
    if (log.scrollHeight - log.scrollTop - log.clientHeight < 8) isFollowing = true;
    else if (log.scrollTop < scrolledTo) isFollowing = false;
    scrolledTo = log.scrollTop;
  });
  main.addEventListener("refreshed", () => (open(), drawSoon()));
  document.addEventListener("visibilitychange", open);
  open();
}
