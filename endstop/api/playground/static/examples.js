// What the views offer before the user has written anything.

/** @param {Record<string, object>} properties */
function objectOf(properties) {
  const lines = Object.entries(properties).map(([name, schema]) => `    "${name}": ${JSON.stringify(schema)}`);
  const rest = `"required": ${JSON.stringify(Object.keys(properties))},\n  "additionalProperties": false`;
  return `{\n  "type": "object",\n  "properties": {\n${lines.join(",\n")}\n  },\n  ${rest}\n}`;
}

export const GUIDED_EXAMPLES = [
  {
    name: "A tight budget",
    prompt: "Tell me about Rome, with its history in several long sentences.",
    kind: "json",
    constraint: objectOf({ history: { type: "string" }, country: { type: "string" }, is_capital: { type: "boolean" } }),
    budget: 48,
  },
  {
    name: "An answer with its evidence",
    prompt:
      "The museum opened in 1921 in an old grain store. A fire closed it for two years in 1964. " +
      "Today it has forty rooms and a roof garden.\n\nWhy did the museum close? Quote the evidence.",
    kind: "json",
    constraint: objectOf({ answer: { type: "string" }, evidence: { type: "string", "x-quote": true, minLength: 20 } }),
    budget: 96,
  },
  {
    name: "A list of records",
    prompt:
      "Mercury has 0 moons, Venus 0, Earth 1, Mars 2, Jupiter 95, Saturn 146, Uranus 28 and Neptune 16.\n\n" +
      "List all these planets, each with its number of moons.",
    kind: "json",
    constraint: objectOf({
      planets: {
        type: "array",
        items: {
          type: "object",
          properties: { name: { type: "string" }, moons: { type: "integer" } },
          required: ["name", "moons"],
          additionalProperties: false,
        },
      },
    }),
    budget: 72,
  },
  {
    name: "A pattern",
    prompt: "Describe the sea in one long sentence.",
    kind: "regex",
    constraint: "[A-Z][a-z]*(,? [a-z]+)+\\.",
    budget: 12,
  },
  {
    name: "A grammar",
    prompt: "Write SQL for the name, city and age of the users who are older than 30.",
    kind: "grammar",
    constraint: [
      'root ::= "SELECT " column (", " column)* " FROM users" where? ";"',
      'where ::= " WHERE " column (" > " | " < " | " = ") [0-9]+',
      'column ::= "name" | "city" | "age"',
    ].join("\n"),
    budget: 10,
  },
];

export const EXAMPLE_TOOLS = [
  {
    type: "function",
    function: {
      name: "get_weather",
      description: "Returns the present weather in a city.",
      parameters: {
        type: "object",
        properties: { city: { type: "string" } },
        required: ["city"],
        additionalProperties: false,
      },
    },
  },
];
