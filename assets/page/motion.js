// What moves by itself: the chat after a growing reply, and the race's replay.
import { all, one } from "./browser.js";

// The chat follows only while the reader is at its end. Gives what tells it to follow again, or not.
export function followReplies() {
  const chat = one("#chat");
  let isFollowing = true, lastTop = 0;
  const follow = () => {
    const isSelecting = !getSelection().isCollapsed && chat.contains(getSelection().anchorNode);
    if (isFollowing && !isSelecting) chat.scrollTop = lastTop = chat.scrollHeight - chat.clientHeight;
  };
  chat.addEventListener("scroll", () => {
    if (chat.scrollHeight - chat.scrollTop - chat.clientHeight < 30) isFollowing = true;
    else if (chat.scrollTop < lastTop - 2) isFollowing = false;
    lastTop = chat.scrollTop;
  });
  const observer = new ResizeObserver(follow);
  for (const element of [chat, one("#history")]) observer.observe(element);
  return (should) => isFollowing = should;
}

export function replayRace(verdict) {
  const parts = all("[data-at]", verdict.closest(".race")), lanes = all(".tokens", verdict.closest(".race"));
  const started = verdict.replaying = performance.now();
  (function frame() {
    const now = (performance.now() - started) / 1000;
    for (const part of parts) part.classList.toggle("ahead", part.dataset.at > now);
    for (const lane of lanes) {
      const latest = all("span:not(.ahead)", lane).pop();
      if (latest) lane.scrollTop = latest.offsetTop + latest.offsetHeight - lane.clientHeight + 12;
    }
    if (verdict.replaying === started && parts.some((part) => part.dataset.at > now)) requestAnimationFrame(frame);
  })();
}
