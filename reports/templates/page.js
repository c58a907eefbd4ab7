// A replay command names its case from the report's folder. Where the report is opened from a file, the command gets
// the whole path, so that it works anywhere. Where it is published, the reader has only the downloaded archive.
for (const command of document.querySelectorAll("[data-case]")) {
  const folder = new URL(document.body.dataset.root + command.dataset.case, location.href);
  let word = command.dataset.archive;
  if (folder.protocol === "file:" && !folder.host) {
    const path = decodeURIComponent(folder.pathname).replace(/^\/(?=[A-Za-z]:)/, "");
    const quoted = path.startsWith("/") ? `'${path.replaceAll("'", "'\\''")}'` : `"${path}"`;
    word = /^[\w@.:/-]+$/.test(path) ? path : quoted;
  }
  if (word && /^[\w@./-]+$/.test(command.dataset.case)) {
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

// Phones hide their scroll bars, so a table that is cut off at the right says so.
for (const frame of document.querySelectorAll(".scroll")) {
  const hint = Object.assign(document.createElement("p"), { className: "scroll-hint", hidden: true });
  hint.textContent = "This table scrolls sideways →";
  frame.before(hint);
  new ResizeObserver(() => (hint.hidden = frame.scrollWidth <= frame.clientWidth)).observe(frame);
}

const form = document.querySelector(".filters");
if (form) {
  const FIRST_FAULTS = 8, MOST_SHORTCUTS = 8;
  const fields = [...form.querySelectorAll("input, select")];
  const choices = fields.filter((field) => !["search", "sort"].includes(field.name));
  const entriesOf = (element) => (element.entries ??= JSON.parse(element.dataset.entries));
  const faults = [...document.querySelectorAll("#impact li")];
  const rows = [...document.querySelectorAll("#matrix tbody tr")];
  const showAll = document.querySelector("#all-faults");
  const severities = [...form.elements.severity.options].map((option) => option.value);
  const isFiltered = () => fields.some((field) => field.name !== "sort" && field.value.trim());
  const searched = () => form.elements.search.value.toLowerCase().replace(/com\.microsoft(::|\.)/g, "").trim();
  let showsAll = false;

  // One entry, which is one finding, has to meet all filters and the search together.
  const matches = (element) => {
    const words = searched().split(/\s+/);
    return entriesOf(element).some((entry) => {
      const text = entry.search.join(" ").toLowerCase();
      return words.every((word) => text.includes(word)) && choices.every(({ name, value }) => !value || entry[name].includes(value));
    });
  };
  const sortKey = (fault, key) => {
    const values = entriesOf(fault)[0][key];
    return key === "severity" ? String(severities.indexOf(values[0])) : values.length ? values[0] : "\uffff";
  };
  const filterFaults = () => {
    const key = form.elements.sort.value;
    const sorted = key ? faults.toSorted((a, b) => sortKey(a, key).localeCompare(sortKey(b, key))) : faults;
    const found = sorted.filter(matches);
    const shown = showsAll ? found : found.slice(0, FIRST_FAULTS);
    for (const fault of faults) fault.hidden = !shown.includes(fault);
    if (faults.length) {
      document.querySelector("#impact ol").append(...sorted);
      document.querySelector("#no-fault").hidden = found.length > 0;
      showAll.hidden = shown.length === found.length;
      showAll.textContent = `Show all ${found.length} faults`;
    }
    return found;
  };
  const filterOps = () => {
    for (const row of rows) {
      const cells = [...row.querySelectorAll("[data-entries]")];
      row.hidden = !cells.some(matches);
      for (const cell of cells) cell.classList.toggle("aside", !matches(cell));
    }
    return rows.filter((row) => !row.hidden);
  };
  const apply = () => {
    const found = filterFaults(), ops = filterOps();
    form.elements.shown.value = `${ops.length} of ${rows.length} ops, ${found.length} of ${faults.length} faults`;
    // An op that is searched by its name comes first.
    const name = searched();
    const links = ops.map((row) => row.querySelector("th a").cloneNode(true));
    const named = links.filter((link) => link.textContent.toLowerCase() === name);
    const shortcuts = links.length <= MOST_SHORTCUTS ? new Set([...named, ...links]) : named;
    document.querySelector("#shortcuts").replaceChildren(...(isFiltered() ? shortcuts : []));
  };
  const restore = () => {
    const query = new URLSearchParams(location.search);
    for (const field of fields) field.value = query.get(field.name) ?? "";
    apply();
    // A view that someone has shared opens at its filters.
    document.getElementById(isFiltered() ? "filters" : location.hash.slice(1))?.scrollIntoView();
  };
  form.hidden = false;
  form.addEventListener("input", () => {
    const address = new URL(location.href);
    address.search = new URLSearchParams(fields.filter((one) => one.value).map((one) => [one.name, one.value]));
    history.replaceState(null, "", address);
    apply();
  });
  form.addEventListener("submit", (event) => event.preventDefault());
  showAll?.addEventListener("click", () => {
    showsAll = true;
    apply();
  });
  addEventListener("pageshow", restore);
}
