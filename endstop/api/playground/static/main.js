// Starts the page, and shows the view that the address names.

import { setUpChat } from "./chat.js";
import { setUpCluster } from "./cluster.js";
import { byId } from "./dom.js";
import { setUpGuided } from "./guided.js";
import { setUpRetrieval } from "./retrieval.js";
import { watchServer } from "./server.js";

function showView() {
  const links = [...document.querySelectorAll("nav a")].map((link) => /** @type {HTMLAnchorElement} */ (link));
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === current ? "page" : null;
    byId(`${link.hash.slice(1)}-view`, HTMLElement).hidden = link !== current;
  }
}

addEventListener("hashchange", showView);
showView();
setUpGuided();
setUpChat();
setUpRetrieval();
setUpCluster();
watchServer();
