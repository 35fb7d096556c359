// Small helpers around the browser. Strings only ever become text nodes.

export const $ = (id) => document.getElementById(id);
// On a touch screen Enter adds a line, and taking the focus would raise the keyboard.
export const touch = matchMedia("(pointer: coarse)");

export function submitOnEnter(box) {
  box.addEventListener("keydown", (event) => {
    // Safari ends a composition before this event, and tells only by the key code.
    const composing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || composing) return;
    if (touch.matches && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    box.form.requestSubmit();
  });
}

// Only while `panel` is the one in view.
export function onEscape(panel, action) {
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing && !panel.hidden && !$("key-dialog").open) action();
  });
}

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function button(label, action) {
  const node = element("button", "quiet", label);
  node.type = "button";
  node.addEventListener("click", action);
  return node;
}

export function copyButton(description, getText) {
  const node = button("Copy", async () => {
    node.textContent = (await copy(getText())) ? "Copied" : "Not copied";
    setTimeout(() => (node.textContent = "Copy"), 1500);
  });
  node.title = description;
  return node;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page from another machine over plain HTTP has no navigator.clipboard.
    const focused = document.activeElement;
    const field = element("textarea", "unseen", text);
    document.body.append(field);
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    focused?.focus();
    return copied;
  }
}

// A string kept in "localStorage" or "sessionStorage", or in memory where the browser forbids those.
export function setting(storage, name) {
  const key = `pewter.v1.${name}`;
  let value = "";
  try {
    value = window[storage].getItem(key) ?? "";
  } catch {}
  return {
    get: () => value,
    set(next) {
      value = next;
      try {
        window[storage].setItem(key, next);
      } catch {}
    },
  };
}
