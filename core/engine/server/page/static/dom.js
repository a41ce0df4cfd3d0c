// Making elements. A string always becomes text, never markup.

export const $ = (id) => document.getElementById(id);

/** `kind` is a tag and its classes, as in "div.row". Children that are false or empty are left out. */
export function element(kind, properties = {}, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  if (classes.length) node.classList.add(...classes);
  node.append(...children.filter(Boolean));
  return node;
}

export function button(text, onclick, properties = {}) {
  return element("button.quiet", { type: "button", onclick, ...properties }, text);
}

/** Says what is wrong beside the message box, where it is always in view. */
export function showProblem(text) {
  $("problem").textContent = text;
  $("problem").hidden = !text;
}

export function copyButton(text, ariaLabel) {
  const node = button("Copy", () => {
    // Not navigator.clipboard, which plain HTTP lacks everywhere but on localhost.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    node.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    document.removeEventListener("copy", fill);
    setTimeout(() => (node.textContent = "Copy"), 1500);
  }, { ariaLabel });
  return node;
}

/** Shows a dialog, and says whether it was saved. */
export function ask(dialog) {
  if (!dialog.open) {
    dialog.returnValue = "";
    dialog.showModal();
  }
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "save"), { once: true });
  });
}
