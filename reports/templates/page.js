// Opened from a file, a command can name its case from anywhere.
for (const command of document.querySelectorAll("[data-case]")) {
  const folder = new URL(document.body.dataset.root + command.dataset.case, location.href);
  if (folder.protocol === "file:" && !folder.host && /^[\w@./-]+$/.test(command.dataset.case)) {
    const path = decodeURIComponent(folder.pathname).replace(/^\/(?=[A-Za-z]:)/, "");
    const quoted = path.startsWith("/") ? `'${path.replaceAll("'", "'\\''")}'` : `"${path}"`;
    const word = /^[\w@.:/-]+$/.test(path) ? path : quoted;
    command.textContent = command.textContent.replace(/^(opconform replay )\S+/, (_, start) => start + word);
  }
}

for (const block of document.querySelectorAll("pre.command, pre.report")) {
  const button = Object.assign(document.createElement("button"), { type: "button", textContent: "Copy" });
  button.addEventListener("click", () => {
    getSelection().selectAllChildren(block);
    // The newer clipboard needs a secure origin, which a report on a plain server lacks.
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  });
  block.after(button);
}

const form = document.querySelector(".filters");
if (form) {
  const fields = [...form.querySelectorAll("input, select")];
  const filters = fields.filter((field) => !["search", "sort"].includes(field.name));
  const factsOf = (element) => (element.facts ??= JSON.parse(element.dataset.facts));
  const findings = [...document.querySelectorAll("#findings tbody tr")];
  const severities = [...form.elements.severity.options].map((option) => option.value);
  const order = (row, key) => {
    const values = factsOf(row)[key];
    return key === "severity" ? String(severities.indexOf(values[0])) : values.length ? values[0] : "\uffff";
  };
  const apply = () => {
    const words = form.elements.search.value.toLowerCase().split(/\s+/);
    const fits = (element) => filters.every(({ name, value }) => !value || factsOf(element)[name].includes(value));
    for (const row of document.querySelectorAll("tr[data-search]")) {
      const parts = row.dataset.facts ? [row] : [...row.querySelectorAll("[data-facts]")];
      row.hidden = !words.every((word) => row.dataset.search.toLowerCase().includes(word)) || !parts.some(fits);
      for (const part of parts) part.classList.toggle("aside", !fits(part));
    }
    const key = form.elements.sort.value;
    const sorted = key ? findings.toSorted((a, b) => order(a, key).localeCompare(order(b, key))) : findings;
    document.querySelector("#findings tbody")?.append(...sorted);
    const count = (selector) => document.querySelectorAll(`#matrix tbody ${selector}`).length;
    form.elements.shown.value = `${count("tr:not([hidden])")} of ${count("tr")} ops`;
  };
  const restore = () => {
    const query = new URLSearchParams(location.search);
    for (const field of fields) field.value = query.get(field.name) ?? "";
    apply();
    if (location.hash) document.getElementById(location.hash.slice(1))?.scrollIntoView();
  };
  form.hidden = false;
  form.addEventListener("input", () => {
    const address = new URL(location.href);
    address.search = new URLSearchParams(fields.filter((one) => one.value).map((one) => [one.name, one.value]));
    history.replaceState(null, "", address);
    apply();
  });
  form.addEventListener("submit", (event) => event.preventDefault());
  addEventListener("pageshow", restore);
}
