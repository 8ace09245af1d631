// Shows a run's log as it streams. All of it goes into the page as text.
import { refreshSoon } from "./live.js";

const MOST_ROWS = 3000, MOST_CHARS = 500_000, ROW_CHARS = 20_000;

export function followLog(log, main) {
  let source, place = "", linesAtOpening, hasEnded = false;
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
    const last = log.lastElementChild, isOutput = entry.source !== "saage";
    if (isOutput && entry.step !== step) row("saage faint", `  ${entry.step}:`);
    if (isOutput && entry.step === step && last?.className === entry.source && last.textContent.length < ROW_CHARS) {
      last.append(entry.text);
      chars += entry.text.length;
    } else {
      row(isOutput ? entry.source : `saage ${entry.tone ?? ""}`, entry.text);
    }
    step = entry.step;
  }

  function row(className, textContent) {
    log.append(Object.assign(document.createElement("div"), { className, textContent }));
    chars += textContent.length;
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
