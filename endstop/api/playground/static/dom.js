// Finds and makes elements. A string only ever becomes a text node here, so no text can turn into markup.

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} kind
 * @returns {T}
 */
export function byId(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new Error(`The page has no ${kind.name} with the id ${id}.`);
  return found;
}

/**
 * @param {HTMLElement} parent
 * @param {string} selector
 * @returns {HTMLElement}
 */
export function within(parent, selector) {
  return /** @type {HTMLElement} */ (parent.querySelector(selector));
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {object} properties
 * @param {...(Node | string)} children
 */
export function element(tag, properties, ...children) {
  const made = document.createElement(tag);
  Object.assign(made, properties);
  made.append(...children);
  return made;
}

/**
 * Returns a text with some stretches marked. One that overlaps an earlier one is left out.
 * @param {string} text
 * @param {{start: number, end: number, title: string}[]} stretches
 * @param {string} className
 */
export function highlighted(text, stretches, className) {
  /** @type {(Node | string)[]} */
  const nodes = [];
  let position = 0;
  for (const { start, end, title } of stretches.toSorted((a, b) => a.start - b.start)) {
    if (start < position) continue;
    nodes.push(text.slice(position, start), element("mark", { className, title }, text.slice(start, end)));
    position = end;
  }
  return [...nodes, text.slice(position)];
}

/**
 * Calls `action` in place of submitting a form.
 * @param {HTMLFormElement} form
 * @param {() => void} action
 */
export function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}
