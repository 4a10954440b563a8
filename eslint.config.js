import js from "@eslint/js";
import globals from "globals";

const libraries = { DOMPurify: "readonly", marked: "readonly", uPlot: "readonly" };

export default [{ ...js.configs.recommended, languageOptions: { globals: { ...globals.browser, ...libraries } } }];
