// Changes a page into a newer copy of itself, touching only what differs.
"use strict";

// The script or the person sets these, and the server never does.
const OWN_ATTRIBUTES = new Set(["open", "tabindex", "aria-busy", "aria-disabled"]);

// Not `node.id`, which for a form is its field of that name.
const idOf = (node) => node.getAttribute?.("id") ?? "";

// What a person has opened or typed is theirs, and an element with an id stays the same element.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.isEqualNode(fresh)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (OWN_ATTRIBUTES.has(name) || value === old.getAttribute(name)) continue;
    value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
  }
  const wanted = new Set([...fresh.children].map(idOf));
  const held = new Set();
  for (const child of [...old.children]) {
    if (!idOf(child) || wanted.has(idOf(child))) continue;
    holdPlace(child) ? held.add(child) : child.remove();
  }
  const known = new Map([...old.children].map((child) => [idOf(child), child]));
  let place = old.firstChild;
  const advance = (remove) => {
    const passed = place;
    place = place.nextSibling;
    if (remove && !held.has(passed)) passed.remove();
  };
  for (const child of [...fresh.childNodes]) {
    // Text that was beside a removed element would push the next one out of its place.
    while (place && (held.has(place) || (idOf(child) && known.has(idOf(child)) && !idOf(place)))) advance(true);
    const match = idOf(child) ? known.get(idOf(child)) : place && !idOf(place) && place;
    if (match && match.nodeName === child.nodeName) {
      if (match === place) advance(false);
      else old.insertBefore(match, place);
      morph(match, child);
    } else {
      old.insertBefore(child, place);
    }
  }
  while (place) advance(true);
}

// While the person is at a request or a grant that has gone, a note of the same size stands in for
// it. Otherwise the next one would slide under their pointer, or take the keyboard's focus.
function holdPlace(element) {
  const note = element.dataset.gone;
  if (!note || !element.matches(":hover, :focus-visible, :has(:focus-visible)")) return false;
  if (!element.classList.contains("gone")) {
    element.style.height = `${element.getBoundingClientRect().height}px`;
    element.classList.replace("request", "gone");
    element.textContent = note;
  }
  return true;
}
