// JSON pointers: where their values are in a text, and which of a document's values its schema makes quotes.

/** @typedef {{start: number, end: number}} Span */

const TOKEN = /"(?:[^"\\]+|\\.)*"|[{}[\],:]|[^\s{}[\],:]+/g;
const MAX_SCHEMA_DEPTH = 64;

/**
 * Returns the span of each value in a valid JSON text, by its pointer.
 * @param {string} text
 * @returns {Map<string, Span>}
 */
export function locateValues(text) {
  const tokens = [...text.matchAll(TOKEN)];
  const spans = new Map();
  let next = 0;

  /** @param {string} pointer */
  function readValue(pointer) {
    const first = tokens[next++];
    const closer = { "{": "}", "[": "]" }[first[0]];
    for (let index = 0; closer && tokens[next][0] !== closer; index++) {
      if (index > 0) next++; // the comma
      const name = closer === "}" ? JSON.parse(tokens[next][0]) : String(index);
      if (closer === "}") next += 2; // the key and the colon
      readValue(`${pointer}/${name.replaceAll("~", "~0").replaceAll("/", "~1")}`);
    }
    const last = closer ? tokens[next++] : first;
    spans.set(pointer, { start: first.index, end: last.index + last[0].length });
  }

  readValue("");
  return spans;
}

/**
 * Returns the strings of a document that stand under an `x-quote`.
 * @param {any} value
 * @param {any} schema
 * @param {any} root the whole schema, in which references are looked up
 * @param {number} depth
 * @returns {string[]}
 */
export function quotedValues(value, schema, root = schema, depth = 0) {
  if (typeof schema !== "object" || !schema || depth > MAX_SCHEMA_DEPTH) return [];
  if (typeof value === "string" && schema["x-quote"]) return [value];
  /** @type {[any, any][]} */
  const parts = [schema.allOf, schema.anyOf, schema.oneOf, follow(schema.$ref, root)].flat().map((it) => [value, it]);
  if (Array.isArray(value)) {
    value.forEach((item, index) => parts.push([item, schema.prefixItems?.[index] ?? schema.items]));
  } else if (typeof value === "object" && value) {
    for (const key in value) parts.push([value[key], schema.properties?.[key] ?? schema.additionalProperties]);
  }
  return parts.flatMap(([part, partSchema]) => quotedValues(part, partSchema, root, depth + 1));
}

/**
 * @param {unknown} reference
 * @param {any} root
 */
function follow(reference, root) {
  if (typeof reference !== "string" || !reference.startsWith("#")) return undefined;
  const names = reference.split("/").slice(1);
  return names.reduce((schema, name) => schema?.[name.replaceAll("~1", "/").replaceAll("~0", "~")], root);
}
