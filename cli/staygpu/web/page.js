// Fetches the page anew and swaps its content, which keeps the scroll position, open details and a selection.
const EVERY = 4000, OLD_AFTER = 15000;
let updatedAt = Date.now();

async function refresh() {
  const answer = await fetch(location.pathname, {signal: AbortSignal.timeout(EVERY)});
  const page = new DOMParser().parseFromString(await answer.text(), "text/html");
  const fresh = page.querySelector("main#status");
  if (!answer.ok || !fresh || !getSelection().isCollapsed) return;
  for (const each of document.querySelectorAll("details[open]")) page.getElementById(each.id)?.setAttribute("open", "");
  document.querySelector("main").replaceWith(fresh);
  document.title = page.title;
  updatedAt = Date.now();
}

function markIfOld() {
  const isOld = Date.now() - updatedAt > OLD_AFTER;
  document.body.classList.toggle("old", isOld);
  if (isOld) document.title = "old readings · staygpu";
}

const tick = () => refresh().catch(() => {}).finally(markIfOld);
setInterval(tick, EVERY);
document.addEventListener("visibilitychange", tick);
